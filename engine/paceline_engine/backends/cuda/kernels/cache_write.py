"""What lies between the QKV product and attention, in one launch: head norms, rotary, and the KV's store."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from paceline_engine.backends.cuda.kernels.fp8 import to_e4m3
from paceline_engine.backends.cuda.plans.attention import padded
from paceline_engine.cache.pool import LayerCache, indexable

_BLOCK = 1024  # numbers for each program


@dataclass(frozen=True)
class HeadTransform:
    """Applied to queries and keys: an RMSNorm over each head, and then a rotation of its two halves."""

    query_norm: torch.Tensor | None = None
    key_norm: torch.Tensor | None = None
    epsilon: float = 0.0
    cos: torch.Tensor | None = None  # fp32 [rows, size / 2]
    sin: torch.Tensor | None = None


def write_cache(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor | None,
    cache: LayerCache,
    slots: torch.Tensor,
    transform: HeadTransform,
) -> torch.Tensor:
    """Takes [rows, heads, size] tensors with any strides, and returns the queries, contiguous.

    `value` is None for a latent cache, whose values are part of its keys.
    """
    (rows, heads, size), (kv_heads, value_size) = query.shape, cache["values"].shape[2:]
    values = None if value is None else indexable(cache["values"])
    given = query, key, key if value is None else value
    query, key, value = (each if each.stride(2) == 1 else each.contiguous() for each in given)
    out = query.new_empty(query.shape)
    block = max(1, _BLOCK // padded(max(size, value_size)))
    _write_cache[triton.cdiv(rows * heads, block) + triton.cdiv(rows * kv_heads, block),](
        query,
        key,
        value,
        *query.stride()[:2],
        *key.stride()[:2],
        *value.stride()[:2],
        out,
        indexable(cache["keys"]),
        values,
        slots,
        transform.query_norm,
        transform.key_norm,
        transform.cos,
        transform.sin,
        rows,
        EPSILON=transform.epsilon,
        HEADS=heads,
        KV_HEADS=kv_heads,
        KEY_SIZE=size,
        VALUE_SIZE=value_size,
        KEY_BLOCK=padded(size),
        VALUE_BLOCK=padded(value_size),
        BLOCK_HEADS=block,
    )
    return out


@triton.jit(do_not_specialize=["row_count"])
def _write_cache(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    query_row_stride: tl.tensor,
    query_head_stride: tl.tensor,
    key_row_stride: tl.tensor,
    key_head_stride: tl.tensor,
    value_row_stride: tl.tensor,
    value_head_stride: tl.tensor,
    out: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    row_count: tl.tensor,
    EPSILON: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
) -> None:
    """The first programs take the queries, and the rest the keys and values."""
    query_programs, lanes = tl.cdiv(row_count * HEADS, BLOCK_HEADS), tl.arange(0, BLOCK_HEADS)[:, None]
    dims, value_dims = tl.arange(0, KEY_BLOCK)[None, :], tl.arange(0, VALUE_BLOCK)[None, :]
    if tl.program_id(0) < query_programs:
        index = tl.program_id(0) * BLOCK_HEADS + lanes
        rows, heads = index // HEADS, index % HEADS
        mask = (rows < row_count) & (dims < KEY_SIZE)
        source = query + rows * query_row_stride + heads * query_head_stride
        x = _transformed(source, rows, dims, mask, query_norm, cos, sin, EPSILON, KEY_SIZE)
        tl.store(out + index * KEY_SIZE + dims, x, mask)
    else:
        index = (tl.program_id(0) - query_programs) * BLOCK_HEADS + lanes
        rows, heads = index // KV_HEADS, index % KV_HEADS
        slot = tl.load(slots + rows, rows < row_count, -1)
        places = slot.to(tl.int64) * KV_HEADS + heads
        mask, value_mask = (slot >= 0) & (dims < KEY_SIZE), (slot >= 0) & (value_dims < VALUE_SIZE)
        source = key + rows * key_row_stride + heads * key_head_stride
        x = _transformed(source, rows, dims, mask, key_norm, cos, sin, EPSILON, KEY_SIZE)
        _store(keys + places * KEY_SIZE + dims, x, mask)
        if values is not None:
            source = value + rows * value_row_stride + heads * value_head_stride
            stored = tl.load(source + value_dims, value_mask)
            _store(values + places * VALUE_SIZE + value_dims, stored.to(tl.float32), value_mask)


@triton.jit
def _transformed(
    heads: tl.tensor,
    rows: tl.tensor,
    dims: tl.tensor,
    mask: tl.tensor,
    norm: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    EPSILON: tl.constexpr,
    SIZE: tl.constexpr,
) -> tl.tensor:
    x = tl.load(heads + dims, mask, 0.0).to(tl.float32)
    if norm is not None:
        scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / SIZE + EPSILON)
        x *= scale * tl.load(norm + dims, dims < SIZE, 0.0)
    if cos is not None:
        partners = (dims + SIZE // 2) % SIZE
        partner = tl.load(heads + partners, mask, 0.0).to(tl.float32)
        if norm is not None:
            partner *= scale * tl.load(norm + partners)
        angles = rows * (SIZE // 2) + dims % (SIZE // 2)
        partner = tl.where(dims < SIZE // 2, -partner, partner)
        x = x * tl.load(cos + angles, mask, 0.0) + partner * tl.load(sin + angles, mask, 0.0)
    return x


@triton.jit
def _store(pointers: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    """A number that is too large for the cache's type becomes the largest that it has."""
    if pointers.dtype.element_ty == tl.uint8:
        tl.store(pointers, to_e4m3(x), mask)
    elif pointers.dtype.element_ty == tl.float16:
        tl.store(pointers, tl.clamp(x, -65504.0, 65504.0, tl.PropagateNan.ALL), mask)
    else:
        tl.store(pointers, x, mask)
