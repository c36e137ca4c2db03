"""Quantised weights in one form, whether read from a checkpoint or quantised online, while loading."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeVar, cast

import torch
import torch.nn.functional as F

from paceline_engine.quant.ggml import BlockWeight

QuantFormat = Literal["int8", "int4", "fp8", "fp4"]

FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
BITS: dict[QuantFormat, int] = {"int8": 8, "int4": 4, "fp8": 8, "fp4": 4}
# How many inputs share a scale in online quantisation.
GROUP_SIZES: dict[QuantFormat, int] = {"int8": 128, "int4": 64, "fp8": 128, "fp4": 64}
_FP8_LARGEST = 448.0
_ROWS_AT_ONCE = 256  # keeps the temporaries in cache


@dataclass(frozen=True)
class QuantizedWeight:
    """weight[o, i] = (value of codes[o, i] - zeros[o, groups[i]]) * scales[o, groups[i]]

    A code takes a whole byte here, so only one matrix at a time should exist in this form.
    """

    kind: QuantFormat
    codes: torch.Tensor  # uint8 [outputs, inputs]: 0 to 15, or the bits of an int8, an E4M3 or an E2M1
    scales: torch.Tensor  # float32 [outputs, groups]
    groups: torch.Tensor  # int64 [inputs], in any order
    zeros: torch.Tensor | None = None  # int8 [outputs, groups]; only for the integer kinds

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    def dense(
        self, dtype: torch.dtype = torch.float32, fp4_values: torch.Tensor = FP4_VALUES
    ) -> torch.Tensor:
        if self.kind == "fp4":
            values = fp4_values[self.codes.int()]
        else:
            values = self.codes.view(torch.float8_e4m3fn if self.kind == "fp8" else torch.int8).float()
        if self.zeros is not None:
            values -= self.zeros.index_select(1, self.groups)
        return values.mul_(self.scales.index_select(1, self.groups)).to(dtype)


Weight = torch.Tensor | QuantizedWeight | BlockWeight  # [outputs, inputs]
Table = torch.Tensor | BlockWeight  # an embedding's: [tokens, width]
W = TypeVar("W", bound=Weight)


class Unstackable(Exception):
    """Weights differ in their kind or their groups, and so cannot be rows of one matrix."""


def by_rows(change: Callable[..., torch.Tensor], *weights: Weight) -> Weight:
    """Applies a function that picks, pads or joins rows. Raises Unstackable."""
    first = weights[0]
    if not all(stackable(first, other) for other in weights[1:]):
        raise Unstackable

    def changed(field: str) -> torch.Tensor:
        return change(*(getattr(each, field) for each in weights))

    if isinstance(first, torch.Tensor):
        return change(*weights)
    if isinstance(first, BlockWeight):
        return replace(first, blocks=changed("blocks"))
    zeros = None if first.zeros is None else changed("zeros")
    return replace(first, codes=changed("codes"), scales=changed("scales"), zeros=zeros)


def stackable(one: Weight, other: Weight) -> bool:
    """Whether their rows can be those of one matrix."""
    if isinstance(one, QuantizedWeight) and isinstance(other, QuantizedWeight):
        first, second = ((each.kind, each.zeros is None, each.scales.shape[1]) for each in (one, other))
        return first == second and torch.equal(one.groups, other.groups)
    if isinstance(one, BlockWeight) and isinstance(other, BlockWeight):
        if one.places is None or other.places is None:
            return one.kind == other.kind and one.places is other.places
        return one.kind == other.kind and torch.equal(one.places, other.places)
    return isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor)


def dequantized(weight: Weight, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """A weight that is not quantised keeps its type."""
    return weight if isinstance(weight, torch.Tensor) else weight.dense(dtype)


def stacked(weights: Sequence[Weight]) -> Weight:
    return weights[0] if len(weights) == 1 else by_rows(lambda *parts: torch.cat(parts), *weights)


def columns(weight: W, wanted: slice | torch.Tensor) -> W:
    if isinstance(weight, torch.Tensor):
        return cast(W, weight[:, wanted])
    if isinstance(weight, BlockWeight):
        return cast(W, weight.columns(wanted))
    used, groups = weight.groups[wanted].unique(return_inverse=True)
    zeros = None if weight.zeros is None else weight.zeros[:, used]
    kept = QuantizedWeight(weight.kind, weight.codes[:, wanted], weight.scales[:, used], groups, zeros)
    return cast(W, kept)


def quantise(weight: torch.Tensor, kind: QuantFormat) -> QuantizedWeight:
    """Rounds to the nearest code. Each row has a scale for every group of consecutive inputs."""
    size, inputs = GROUP_SIZES[kind], weight.shape[1]
    blocks = (
        F.pad(rows.float(), (0, -inputs % size)).unflatten(1, (-1, size))
        for rows in weight.split(_ROWS_AT_ONCE)
    )
    codes, scales, zeros = zip(*(_round(block, kind) for block in blocks), strict=True)
    return QuantizedWeight(
        kind,
        torch.cat(codes).flatten(1)[:, :inputs],
        torch.cat(scales).squeeze(2),
        torch.arange(inputs) // size,
        torch.cat(zeros).squeeze(2).to(torch.int8) if kind == "int4" else None,
    )


def _round(block: torch.Tensor, kind: QuantFormat) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The codes, scales and zeros of [rows, groups, size] weights."""
    low, high = block.amin(2, keepdim=True).clamp(max=0), block.amax(2, keepdim=True).clamp(min=0)
    if kind == "int4":
        scales = (high - low) / 15
    else:
        scales = torch.maximum(high, -low) / {"int8": 127, "fp8": _FP8_LARGEST, "fp4": 6}[kind]
    if BITS[kind] == 4:
        scales = scales.bfloat16().float()  # every backend stores a bf16 scale exactly
    divisors = scales.clamp(min=1e-30)
    steps, zeros = block / divisors, (-low / divisors).round()
    if kind == "int8":
        codes = steps.round_().to(torch.int8)
    elif kind == "int4":
        codes = steps.round_().add_(zeros).clamp_(0, 15).to(torch.uint8)
    elif kind == "fp8":
        codes = steps.clamp_(-_FP8_LARGEST, _FP8_LARGEST).to(torch.float8_e4m3fn)
    else:
        # E2M1 counts in halves up to 2, in ones up to 4, and then in twos.
        size = steps.abs()
        levels = torch.minimum(torch.minimum(size * 2, size + 2), size / 2 + 4).round_().clamp_(max=7)
        codes = levels.add_((steps < 0) * 8).to(torch.uint8)
    return codes.view(torch.uint8), scales, zeros
