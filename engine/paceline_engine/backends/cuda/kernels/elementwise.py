"""The residual's sum with the next RMSNorm, and the MLP's gate: one launch each, computed in fp32."""

import torch
import triton
import triton.language as tl

_BLOCK = 1024  # the fewest numbers for a program


def add_and_norm(
    residual: torch.Tensor,
    term: torch.Tensor | None,
    weight: torch.Tensor,
    epsilon: float,
    dtype: torch.dtype,
) -> torch.Tensor:
    """Adds `term` to the fp32 `residual` in place, and returns its RMSNorm in `dtype`."""
    rows, width = residual.shape
    out, block = torch.empty_like(residual, dtype=dtype), triton.next_power_of_2(width)
    block_rows = max(1, _BLOCK // block)
    _add_and_norm[triton.cdiv(rows, block_rows),](
        residual,
        term,
        weight,
        out,
        rows,
        EPSILON=epsilon,
        WIDTH=width,
        BLOCK=block,
        BLOCK_ROWS=block_rows,
        num_warps=min(16, max(4, block // 512)),
    )
    return out


def silu_and_multiply(gate_up: torch.Tensor) -> torch.Tensor:
    """silu(gate) * up, for rows that hold the gate and then the up projection."""
    out = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)
    _silu_and_multiply[triton.cdiv(out.numel(), _BLOCK),](
        gate_up, out, len(out), WIDTH=out.shape[1], BLOCK=_BLOCK
    )
    return out


@triton.jit(do_not_specialize=["row_count"])
def _add_and_norm(
    residual: tl.tensor,
    term: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    row_count: tl.tensor,
    EPSILON: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    rows, dims = (
        tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None],
        tl.arange(0, BLOCK)[None, :],
    )
    at, mask = rows * WIDTH + dims, (rows < row_count) & (dims < WIDTH)
    x = tl.load(residual + at, mask, 0.0)
    if term is not None:
        x += tl.load(term + at, mask, 0.0).to(tl.float32)
        tl.store(residual + at, x, mask)
    scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + EPSILON)
    tl.store(out + at, x * scale * tl.load(weight + dims, dims < WIDTH, 0.0), mask)


@triton.jit(do_not_specialize=["row_count"])
def _silu_and_multiply(
    gate_up: tl.tensor, out: tl.tensor, row_count: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask, gates = at < row_count * WIDTH, gate_up + at + at // WIDTH * WIDTH
    gate, up = tl.load(gates, mask, 0.0).to(tl.float32), tl.load(gates + WIDTH, mask, 0.0).to(tl.float32)
    tl.store(out + at, gate / (1 + tl.exp(-gate)) * up, mask)
