"""How long a context and how many KV pages a model gets."""

import logging
from typing import Any

from paceline_engine.cache.pages import PAGE_SIZE, pages_for
from paceline_engine.devices import MemoryBudget
from paceline_engine.errors import ModelError
from paceline_engine.settings import EngineSettings

log = logging.getLogger(__name__)

_UNSTATED_CONTEXT = 2048


def context_length(config: Any, requested: int | None) -> int:
    limit: int | None = getattr(config, "max_position_embeddings", None)
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        # Past this, LongRoPE changes its frequencies for the whole batch, and cached keys go stale.
        limit = rope.get("original_max_position_embeddings") or config.original_max_position_embeddings
    elif limit and rope.get("rope_type") == "yarn" and rope.get("factor"):
        limit = max(limit, int(rope.get("original_max_position_embeddings", limit) * rope["factor"]))
    if requested and limit and requested > limit:
        raise ModelError(f"--max-model-len {requested} is more than its context of {limit} tokens")
    return requested or limit or _UNSTATED_CONTEXT


def size_pool(
    context: int, page_bytes: int, memory: MemoryBudget, settings: EngineSettings
) -> tuple[int, int]:
    """Returns the number of pages and the context length, shortened if need be so that one context fits."""
    budget = settings.kv_cache_memory_bytes or int(memory.free_bytes * memory.kv_fraction)
    flag = memory.flag if memory.flag and not settings.kv_cache_memory_bytes else "--kv-cache-memory-bytes"
    pages = min(budget // page_bytes, settings.max_num_seqs * (pages_for(context) + 1))
    if pages >= pages_for(context):
        return pages, context
    shortfall = (
        f"a context of {context} tokens needs {pages_for(context) * page_bytes:,} bytes of KV cache, "
        f"and the budget is {budget:,}"
    )
    if settings.max_model_len or not pages:
        raise ModelError(f"{shortfall}; lower --max-model-len or raise {flag}")
    log.warning("%s: serving %d tokens; raise %s for more", shortfall, pages * PAGE_SIZE, flag)
    return pages, pages * PAGE_SIZE
