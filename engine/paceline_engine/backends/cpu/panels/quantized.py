"""Weights with a scale for each group of inputs: int8, int4, fp8 and fp4."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from paceline_engine.allocation import Arena
from paceline_engine.backends.cpu.panels.base import Panels, in_pieces, pad_rows, take_panels, transposed
from paceline_engine.quant.microscaling import is_mxfp4, to_e8m0
from paceline_engine.quant.weight import BITS, QuantizedWeight

_GROUP_SIZES = (128, 64, 32, 16, 8)
_FP4_RANKS = torch.tensor([7, 8, 9, 10, 11, 12, 13, 14, 7, 6, 5, 4, 3, 2, 1, 0], dtype=torch.uint8)


def quantized_panels(weight: QuantizedWeight, arena: Arena) -> Panels:
    (outputs, inputs), layout = weight.shape, _lay_out(weight)
    line, e8m0 = 1 if weight.kind == "fp8" else 8, is_mxfp4(weight)
    stored = inputs if layout.order is None else len(layout.order)
    scale_bytes, scales_of = (1, _scale_exponents) if e8m0 else (4, _scale_words)
    code_bytes = -(-stored // line) * line * BITS[weight.kind] // 8
    data = take_panels(arena, outputs, code_bytes + scale_bytes * len(layout.groups))
    for rows, to in in_pieces(data):
        to.copy_(transposed(scales_of(weight, rows, layout), _lines(weight, rows, layout))[:, : to.shape[1]])
    options = {
        "group": layout.size,
        "zeros": weight.kind == "int4" or weight.zeros is not None,
        "order": None if layout.order is None else layout.order.int().numpy(),
    }
    return Panels(data, "mxfp4" if e8m0 else weight.kind, options)


@dataclass(frozen=True)
class _Layout:
    """The kernels need groups of consecutive inputs and one size. Other groups are sorted and padded."""

    size: int
    groups: torch.Tensor  # for each stored group, the weight's group that it is a part of
    order: torch.Tensor | None = None  # for each stored input, the weight's input; -1 for padding


def _lay_out(weight: QuantizedWeight) -> _Layout:
    groups, options = weight.groups, []
    counts, bits = torch.bincount(groups), BITS[weight.kind]
    for size in _GROUP_SIZES:
        if torch.equal(groups, groups[::size].repeat_interleave(size)[: len(groups)]):
            options.append((len(groups) * bits + 32 * len(groups[::size]), False, size))
        options.append((int((-(-counts // size)).sum()) * (size * bits + 32), True, size))
    _, reordered, size = min(options, key=lambda option: option[0])  # the first of the smallest
    if not reordered:
        return _Layout(size, groups[::size])
    stored = torch.arange(len(counts)).repeat_interleave(-(-counts // size))
    gaps = -counts % size
    sorted_groups, inputs = groups.sort(stable=True)
    order = torch.full((len(stored) * size,), -1)
    order[torch.arange(len(groups)) + (gaps.cumsum(0) - gaps)[sorted_groups]] = inputs
    return _Layout(size, stored, order)


def _scale_words(weight: QuantizedWeight, rows: slice, layout: _Layout) -> torch.Tensor:
    """int32 [rows, groups, 1]. A zero point takes the lowest byte, which an fp16 scale leaves free."""
    scales = weight.scales[rows][:, layout.groups] * {"fp8": 256, "fp4": 0.5}.get(weight.kind, 1)
    words = scales.contiguous().view(torch.int32)
    if weight.zeros is not None:
        words = (words + 0x80) & ~0xFF | weight.zeros[rows][:, layout.groups].int() & 0xFF
    elif BITS[weight.kind] == 4:  # fp4 too, whose bits with wide inputs are those of the first release
        words = (words + 0x80) & ~0xFF
    return words[:, :, None]


def _scale_exponents(weight: QuantizedWeight, rows: slice, layout: _Layout) -> torch.Tensor:
    """uint8 [rows of whole panels, groups, 1]. Padding has a scale of 1: byte 0 is a slow subnormal."""
    return to_e8m0(pad_rows(weight.scales[rows][:, layout.groups]))[:, :, None]


def _lines(weight: QuantizedWeight, rows: slice, layout: _Layout) -> torch.Tensor:
    """[rows, groups, items of a group]: bytes for fp8, and otherwise 32-bit words."""
    codes = weight.codes[rows]
    if layout.order is not None:
        codes = codes.index_select(1, layout.order.clamp(min=0))
    if weight.kind == "fp4":
        codes = _FP4_RANKS[pad_rows(codes).int()]  # padded first, because rank 0 is not 0
    codes = F.pad(codes, (0, -codes.shape[1] % layout.size)).contiguous()
    if BITS[weight.kind] == 4:
        fours = codes.view(torch.int32)
        codes = fours[:, ::2] | fours[:, 1::2] << 4
    elif weight.kind == "int8":
        codes = (codes ^ 128).view(torch.int32)
    return codes.view(len(codes), len(layout.groups), -1)
