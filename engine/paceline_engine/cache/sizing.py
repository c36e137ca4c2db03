"""How many KV pages and recurrent states a model gets."""

import logging
from collections.abc import Callable, Sequence

import torch

from paceline_engine.cache.pages import PAGE_SIZE, pages_for
from paceline_engine.cache.pool import SidePools
from paceline_engine.cache.specs import CacheSpec, page_bytes, state_bytes
from paceline_engine.devices import MemoryBudget
from paceline_engine.errors import ModelError
from paceline_engine.settings import EngineSettings
from paceline_engine.tree import MAX_TREE_NODES

log = logging.getLogger(__name__)

_FEWEST_STATES = 2  # a sequence's own, and the saved one that it resumes from
_COPIES_PER_SEQUENCE = (
    3  # of a state or a window: in use, cached after the prompt, and cached after the answer
)


def size_cache(
    specs: Sequence[CacheSpec],
    dtype: torch.dtype,
    context: int,
    memory: MemoryBudget,
    settings: EngineSettings,
    minima: Callable[..., list[int]],
) -> tuple[int, SidePools, int]:
    """Returns the pages, the side pools and the context length. `minima` reduces numbers over the ranks."""
    budget, _ = _budget(memory, settings)
    page, state = page_bytes(specs, dtype), state_bytes(specs)
    sliding = page_bytes((spec for spec in specs if spec.window), dtype)
    window = max((spec.window or 0 for spec in specs), default=0)
    window, recurrent = (-each for each in minima(-window, -state))
    ahead = max(settings.max_num_batched_tokens, MAX_TREE_NODES)
    window_pages, step_pages = pages_for(window) + 1, pages_for(ahead) + 1

    def size_side(unit: int, page: int, fewest: int, wanted: int) -> int:
        """The other pages get up to half of the budget, or as much as a context that was asked for needs."""
        asked = pages_for(context) * page if settings.max_model_len else 0
        room = budget - max(asked, min(_most_pages(context, settings) * page, budget // 2))
        return minima(max(fewest, min(wanted, room // unit if unit else wanted)))[0]

    side, taken, copies = SidePools(), 0, _COPIES_PER_SEQUENCE * settings.max_num_seqs
    undivided = minima(min(_most_pages(context, settings), budget // max(1, page)))[0]
    if recurrent:
        side = SidePools(states=size_side(state, page, _FEWEST_STATES, copies))
        taken = side.states * state
    elif window and min(undivided, pages_for(context)) > window_pages + step_pages:
        page, wanted = page - sliding, min(undivided, copies * window_pages + step_pages)
        side = SidePools(0, size_side(sliding, page, window_pages + step_pages, wanted), window, ahead)
        taken = side.sliding_pages * sliding
    pages, context = minima(*size_pool(context, page, memory, settings, taken))
    return pages, side, context


def size_pool(
    context: int, page_bytes: int, memory: MemoryBudget, settings: EngineSettings, side_bytes: int = 0
) -> tuple[int, int]:
    """Returns the number of pages and the context length, shortened if need be so that one context fits."""
    budget, flag = _budget(memory, settings)
    pages = min(max(0, budget - side_bytes) // max(1, page_bytes), _most_pages(context, settings))
    if not page_bytes and side_bytes <= budget:  # no layer of this rank uses them
        pages = _most_pages(context, settings)
    if pages >= pages_for(context):
        return pages, context
    beside = f" beside {side_bytes:,} for recurrent states or sliding windows" if side_bytes else ""
    shortfall = (
        f"a context of {context} tokens needs {pages_for(context) * page_bytes:,} bytes of KV cache{beside}, "
        f"and the budget is {budget:,}"
    )
    if settings.max_model_len or not pages:
        raise ModelError(f"{shortfall}; lower --max-model-len or raise {flag}")
    trade = ", or set --max-model-len to trade concurrent requests for it" if side_bytes else ""
    log.warning("%s: serving %d tokens; raise %s for more%s", shortfall, pages * PAGE_SIZE, flag, trade)
    return pages, pages * PAGE_SIZE


def _budget(memory: MemoryBudget, settings: EngineSettings) -> tuple[int, str]:
    """In bytes, and the flag that sets it."""
    if settings.kv_cache_memory_bytes:
        return settings.kv_cache_memory_bytes, "--kv-cache-memory-bytes"
    return int(memory.free_bytes * memory.kv_fraction), memory.flag or "--kv-cache-memory-bytes"


def _most_pages(context: int, settings: EngineSettings) -> int:
    return settings.max_num_seqs * (pages_for(context) + 1)
