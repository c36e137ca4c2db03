"""Rearranges weights into the panels that the native kernels read (native/paceline.h)."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from paceline_engine.allocation import Arena
from paceline_engine.kernels import native
from paceline_engine.models.projections import Embedding
from paceline_engine.quant.ggml import BlockWeight
from paceline_engine.quant.microscaling import is_mxfp4, to_e8m0
from paceline_engine.quant.weight import BITS, QuantizedWeight, Weight, by_rows

Floats = NDArray[np.float32]

_PANEL = 64
_FORMATS = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, "fp8": 3, "int8": 4, "int4": 5, "fp4": 6}
_LINE_INPUTS = {"fp8": 1, "int8": 2, "int4": 8, "fp4": 8}
_GROUP_SIZES = (128, 64, 32, 16, 8)
_FP4_RANKS = torch.tensor([7, 8, 9, 10, 11, 12, 13, 14, 7, 6, 5, 4, 3, 2, 1, 0], dtype=torch.uint8)
_PANELS_AT_ONCE = 8  # keeps the temporaries in cache


def floats(tensor: torch.Tensor | None) -> Floats | None:
    """A copy for the kernels, which does not keep the checkpoint's file open."""
    return None if tensor is None else tensor.detach().to(torch.float32, copy=True).numpy()


