"""Paged tree attention: an online softmax over keys and values that are read where they lie in the pool.

plans/attention.py says what each program does. Scores are kept in base 2, for `exp2`.
"""

import math

import torch
import triton
import triton.language as tl

from paceline_engine.backends.cuda.kernels.fp8 import from_e4m3
from paceline_engine.backends.cuda.plans.attention import WorkItem, key_parts, padded, widest_part
from paceline_engine.backends.cuda.step import Step
from paceline_engine.cache.pages import PAGE_SIZE
from paceline_engine.cache.pool import LayerCache, indexable

_PAGE_SIZE = tl.constexpr(PAGE_SIZE)
_ITEM_FIELDS = tl.constexpr(len(WorkItem._fields))
_LOG2_E = tl.constexpr(math.log2(math.e))
_NO_SCORE = tl.constexpr(-1e30)  # finite, so that a row that has seen no key yet gives no NaN


def attend(
    query: torch.Tensor,
    cache: LayerCache,
    step: Step,
    layer: int,
    scale: float,
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
) -> torch.Tensor:
    """`query` is contiguous, [rows, heads, size]. The step's own keys and values are in the cache already."""
    plan = step.plans[layer]
    tiling, spec, (rows, heads, _) = plan.tiling, plan.tiling.spec, query.shape
    out = query.new_empty(rows, heads, spec.value_size)
    partials = query.new_empty(tiling.most_partials(rows), heads, spec.value_size, dtype=torch.float32)
    log_sums = query.new_empty(partials.shape[:2], dtype=torch.float32)
    value_block, head_blocks = padded(spec.value_size), triton.cdiv(tiling.group, tiling.tile_heads)
    head_bytes = padded(widest_part(spec)) * max(query.itemsize, cache["keys"].itemsize)
    front, tail = key_parts(spec)
    wide_fp32 = query.itemsize == 4 and head_bytes > 512  # on tensor cores, or pipelined, it would spill
    _attend[spec.kv_heads * head_blocks, len(plan.items)](
        query,
        indexable(cache["keys"]),
        None if spec.latent else indexable(cache["values"]),
        sinks,
        out,
        partials,
        log_sums,
        plan.items,
        plan.partials,
        step.positions,
        step.ranks,
        step.tables,
        SCALE=float(scale),
        SOFTCAP=float(softcap or 0),
        WINDOW=spec.window or 0,
        KV_HEADS=spec.kv_heads,
        GROUP=tiling.group,
        TILE_HEADS=tiling.tile_heads,
        KEY_SIZE=spec.key_size,
        VALUE_SIZE=spec.value_size,
        FRONT_SIZE=front,
        FRONT_BLOCK=padded(front),
        TAIL_BLOCK=padded(tail) if tail else 0,
        VALUE_BLOCK=value_block,
        BLOCK_QUERIES=tiling.block_queries,
        BLOCK_KEYS=tiling.block_keys,
        PRECISION="ieee" if wide_fp32 else "tf32x3",  # both keep the accuracy of fp32
        num_warps=4 if head_bytes <= 256 else 8,
        # The page's look-up takes half of the stages, so five keep two blocks of keys on their way.
        num_stages=1 if wide_fp32 or head_bytes > 1024 else 5 if head_bytes <= 256 else 3,
    )
    _merge[rows, heads](
        partials,
        log_sums,
        plan.partials,
        out,
        HEADS=heads,
        VALUE_SIZE=spec.value_size,
        VALUE_BLOCK=value_block,
        BLOCK_SPLITS=4096 // max(128, value_block),
        num_warps=2,
    )
    return out


