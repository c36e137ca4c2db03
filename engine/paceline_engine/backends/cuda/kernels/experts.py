"""A mixture of experts: routing, and the experts' MLPs for the rows that chose them."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from paceline_engine.backends.cuda.kernels.products import Routing, block_rows_for, multiply_routed
from paceline_engine.backends.cuda.matrix import DeviceMatrix

_ROWS_IN_ONE_BLOCK = 32  # up to this many, an expert is read once even if every row chooses it
_LARGEST_BUCKET = 512
_PAIRS_AT_ONCE = 1024
_OUTPUTS_AT_ONCE = 512


def route(logits: Tensor, top_k: int, normalize: bool) -> tuple[Tensor, Tensor]:
    """Each row's best experts, as int32, and their fp32 softmax weights. Ties go to the lowest id."""
    rows, experts = logits.shape
    chosen = logits.new_empty(rows, top_k, dtype=torch.int32)
    weights = logits.new_empty(rows, top_k, dtype=torch.float32)
    _route[(rows,)](
        logits.contiguous(),
        chosen,
        weights,
        experts=experts,
        top_k=top_k,
        normalize=normalize,
        block=triton.next_power_of_2(experts),
        num_warps=1,
    )
    return chosen, weights


def apply_experts(
    x: Tensor,
    gate_up: DeviceMatrix,
    down: DeviceMatrix,
    chosen: Tensor,
    weights: Tensor,
    live_rows: Tensor,
    activate: Callable[[Tensor], Tensor],
) -> Tensor:
    """The weighted sum of each row's experts. Rows from `live_rows` on read no expert, and give zeros.

    `activate` maps [n, 2 * width] to [n, width], row by row: the rows for padding hold arbitrary bits.
    With it there are five launches, and one more for each matrix whose inputs have to be gathered.
    """
    rows, top_k = chosen.shape
    routing = _sorted(chosen.contiguous(), live_rows, gate_up, down)
    results = multiply_routed(activate(multiply_routed(x, gate_up, routing)), down, routing)
    out = x.new_empty(rows, down.outputs)
    _combine[(rows, triton.cdiv(down.outputs, _OUTPUTS_AT_ONCE))](
        results, weights.contiguous(), routing.experts, out, down.outputs, top_k=top_k, block=_OUTPUTS_AT_ONCE
    )
    return out


def _sorted(chosen: Tensor, live_rows: Tensor, *matrices: DeviceMatrix) -> Routing:
    (rows, top_k), experts = chosen.shape, matrices[0].experts
    # A block has room for twice an expert's average share. All sizes past the buckets use one block size,
    # so that warming up with the largest compiles it.
    share = (rows if rows <= _LARGEST_BUCKET else 2 * _LARGEST_BUCKET) * top_k // experts
    wanted = min(rows, max(_ROWS_IN_ONE_BLOCK, 2 * share))
    block_rows = min(block_rows_for(wanted, matrix) for matrix in matrices)
    count = rows * top_k
    blocks = count // block_rows + min(experts, count)
    routing = Routing(
        experts=chosen.new_empty(count, dtype=torch.int32),
        pairs=chosen.new_empty(count, dtype=torch.int32),
        blocks=chosen.new_empty(blocks, 3, dtype=torch.int32),
        block_rows=block_rows,
    )
    _sort[(experts,)](
        chosen,
        live_rows,
        routing.experts,
        routing.pairs,
        routing.blocks,
        count,
        top_k,
        blocks,
        block_rows,
        at_once=_PAIRS_AT_ONCE,
    )
    return routing


@triton.jit
def _route(
    logits: tl.tensor,
    chosen: tl.tensor,
    weights: tl.tensor,
    experts: tl.constexpr,
    top_k: tl.constexpr,
    normalize: tl.constexpr,
    block: tl.constexpr,
) -> None:
    row, expert = tl.program_id(0), tl.arange(0, block)
    scores = tl.load(logits + row * experts + expert, expert < experts, -float("inf")).to(tl.float32)
    shares = tl.exp(scores - tl.max(scores))
    # Without their signs, floats order as their bits do. As integers even NaNs have an order.
    keys = tl.where(expert < experts, shares.to(tl.int32, bitcast=True) & 0x7FFFFFFF, -1)
    rank = tl.full((block,), top_k, tl.int32)
    for choice in range(top_k):
        best = expert == tl.min(tl.where(keys == tl.max(keys), expert, block))
        rank, keys = tl.where(best, choice, rank), tl.where(best, -1, keys)
    taken = rank < top_k
    total = tl.sum(tl.where(taken, shares, 0.0) if normalize else shares)
    tl.store(chosen + row * top_k + rank, expert, taken)
    tl.store(weights + row * top_k + rank, shares / total, taken)


@triton.jit(do_not_specialize=["count", "top_k", "block_count", "block_rows"])
def _sort(
    chosen: tl.tensor,
    live_rows: tl.tensor,
    experts: tl.tensor,
    pairs: tl.tensor,
    blocks: tl.tensor,
    count: tl.tensor,
    top_k: tl.tensor,
    block_count: tl.tensor,
    block_rows: tl.tensor,
    at_once: tl.constexpr,
) -> None:
    """A counting sort with a program for each expert, which fills in that expert's part of a Routing."""
    expert, lane = tl.program_id(0), tl.arange(0, at_once)
    live = tl.minimum(tl.load(live_rows) * top_k, count)
    earlier = tl.zeros((at_once,), tl.int32)
    for first in range(0, count, at_once):
        pair = first + lane
        choice = tl.load(chosen + pair, pair < live, -1).to(tl.int32)
        valid = (choice >= 0) & (choice < tl.num_programs(0))
        earlier += (valid & (choice < expert)).to(tl.int32)
        tl.store(experts + pair, tl.where(valid, choice, -1), (pair < count) & (expert == 0))
    start = tl.sum(earlier)
    end = start
    for first in range(0, live, at_once):
        pair = first + lane
        own = (tl.load(chosen + pair, pair < live, -1) == expert).to(tl.int32)
        tl.store(pairs + end + tl.cumsum(own, 0) - 1, pair, own != 0)
        end += tl.sum(own)

    # Each earlier expert with rows can end in a partly filled block, and there are at most min(expert, start)
    # of them. Leaving that much room needs no other expert's count. Blocks that are left over are empty.
    own_first = start // block_rows + tl.minimum(expert, start)
    own_end = end // block_rows + tl.minimum(expert + 1, end)
    if expert == tl.num_programs(0) - 1:
        own_end = block_count
    for first in range(own_first, own_end, at_once):
        block = first + lane
        begins = start + (block - own_first) * block_rows
        tl.store(blocks + 3 * block, expert, block < own_end)
        tl.store(blocks + 3 * block + 1, begins, block < own_end)
        tl.store(blocks + 3 * block + 2, tl.minimum(begins + block_rows, end), block < own_end)


@triton.jit
def _combine(
    results: tl.tensor,
    weights: tl.tensor,
    experts: tl.tensor,
    out: tl.tensor,
    outputs: tl.tensor,
    top_k: tl.constexpr,
    block: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    output = tl.program_id(1) * block + tl.arange(0, block)
    total = tl.zeros((block,), tl.float32)
    for choice in tl.static_range(top_k):
        pair = row * top_k + choice
        live = tl.load(experts + pair) >= 0
        result = tl.load(results + pair * outputs + output, live & (output < outputs), 0.0)
        total += result.to(tl.float32) * tl.where(live, tl.load(weights + pair).to(tl.float32), 0.0)
    tl.store(out + row * outputs + output, total, output < outputs)