class Packer:
    """Packs one model's weights, end to end in the order of the calls."""

    def __init__(self) -> None:
        self._arena = Arena()

    @property
    def packed_bytes(self) -> int:
        return self._arena.used

    def pack(self, weight: Weight, bias: torch.Tensor | None = None) -> "native.Matrix":
        if isinstance(weight, BlockWeight):
            weight = weight.dense()
        if isinstance(weight, QuantizedWeight):
            return self._pack_quantized(weight, bias)
        return self._pack_dense(weight, bias)[0]

    def pack_gated(
        self,
        gate: Weight,
        up: Weight,
        gate_bias: torch.Tensor | None = None,
        up_bias: torch.Tensor | None = None,
    ) -> "native.Matrix":
        """One matrix in which each panel holds half gate columns and half the matching up columns."""

        def interleave(*pair: torch.Tensor) -> torch.Tensor:
            halves = [_pad_rows(part, _PANEL // 2).unflatten(0, (-1, _PANEL // 2)) for part in pair]
            return torch.stack(halves, dim=1).flatten(0, 2)

        bias = None if gate_bias is None or up_bias is None else interleave(gate_bias, up_bias)
        return self.pack(by_rows(interleave, gate, up), bias)

    def pack_tied(
        self, head: Weight, bias: torch.Tensor | None, table: torch.Tensor | BlockWeight
    ) -> tuple["native.Matrix", Embedding]:
        """If the embedding's table is the head's weight, it is read from there and not kept twice."""
        if (
            not isinstance(head, torch.Tensor)
            or isinstance(table, BlockWeight)
            or head.data_ptr() != table.data_ptr()
        ):
            return self.pack(head, bias), self.keep_table(table)
        matrix, data = self._pack_dense(head, bias)
        return matrix, _rows_of_panels(data, table.dtype)

    def keep_table(self, table: torch.Tensor | BlockWeight) -> Embedding:
        table = table.dense() if isinstance(table, BlockWeight) else table
        kept = self._arena.take(table.nbytes).view(table.dtype).view(table.shape).copy_(table)
        return lambda ids: F.embedding(ids, kept).float()

    def _pack_dense(
        self, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> tuple["native.Matrix", torch.Tensor]:
        (outputs, inputs), dtype = weight.shape, weight.dtype
        data = self._take(outputs, inputs * dtype.itemsize)
        for rows, to in zip(
            weight.detach().split(_PANELS_AT_ONCE * _PANEL), data.split(_PANELS_AT_ONCE), strict=True
        ):
            columns = _pad_rows(rows, _PANEL).view(-1, _PANEL, inputs).transpose(1, 2)
            if dtype == torch.bfloat16:
                columns = columns.unflatten(2, (2, -1)).transpose(2, 3)
            to.view(dtype).view(columns.shape).copy_(columns)
        return native.matrix(data.numpy(), _FORMATS[dtype], outputs, inputs, _padded_bias(bias)), data

    def _pack_quantized(self, weight: QuantizedWeight, bias: torch.Tensor | None) -> "native.Matrix":
        (outputs, inputs), layout = weight.shape, _lay_out(weight)
        line, bits = _LINE_INPUTS[weight.kind], BITS[weight.kind]
        stored = inputs if layout.order is None else len(layout.order)
        e8m0 = is_mxfp4(weight)
        scale_bytes, scales_of = (1, _scale_exponents) if e8m0 else (4, _scale_words)
        data = self._take(outputs, -(-stored // line) * line * bits // 8 + scale_bytes * len(layout.groups))
        for index, to in enumerate(data.split(_PANELS_AT_ONCE)):
            rows = slice(index * _PANELS_AT_ONCE * _PANEL, (index + 1) * _PANELS_AT_ONCE * _PANEL)
            parts = (scales_of(weight, rows, layout), _lines(weight, rows, layout))
            # [rows, groups, items] to [panels, groups, items, PANEL], as bytes
            panels = (
                _pad_rows(part, _PANEL).unflatten(0, (-1, _PANEL)).permute(0, 2, 3, 1) for part in parts
            )
            packed = torch.cat([part.contiguous().flatten(2).view(torch.uint8) for part in panels], dim=2)
            to.copy_(packed.flatten(1)[:, : to.shape[1]])
        order = None if layout.order is None else layout.order.int().numpy()
        zeros = bits == 4 or weight.zeros is not None
        form = _FORMATS[weight.kind]
        padded = _padded_bias(bias)
        return native.matrix(data.numpy(), form, outputs, inputs, padded, layout.size, zeros, order, e8m0)

    def _take(self, outputs: int, row_bytes: int) -> torch.Tensor:
        panels = -(-outputs // _PANEL)
        return self._arena.take(panels * _PANEL * row_bytes).view(panels, -1)


def _rows_of_panels(data: torch.Tensor, dtype: torch.dtype) -> Embedding:
    """In numpy, whose small operations take a fraction of the time of torch's."""
    bfloat16, columns = dtype == torch.bfloat16, np.arange(_PANEL)
    panels = data.view(torch.uint16 if bfloat16 else dtype).view(len(data), -1, _PANEL).numpy()
    places = columns % 32 * 2 + columns // 32 if bfloat16 else columns

    def look_up(ids: torch.Tensor) -> torch.Tensor:
        panel, column = np.divmod(ids.numpy(), _PANEL)
        rows = panels[panel, :, places[column]]
        if bfloat16:
            return torch.from_numpy((rows.astype(np.uint32, order="C") << 16).view(np.float32))
        return torch.from_numpy(rows.astype(np.float32, order="C"))

    return look_up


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
    elif BITS[weight.kind] == 4:
        words = (words + 0x80) & ~0xFF | (12 if weight.kind == "fp4" else 0)
    return words[:, :, None]


def _scale_exponents(weight: QuantizedWeight, rows: slice, layout: _Layout) -> torch.Tensor:
    """uint8 [rows of whole panels, groups, 1]. Padding has a scale of 1: byte 0 is a slow subnormal."""
    return to_e8m0(_pad_rows(weight.scales[rows][:, layout.groups], _PANEL))[:, :, None]


def _lines(weight: QuantizedWeight, rows: slice, layout: _Layout) -> torch.Tensor:
    """[rows, groups, lines of a group], in a type as wide as a row's part of a line."""
    codes = weight.codes[rows]
    if layout.order is not None:
        codes = codes.index_select(1, layout.order.clamp(min=0))
    if weight.kind == "fp4":
        codes = _FP4_RANKS[_pad_rows(codes, _PANEL).int()]  # padded first, because rank 0 is not 0
    codes = F.pad(codes, (0, -codes.shape[1] % layout.size)).contiguous()
    if BITS[weight.kind] == 4:
        eights = codes.view(len(codes), -1, 2, 2, 2)  # input 4a + 2b + c goes to byte 2c + a, nibble b
        codes = (eights[:, :, :, 0] | eights[:, :, :, 1] << 4).transpose(2, 3).flatten(1)
    word = {"fp8": torch.uint8, "int8": torch.int16}.get(weight.kind, torch.int32)
    return codes.contiguous().view(word).view(len(codes), len(layout.groups), -1)


def _pad_rows(tensor: torch.Tensor, multiple: int) -> torch.Tensor:
    missing = -len(tensor) % multiple
    return (F.pad(tensor, (0, 0) * (tensor.ndim - 1) + (0, missing)) if missing else tensor).contiguous()


def _padded_bias(bias: torch.Tensor | None) -> Floats | None:
    return None if bias is None else _pad_rows(bias.detach().float(), _PANEL).clone().numpy()