@triton.jit
def _attend(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    log_sums: tl.tensor,
    items: tl.tensor,
    row_partials: tl.tensor,
    positions: tl.tensor,
    ranks: tl.tensor,
    tables: tl.tensor,
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    WINDOW: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    FRONT_SIZE: tl.constexpr,
    FRONT_BLOCK: tl.constexpr,
    TAIL_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    item = items + tl.program_id(1) * _ITEM_FIELDS
    row_count = tl.load(item + 1)
    if row_count == 0:
        return
    first_row, pages, tree = tl.load(item), tables + tl.load(item + 2), tables + tl.load(item + 3)
    trunk, start, masked_from = tl.load(item + 4), tl.load(item + 5), tl.load(item + 6)
    stop, split = tl.load(item + 7), tl.load(item + 8)

    # A block's queries are rows times heads, so any number of heads can share the keys that it loads.
    kv_head, lanes = tl.program_id(0) % KV_HEADS, tl.arange(0, BLOCK_QUERIES)
    in_group = tl.program_id(0) // KV_HEADS * TILE_HEADS + lanes % TILE_HEADS
    live = (lanes // TILE_HEADS < row_count) & (in_group < GROUP)
    rows, heads = first_row + lanes // TILE_HEADS, kv_head * GROUP + in_group
    key_dims, value_dims = tl.arange(0, FRONT_BLOCK), tl.arange(0, VALUE_BLOCK)
    in_key, in_value = key_dims[None, :] < FRONT_SIZE, value_dims[None, :] < VALUE_SIZE
    own = rows * (KV_HEADS * GROUP) + heads
    queries = tl.load(query + own[:, None] * KEY_SIZE + key_dims[None, :], live[:, None] & in_key, 0.0)
    if TAIL_BLOCK:
        tail_dims = FRONT_SIZE + tl.arange(0, TAIL_BLOCK)[None, :]
        in_tail = tail_dims < KEY_SIZE
        query_tails = tl.load(query + own[:, None] * KEY_SIZE + tail_dims, live[:, None] & in_tail, 0.0)
    position, rank = tl.load(positions + rows, live, 0)[:, None], tl.load(ranks + rows, live, -1)[:, None]

    best = tl.full([BLOCK_QUERIES], _NO_SCORE, tl.float32)
    total = tl.zeros([BLOCK_QUERIES], tl.float32)
    if sinks is not None:  # a sink is a score without a value, and only the first split counts it
        best = tl.where(split <= 0, tl.load(sinks + heads, live, 0.0).to(tl.float32) * _LOG2_E, best)
        total = tl.where(split <= 0, 1.0, total)
    sums = tl.zeros([BLOCK_QUERIES, VALUE_BLOCK], tl.float32)

    for masked in tl.static_range(2):
        # The masked blocks are few, so their loop is not worth the registers that pipelining takes.
        for first in tl.range(
            masked_from if masked else start,
            stop if masked else masked_from,
            BLOCK_KEYS,
            num_stages=1 if masked else None,
        ):
            at = first + tl.arange(0, BLOCK_KEYS)
            # Past the end, the last key is read again: what a page held before may be NaN.
            read = tl.minimum(at, stop - 1) if masked else at
            slots = tl.load(pages + first // _PAGE_SIZE) * _PAGE_SIZE + read % _PAGE_SIZE
            places = (slots.to(tl.int64) * KV_HEADS + kv_head)[:, None]
            block = _cached(keys + places * KEY_SIZE + key_dims[None, :], in_key, queries.dtype)
            scores = tl.dot(queries, tl.trans(block), input_precision=PRECISION)
            if TAIL_BLOCK:
                tails = _cached(keys + places * KEY_SIZE + tail_dims, in_tail, queries.dtype)
                scores = tl.dot(query_tails, tl.trans(tails), scores, input_precision=PRECISION)
            if SOFTCAP > 0:
                scores = _tanh(scores * (SCALE / SOFTCAP)) * (SOFTCAP * _LOG2_E)
            else:
                scores *= SCALE * _LOG2_E
            key_positions = at
            if masked:
                node, in_tree = tree + 3 * (at - trunk), (at >= trunk) & (at < stop)
                key_positions = tl.where(in_tree, trunk - 1 + tl.load(node, in_tree, 0), at)
                low, high = tl.load(node + 1, in_tree, -1), tl.load(node + 2, in_tree, 1 << 30)
                seen = (at < stop)[None, :] & (key_positions[None, :] <= position)
                seen = seen & (low[None, :] <= rank) & (rank < high[None, :])
                scores = tl.where(seen, scores, -float("inf"))
            if WINDOW:
                scores = tl.where(key_positions[None, :] > position - WINDOW, scores, -float("inf"))

            new_best = tl.maximum(best, tl.max(scores, 1))
            weights, fade = tl.exp2(scores - new_best[:, None]), tl.exp2(best - new_best)
            best, total = new_best, total * fade + tl.sum(weights, 1)
            if values is not None:  # a latent cache has none, and the front of its keys serves again
                block = _cached(values + places * VALUE_SIZE + value_dims[None, :], in_value, queries.dtype)
            sums = tl.dot(weights.to(queries.dtype), block, sums * fade[:, None], input_precision=PRECISION)

    result = sums / tl.where(total == 0, 1.0, total)[:, None]
    if split < 0:
        tl.store(out + own[:, None] * VALUE_SIZE + value_dims[None, :], result, live[:, None] & in_value)
    else:
        part = (tl.load(row_partials + 2 * rows, live, 0) + split) * (KV_HEADS * GROUP) + heads
        tl.store(
            partials + part[:, None] * VALUE_SIZE + value_dims[None, :], result, live[:, None] & in_value
        )
        tl.store(log_sums + part, best + tl.log2(total), live)


@triton.jit
def _cached(pointers: tl.tensor, mask: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    stored = tl.load(pointers, mask, 0)
    return from_e4m3(stored, dtype) if stored.dtype == tl.uint8 else stored.to(dtype)


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    return 1 - 2 / (tl.exp2(x * (2 * _LOG2_E)) + 1)


@triton.jit
def _merge(
    partials: tl.tensor,
    log_sums: tl.tensor,
    row_partials: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
) -> None:
    """Weighs a row's partial results by their softmax's sums. A row of padding has none, and gets zeros."""
    row, head = tl.program_id(0), tl.program_id(1)
    count = tl.load(row_partials + 2 * row + 1)
    if count == 1:
        return
    first, dims = tl.load(row_partials + 2 * row), tl.arange(0, VALUE_BLOCK)
    best, total = tl.full((), _NO_SCORE, tl.float32), tl.zeros((), tl.float32)
    sums = tl.zeros([VALUE_BLOCK], tl.float32)
    for done in range(0, count, BLOCK_SPLITS):
        splits = done + tl.arange(0, BLOCK_SPLITS)
        part = (first + splits) * HEADS + head
        logs = tl.load(log_sums + part, splits < count, -float("inf"))
        wanted = (splits < count)[:, None] & (dims < VALUE_SIZE)[None, :]
        block = tl.load(partials + part[:, None] * VALUE_SIZE + dims[None, :], wanted, 0.0)
        new_best = tl.maximum(best, tl.max(logs, 0))
        weights, fade = tl.exp2(logs - new_best), tl.exp2(best - new_best)
        best, total = new_best, total * fade + tl.sum(weights, 0)
        sums = sums * fade + tl.sum(block * weights[:, None], 0)
    result = sums / tl.where(total == 0, 1.0, total)
    tl.store(out + (row * HEADS + head) * VALUE_SIZE + dims, result, dims < VALUE_SIZE)
