"""Products of activations with a DeviceMatrix, whose weights are decoded in registers.

The weights are the tensor cores' left operand. Only that one can come from registers on sm_90, and the right
one can be as narrow as eight rows of activations.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from paceline_engine.backends.cuda.kernels.dequantize import TILE, attenuation, load_tile, widened
from paceline_engine.backends.cuda.kernels.hardware import Gpu, gpu_of
from paceline_engine.backends.cuda.matrix import DeviceMatrix
from paceline_engine.quant.weight import BITS

_BAND = 8  # row blocks that run together, so that both operands are found in the L2 cache
_MOST_SPLITS = 16
_WIDENED_FROM = 1024  # rows; with so many, a temporary copy for cuBLAS costs little beside the product
_LARGE_SHARED_MEMORY = (80, 90, 100)  # capabilities; the others have about 100 KB for each multiprocessor
_GATHERED_AT_ONCE = 1024


@dataclass(frozen=True)
class Routing:
    """Which rows go to which expert. A pair is one choice of one row, numbered row * top_k + choice."""

    experts: Tensor  # int32 [pairs]: each pair's expert, or -1 if it has none
    pairs: Tensor  # int32 [pairs], sorted by expert
    blocks: Tensor  # int32 [blocks, 3]: an expert, and the start and the end of its part of `pairs`
    block_rows: int


@dataclass(frozen=True)
class _Tiling:
    outputs: int
    inputs: int
    warps: int
    stages: int


def multiply(x: Tensor, matrix: DeviceMatrix, out_dtype: torch.dtype | None = None) -> Tensor:
    """x @ matrix.T + bias, for contiguous [rows, inputs], in at most two launches."""
    if out_dtype in (None, x.dtype):
        if matrix.plain is not None:
            return F.linear(x, matrix.plain, matrix.bias)
        if len(x) >= _WIDENED_FROM and matrix.order is None:
            return F.linear(x, widened(matrix), matrix.bias)
    return _launch(x, matrix, out_dtype or x.dtype, None)


def multiply_routed(x: Tensor, matrix: DeviceMatrix, routing: Routing) -> Tensor:
    """[pairs, outputs], unwritten for a pair with no expert. `x` has a row for each row or for each pair."""
    return _launch(x, matrix, x.dtype, routing)


def block_rows_for(rows: int, matrix: DeviceMatrix) -> int:
    """How many rows a program takes."""
    if matrix.dtype == torch.float32:
        most = 16
    elif matrix.kind is None or gpu_of(matrix.codes.device).capability == 90:
        most = 128
    else:
        most = 32  # with more, Triton has several warps decode the same weights
    return int(min(max(8, triton.next_power_of_2(rows)), most))


def _tiling(matrix: DeviceMatrix, block_rows: int) -> _Tiling:
    if matrix.dtype == torch.float32:
        return _Tiling(32, TILE.value if matrix.kind else 64, 4, 2)
    warps = 8 if block_rows >= (128 if matrix.group_size >= 64 else 64) else 4  # or registers would spill
    if matrix.kind is None:
        warps = 8 if block_rows == 8 else warps  # with four, it spills on sm_80
        return _Tiling(64, 128, warps, 3) if block_rows <= 32 else _Tiling(128, 64, warps, 3)
    return _Tiling(128, TILE.value, warps, 4 if BITS[matrix.kind] == 4 and block_rows <= 16 else 3)


def _splits(programs: int, steps: int, block_rows: int, gpu: Gpu) -> int:
    """Into how many parts the inputs are divided: as many as can all run at once."""
    few_rows = 3 if gpu.capability in _LARGE_SHARED_MEMORY else 2
    resident = gpu.multiprocessors * (few_rows if block_rows <= 16 else 2 if block_rows <= 64 else 1)
    # With fewer steps, a program's partial sums would take more than a quarter of its weights' bytes.
    return max(1, min(resident // programs, steps // (block_rows // 4), _MOST_SPLITS))


def _launch(x: Tensor, matrix: DeviceMatrix, out_dtype: torch.dtype, routing: Routing | None) -> Tensor:
    rows = len(routing.pairs) if routing else len(x)
    if matrix.order is not None:
        x = _gathered(x, matrix.order, routing.experts if routing else None, rows)
    block_rows = routing.block_rows if routing else block_rows_for(rows, matrix)
    tiling = _tiling(matrix, block_rows)
    blocks = len(routing.blocks) if routing else triton.cdiv(rows, block_rows)
    columns = triton.cdiv(matrix.outputs, tiling.outputs)
    steps, splits = triton.cdiv(matrix.stored_inputs, tiling.inputs), 1
    if blocks * columns <= len(matrix.counters):
        splits = _splits(blocks * columns, steps, block_rows, gpu_of(x.device))
    out = x.new_empty(rows, matrix.outputs, dtype=out_dtype)
    partials = x.new_empty(splits if splits > 1 else 0, rows, matrix.outputs, dtype=torch.float32)
    bands = triton.cdiv(blocks, _BAND)
    _product[(triton.cdiv(blocks, bands), columns, bands * splits)](
        x,
        matrix.codes,
        matrix.scales,
        matrix.zeros,
        matrix.bias,
        out,
        partials,
        matrix.counters,
        routing.pairs if routing else None,
        routing.blocks if routing else None,
        rows,
        blocks,
        splits,
        rows // len(x),
        x.shape[1],
        matrix.outputs,
        steps,
        *matrix.scale_strides,
        kind=matrix.kind,
        group_size=matrix.group_size,
        block_rows=block_rows,
        block_outputs=tiling.outputs,
        block_inputs=tiling.inputs,
        stages=tiling.stages,
        num_warps=tiling.warps,
    )
    return out


@triton.jit(do_not_specialize=["rows", "block_count", "splits", "pairs_a_row", "steps"])
def _product(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    counters: tl.tensor,
    pairs: tl.tensor,
    blocks: tl.tensor,
    rows: tl.tensor,
    block_count: tl.tensor,
    splits: tl.tensor,
    pairs_a_row: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    steps: tl.tensor,
    padded_outputs: tl.tensor,
    expert_stride: tl.tensor,
    group_stride: tl.tensor,
    kind: tl.constexpr,
    group_size: tl.constexpr,
    block_rows: tl.constexpr,
    block_outputs: tl.constexpr,
    block_inputs: tl.constexpr,
    stages: tl.constexpr,
) -> None:
    """A program multiplies one block of rows by one block of outputs, over one split of the inputs."""
    block = tl.program_id(2) // splits * tl.num_programs(0) + tl.program_id(0)
    split = tl.program_id(2) % splits
    if block >= block_count:
        return
    if blocks is None:
        expert = tl.zeros((), tl.int64)
        row = block * block_rows + tl.arange(0, block_rows)
        live = row < rows
        source = row
    else:
        expert = tl.load(blocks + 3 * block).to(tl.int64)
        start, end = tl.load(blocks + 3 * block + 1), tl.load(blocks + 3 * block + 2)
        if start >= end:
            return
        live = start + tl.arange(0, block_rows) < end
        row = tl.load(pairs + start + tl.arange(0, block_rows), live, 0)
        source = row // pairs_a_row

    dtype: tl.constexpr = x.dtype.element_ty
    output = tl.program_id(1) * block_outputs + tl.arange(0, block_outputs)
    within = tl.minimum(output, outputs - 1)  # repeating the last output saves a mask on every load
    first, last = steps * split // splits, steps * (split + 1) // splits
    across = tl.arange(0, block_inputs)
    x += source.to(tl.int64)[None, :] * inputs + across[:, None]
    if kind is None:
        codes += (expert * outputs + within)[:, None] * inputs + across[None, :]
    # With few rows and one group to a tile, it is less work to scale the tile's sums than its weights.
    scaled: tl.constexpr = group_size < TILE or block_rows > 32

    total = tl.zeros((block_outputs, block_rows), tl.float32)
    for step in tl.range(first, last, num_stages=stages):
        present = across < inputs - step * block_inputs
        activations = tl.load(x + step * block_inputs, present[:, None] & live[None, :], 0.0)
        if kind is None:
            weights = tl.load(codes + step * block_inputs, present[None, :], 0.0)
        else:
            group = expert * expert_stride + step * (TILE // group_size) * group_stride
            weights, scale = load_tile(
                codes,
                scales,
                zeros,
                expert * steps + step,
                group,
                within,
                padded_outputs,
                group_stride,
                kind,
                group_size,
                dtype,
                scaled,
            )
        if kind is None or scaled:
            total = tl.dot(weights, activations, total, input_precision="ieee")
        else:
            total += tl.dot(weights, activations, input_precision="ieee") * scale
    total *= attenuation(kind, dtype, scaled)

    at = row.to(tl.int64)[None, :] * outputs + output[:, None]
    wanted = live[None, :] & (output < outputs)[:, None]
    if bias is not None:
        total += tl.load(bias + within, split == 0, 0.0).to(tl.float32)[:, None]
    if splits == 1:
        tl.store(out + at, total, wanted)
    else:
        counter = counters + block * tl.num_programs(1) + tl.program_id(1)
        _add_splits(total, out + at, partials + at, wanted, rows * outputs, counter, split, splits)


@triton.jit
def _add_splits(
    total: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    wanted: tl.tensor,
    stride: tl.tensor,
    counter: tl.tensor,
    split: tl.tensor,
    splits: tl.tensor,
) -> None:
    """The split that finishes last adds them all, in a fixed order. No program waits for another."""
    tl.store(partials + split * stride, total, wanted)
    tl.debug_barrier()  # one thread announces the stores of all
    if tl.atomic_add(counter, 1, sem="acq_rel") == splits - 1:
        tl.store(counter, 0)
        together: tl.constexpr = 4 if total.numel <= 2048 else 1  # loads whose latencies overlap
        total = tl.zeros_like(total)
        for first in range(0, splits, together):
            for later in tl.static_range(together):
                exists = wanted & (first + later < splits)
                total += tl.load(partials + (first + later) * stride, exists, 0.0, cache_modifier=".cg")
        tl.store(out, total, wanted)


def _gathered(x: Tensor, order: Tensor, experts: Tensor | None, rows: int) -> Tensor:
    stored = order.shape[1]
    out = x.new_empty(rows, stored)
    grid = rows, triton.cdiv(stored, _GATHERED_AT_ONCE)
    _gather[grid](x, order, experts, out, rows // len(x), x.shape[1], stored, block=_GATHERED_AT_ONCE)
    return out


@triton.jit(do_not_specialize=["pairs_a_row"])
def _gather(
    x: tl.tensor,
    order: tl.tensor,
    experts: tl.tensor,
    out: tl.tensor,
    pairs_a_row: tl.tensor,
    inputs: tl.tensor,
    stored: tl.tensor,
    block: tl.constexpr,
) -> None:
    """Puts a row's inputs in the order in which its matrix is stored, with 0 for padding."""
    row = tl.program_id(0)
    if experts is not None:
        expert = tl.load(experts + row)
        if expert < 0:
            return
        order += expert * stored
    place = tl.program_id(1) * block + tl.arange(0, block)
    source = tl.load(order + place, place < stored, inputs)
    values = tl.load(x + (row // pairs_a_row).to(tl.int64) * inputs + source, source < inputs, 0.0)
    tl.store(out + row.to(tl.int64) * stored + place, values, place < stored)
