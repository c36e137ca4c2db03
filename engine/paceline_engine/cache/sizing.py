"""How many KV pages a model gets."""

import logging

from paceline_engine.cache.pages import PAGE_SIZE, pages_for
from paceline_engine.devices import MemoryBudget
from paceline_engine.errors import ModelError
from paceline_engine.settings import EngineSettings

log = logging.getLogger(__name__)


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
