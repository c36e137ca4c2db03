"""A recurrent layer's causal convolution, in which the taps of a tree's node are its ancestors.

A program takes some columns of one span's inputs, and it alone reads and writes those columns of the span's
history and stored inputs. So a span's source can be its target without a race between programs.
"""

import torch
import triton
import triton.language as tl

from paceline_engine.backends.cuda.plans.recurrence import StateItem, most_tokens
from paceline_engine.backends.cuda.step import Step
from paceline_engine.cache.pool import LayerCache
from paceline_engine.cache.specs import STATE_NODES
from paceline_engine.models.mixers import Recurrence

_ITEM_FIELDS = tl.constexpr(len(StateItem._fields))
_STATE_NODES = tl.constexpr(STATE_NODES)
_BLOCK_TOKENS = tl.constexpr(16)
_BLOCK_COLUMNS = 128


def convolve(layer: Recurrence, cache: LayerCache, step: Step, inputs: torch.Tensor) -> torch.Tensor:
    """Also stores the histories and the trees' inputs. `inputs` is [rows, input_size].

    Without heads, it returns the layer's output, with zeros for padding. With heads, it returns the scan's
    input in fp32: for every token, kept ones included, its channels after SiLU, and its gates unchanged.
    """
    spec, rows, spans = layer.spec, len(inputs), len(step.states)
    inputs = inputs if inputs.stride(1) == 1 else inputs.contiguous()
    if spec.heads:
        out = inputs.new_empty(most_tokens(rows, spans), spec.input_size, dtype=torch.float32)
    else:
        out = inputs.new_zeros(rows, spec.input_size)
    _convolve[triton.cdiv(spec.input_size, _BLOCK_COLUMNS), spans](
        inputs,
        inputs.stride(0),
        cache["history"],
        cache["inputs"],
        layer.kernel,
        layer.bias,
        out,
        step.states,
        step.tables,
        WIDTH=spec.input_size,
        CHANNELS=spec.channels,
        TAPS=spec.taps,
        FOR_SCAN=bool(spec.heads),
        BLOCK_HISTORY=triton.next_power_of_2(spec.taps),
        BLOCK_COLUMNS=_BLOCK_COLUMNS,
        num_warps=8,
        num_stages=1,
    )
    return out


@triton.jit
def _convolve(
    inputs: tl.tensor,
    row_stride: tl.tensor,
    histories: tl.tensor,
    stored_inputs: tl.tensor,
    kernel: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    items: tl.tensor,
    tables: tl.tensor,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    FOR_SCAN: tl.constexpr,
    BLOCK_HISTORY: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    item = items + tl.program_id(1) * _ITEM_FIELDS
    tokens = tl.load(item)
    if tokens == 0:
        return
    kept, trunk = tl.load(item + 1), tl.load(item + 2)
    first_row, first_token = tl.load(item + 3).to(tl.int64), tl.load(item + 4).to(tl.int64)
    source, target = tl.load(item + 5).to(tl.int64), tl.load(item + 6).to(tl.int64)
    indices, parents = tables + tl.load(item + 7), tables + tl.load(item + 8)

    columns = tl.program_id(0) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, :]
    in_input, in_channels = columns < WIDTH, columns < CHANNELS
    # Where the span's tokens lie. A history is addressed from its end, by negative token numbers.
    origins = (
        histories + (source + 1) * ((TAPS - 1) * CHANNELS) + columns,
        in_channels & (source >= 0),
        stored_inputs + source * (_STATE_NODES * WIDTH) + columns,
        indices,
        kept,
        inputs + (first_row - kept) * row_stride + columns,
        row_stride,
    )

    for first in range(0 if FOR_SCAN else kept, tokens, _BLOCK_TOKENS):
        own = first + tl.arange(0, _BLOCK_TOKENS)[:, None]
        live = own < tokens
        newest = _gather(origins, own, live, in_input, WIDTH, CHANNELS)
        total = newest * tl.load(kernel + (TAPS - 1) * CHANNELS + columns, in_channels, 0.0)
        at = own
        for tap in range(TAPS - 2, -1, -1):
            in_tree = live & (at >= trunk)  # the root is -1, which makes it the trunk's last token
            at = tl.where(in_tree, trunk + tl.load(parents + at - trunk, in_tree, 0), at - 1)
            weights = tl.load(kernel + tap * CHANNELS + columns, in_channels, 0.0)
            total += _gather(origins, at, live, in_channels, WIDTH, CHANNELS) * weights
        total += tl.load(bias + columns, in_channels, 0.0)
        if FOR_SCAN:
            total = tl.where(in_channels, total / (1 + tl.exp(-total)), newest)
            tl.store(out + (first_token + own) * WIDTH + columns, total, live & in_input)
        else:
            tl.store(out + (first_row - kept + own) * WIDTH + columns, total, live & in_input)

    # Each barrier lets all threads finish reading the source before any of them overwrites it.
    places = tl.arange(0, BLOCK_HISTORY)[:, None]
    for stop in range(tl.load(item + 9), tl.load(item + 10), 2):
        count, state = tl.load(tables + stop), tl.load(tables + stop + 1).to(tl.int64)
        wanted = (places < TAPS - 1) & (state >= 0)
        history = _gather(origins, count - (TAPS - 1) + places, wanted, in_channels, WIDTH, CHANNELS)
        tl.debug_barrier()
        tl.store(
            histories + (state * (TAPS - 1) + places) * CHANNELS + columns, history, wanted & in_channels
        )
    if (target >= 0) & (tokens > trunk):
        nodes = tl.arange(0, _STATE_NODES)[:, None]
        present = trunk + nodes < tokens
        tree = _gather(origins, trunk + nodes, present, in_input, WIDTH, CHANNELS)
        tl.debug_barrier()
        tl.store(stored_inputs + (target * _STATE_NODES + nodes) * WIDTH + columns, tree, present & in_input)


@triton.jit
def _gather(
    origins: tl.tuple,
    at: tl.tensor,
    live: tl.tensor,
    in_columns: tl.tensor,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> tl.tensor:
    """The inputs of these tokens, in fp32. Each is in the history, among the kept ones, or a row."""
    history, has_history, stored, indices, kept, rows, row_stride = origins
    is_kept = live & (at >= 0) & (at < kept)
    found = tl.load(history + at * CHANNELS, live & (at < 0) & has_history, 0.0)
    found += tl.load(stored + tl.load(indices + at, is_kept, 0) * WIDTH, is_kept & in_columns, 0.0)
    return found + tl.load(rows + at * row_stride, live & (at >= kept) & in_columns, 0.0).to(tl.float32)
