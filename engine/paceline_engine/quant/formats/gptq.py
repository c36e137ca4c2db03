"""GPTQ: codes packed along the inputs, and zeros along the outputs."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import torch
from pydantic import AfterValidator, AliasChoices, BaseModel, Field

from paceline_engine.quant.scheme import ALL, Scheme, Stored, from_unsigned, unpacked, words
from paceline_engine.quant.weight import QuantizedWeight

METHODS = ("gptq",)

GroupSize = Annotated[int, Field(ge=ALL), AfterValidator(lambda size: size or ALL)]

_ONE_IN_EACH_CODE = {4: 0x11111111, 8: 0x01010101}


class Override(BaseModel):
    """The settings of some layers. 16 bits or more leaves them unquantised."""

    bits: Literal[4, 8, 16, 32] | None = None
    group_size: GroupSize | None = None


class _Settings(BaseModel):
    bits: Literal[4, 8]
    group_size: GroupSize = ALL
    desc_act: bool | None = None
    layout: Literal["gptq", "gptq_v2"] = Field(
        "gptq", validation_alias=AliasChoices("checkpoint_format", "format")
    )
    is_marlin_format: Literal[False] = False
    pack_dtype: Literal["int32"] = "int32"
    dynamic: dict[str, Override] | None = None


@dataclass(frozen=True)
class Gptq(Scheme):
    name = "gptq"
    widths: frozenset[int]  # a layer's own width and group size are inferred from its shapes
    group_sizes: frozenset[int]
    zeros_less_one: bool  # the first version of the format
    act_order: bool = False

    def holds(self, tensors: Mapping[str, torch.Tensor], prefix: str) -> bool:
        return f"{prefix}.qweight" in tensors or f"{prefix}.qzeros" in tensors

    def read(self, stored: Stored) -> QuantizedWeight:
        outputs, inputs = stored.outputs, stored.inputs
        widths: dict[tuple[int, ...], int] = {(words(inputs, bits), outputs): bits for bits in self.widths}
        packed = stored.take("qweight", *widths, dtype=torch.int32)
        bits = widths[packed.shape]
        scales, block = stored.scales("scales", [(1, size) for size in self.group_sizes], transposed=True)
        zeros = stored.take("qzeros", (scales.shape[1], words(outputs, bits)), dtype=torch.int32)
        if self.zeros_less_one:
            # The tool subtracts from whole words, borrowing across codes, so add to whole words too.
            zeros = (zeros.long() + _ONE_IN_EACH_CODE[bits]).int()
        ordered = stored.has("g_idx") or (self.act_order and scales.shape[1] > 1)
        groups = stored.groups(block, "g_idx" if ordered else None)
        return from_unsigned(
            bits, unpacked(packed.T, bits, inputs), unpacked(zeros, bits, outputs).T, scales, groups
        )


def parse(settings: dict[str, Any]) -> Gptq:
    parsed = _Settings.model_validate(settings)
    overrides = (parsed.dynamic or {}).values()
    return Gptq(
        "int4" if parsed.bits == 4 else "int8",
        widths_of(parsed.bits, overrides),
        group_sizes_of(parsed.group_size, overrides),
        zeros_less_one=parsed.layout == "gptq",
        act_order=bool(parsed.desc_act),
    )


def widths_of(usual: int, overrides: Iterable[Override]) -> frozenset[int]:
    return frozenset({usual} | {each.bits for each in overrides if each.bits and each.bits <= 8})


def group_sizes_of(usual: int, overrides: Iterable[Override]) -> frozenset[int]:
    return frozenset({usual} | {each.group_size for each in overrides if each.group_size})
