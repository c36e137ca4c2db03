"""The linear recurrence of a gated delta net or of Mamba-2, over a trunk and a tree, a token at a time.

The columns of a matrix do not depend on each other. So a program keeps a strip of them in registers, and it
alone reads and writes that strip of the span's states. Heads that share a key head are taken side by side,
so a strip may cross heads, and a head's size need not be a power of two.
"""

import math

import torch
import triton
import triton.language as tl

from paceline_engine.backends.cuda.kernels.convolution import convolve
from paceline_engine.backends.cuda.plans.recurrence import StateItem
from paceline_engine.backends.cuda.step import Step
from paceline_engine.cache.pool import LayerCache
from paceline_engine.models.mixers import KEY_EPSILON, Recurrence

_ITEM_FIELDS = tl.constexpr(len(StateItem._fields))
_KEY_EPSILON = tl.constexpr(KEY_EPSILON)
_STRIP = 4096  # numbers; a program holds three strips while it walks a tree


def recur(layer: Recurrence, cache: LayerCache, step: Step, inputs: torch.Tensor) -> torch.Tensor:
    """The whole of a `Recurrence`. A row of padding gets zeros."""
    spec, tokens = layer.spec, convolve(layer, cache, step, inputs)
    if not spec.heads:
        return tokens
    out = inputs.new_zeros(len(inputs), spec.output_size)
    key_block, group_columns = triton.next_power_of_2(spec.key_size), spec.output_size // spec.key_heads
    block = min(triton.next_power_of_2(group_columns), max(1, _STRIP // key_block))
    lowest, highest = layer.step_limits
    _scan[spec.key_heads * triton.cdiv(group_columns, block), len(step.states)](
        tokens,
        cache["matrices"],
        layer.rate,
        layer.step_bias,
        layer.skip,
        out,
        step.states,
        step.tables,
        LOWEST_STEP=float(lowest),
        HIGHEST_STEP=None if math.isinf(highest) else float(highest),
        DELTA=spec.delta,
        WIDTH=spec.input_size,
        HEADS=spec.heads,
        KEY_HEADS=spec.key_heads,
        KEY_SIZE=spec.key_size,
        VALUE_SIZE=spec.value_size,
        KEY_BLOCK=key_block,
        BLOCK_COLUMNS=block,
        num_warps=8,
        num_stages=1,
    )
    return out


@triton.jit
def _scan(
    tokens: tl.tensor,
    matrices: tl.tensor,
    rates: tl.tensor,
    step_biases: tl.tensor,
    skips: tl.tensor,
    out: tl.tensor,
    items: tl.tensor,
    tables: tl.tensor,
    LOWEST_STEP: tl.constexpr,
    HIGHEST_STEP: tl.constexpr,
    DELTA: tl.constexpr,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    item = items + tl.program_id(1) * _ITEM_FIELDS
    if tl.load(item) == 0:
        return
    kept, trunk, source = tl.load(item + 1), tl.load(item + 2), tl.load(item + 5).to(tl.int64)
    KEYS: tl.constexpr = KEY_HEADS * KEY_SIZE
    VALUES: tl.constexpr = HEADS * VALUE_SIZE
    tokens += tl.load(item + 4).to(tl.int64) * WIDTH
    out += (tl.load(item + 3) - kept).to(tl.int64) * VALUES

    key_head, dims = tl.program_id(0) % KEY_HEADS, tl.arange(0, KEY_BLOCK)[:, None]
    in_group = tl.program_id(0) // KEY_HEADS * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, :]
    in_key, live = dims < KEY_SIZE, in_group < VALUES // KEY_HEADS
    columns = key_head * (VALUES // KEY_HEADS) + in_group
    heads = columns // VALUE_SIZE
    places = (heads * KEY_SIZE + dims) * VALUE_SIZE + columns % VALUE_SIZE
    # Where a token has this strip's query, key, values and gates.
    queries = key_head * KEY_SIZE + dims
    fields = queries, KEYS + queries, 2 * KEYS + columns, 2 * KEYS + VALUES + heads, in_key, live
    weights = (
        tl.load(rates + heads, live, 0.0),
        tl.load(step_biases + heads, live, 0.0),
        tl.load(skips + heads, live, 0.0),
    )

    strip = tl.load(matrices + source * (KEY_SIZE * VALUES) + places, in_key & live & (source >= 0), 0.0)
    tl.debug_barrier()  # several threads may hold one number, and the source may be the target
    done = 0
    for stop in range(tl.load(item + 9), tl.load(item + 10), 2):
        count, state = tl.load(tables + stop), tl.load(tables + stop + 1).to(tl.int64)
        for at in range(done, count):
            strip, result = _advance(
                strip, tokens + at * WIDTH, fields, weights, LOWEST_STEP, HIGHEST_STEP, DELTA, HEADS, KEY_SIZE
            )
            tl.store(out + at * VALUES + columns, result, live & (at >= kept))
        tl.store(matrices + state * (KEY_SIZE * VALUES) + places, strip, in_key & live & (state >= 0))
        done = count

    held = strip
    for visit in range(tl.load(item + 10), tl.load(item + 11), 3):
        at = trunk + tl.load(tables + visit)
        held = tl.where(tl.load(tables + visit + 1) != 0, strip, held)
        advanced, result = _advance(
            held, tokens + at * WIDTH, fields, weights, LOWEST_STEP, HIGHEST_STEP, DELTA, HEADS, KEY_SIZE
        )
        tl.store(out + at * VALUES + columns, result, live & (at >= kept))
        held = tl.where(tl.load(tables + visit + 2) != 0, advanced, held)


@triton.jit
def _advance(
    strip: tl.tensor,
    token: tl.tensor,
    fields: tl.tuple,
    weights: tl.tuple,
    LOWEST_STEP: tl.constexpr,
    HIGHEST_STEP: tl.constexpr,
    DELTA: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The strip after one more token, and that token's output."""
    queries, keys, values, gates, in_key, live = fields
    rate, step_bias, skip = weights
    query, key = tl.load(token + queries, in_key, 0.0), tl.load(token + keys, in_key, 0.0)
    value, step = tl.load(token + values, live, 0.0), tl.load(token + gates, live, 0.0) + step_bias
    softplus = tl.maximum(step, 0.0) + tl.log(1 + tl.exp(-tl.abs(step)))
    step = tl.maximum(softplus, LOWEST_STEP)
    if HIGHEST_STEP is not None:
        step = tl.minimum(step, HIGHEST_STEP)
    strip *= tl.exp(rate * step)
    if DELTA:
        query *= tl.rsqrt((tl.sum(query * query, 0, keep_dims=True) + _KEY_EPSILON) * KEY_SIZE)
        key *= tl.rsqrt(tl.sum(key * key, 0, keep_dims=True) + _KEY_EPSILON)
        strength = 1 / (1 + tl.exp(-tl.load(token + gates + HEADS, live, 0.0)))
        strip += key * (strength * (value - tl.sum(key * strip, 0, keep_dims=True)))
    else:
        strip += key * (step * value)
    return strip, tl.sum(query * strip, 0, keep_dims=True) + skip * value
