"""How many KV pages and recurrent states a model gets."""

import logging

from paceline_engine.cache.pages import PAGE_SIZE, pages_for
from paceline_engine.devices import MemoryBudget
from paceline_engine.errors import ModelError
from paceline_engine.settings import EngineSettings

log = logging.getLogger(__name__)

_FEWEST_STATES = 2  # a sequence's own, and the saved one that it resumes from
_STATES_PER_SEQUENCE = 3  # its own, one saved after its prompt and one in its answer


def size_pool(
    context: int, page_bytes: int, memory: MemoryBudget, settings: EngineSettings, state_bytes: int = 0
) -> tuple[int, int, int]:
    """Returns the numbers of pages and states, and the context length, shortened if need be so that one fits.

    What takes no bytes gets as many as could be used, so that ranks can agree on their minimum.
    """
    budget = settings.kv_cache_memory_bytes or int(memory.free_bytes * memory.kv_fraction)
    flag = memory.flag if memory.flag and not settings.kv_cache_memory_bytes else "--kv-cache-memory-bytes"
    pages = settings.max_num_seqs * (pages_for(context) + 1)
    states = settings.max_num_seqs * _STATES_PER_SEQUENCE
    if state_bytes:
        # Pages get up to half of the budget, or as much as a context that was asked for needs.
        asked = pages_for(context) * page_bytes if settings.max_model_len else 0
        for_states = budget - max(asked, min(pages * page_bytes, budget // 2))
        states = max(_FEWEST_STATES, min(states, for_states // state_bytes))
    for_pages = budget - states * state_bytes
    pages = 0 if for_pages < 0 else min(pages, for_pages // page_bytes) if page_bytes else pages
    if pages >= pages_for(context):
        return pages, states, context
    recurrent = f" beside {states * state_bytes:,} of recurrent states" if state_bytes else ""
    shortfall = (
        f"a context of {context} tokens needs {pages_for(context) * page_bytes:,} bytes of KV cache"
        f"{recurrent}, and the budget is {budget:,}"
    )
    if settings.max_model_len or not pages:
        raise ModelError(f"{shortfall}; lower --max-model-len or raise {flag}")
    log.warning("%s: serving %d tokens; raise %s for more", shortfall, pages * PAGE_SIZE, flag)
    return pages, states, pages * PAGE_SIZE
