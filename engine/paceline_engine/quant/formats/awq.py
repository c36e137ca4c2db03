"""AWQ in its GEMM layout: 4-bit codes and zeros, both packed along the outputs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import torch
from pydantic import AliasChoices, BaseModel, BeforeValidator, Field

from paceline_engine.errors import ModelError
from paceline_engine.quant.formats.gptq import GroupSize, Override, group_sizes_of
from paceline_engine.quant.scheme import Scheme, Stored, from_unsigned, unpacked, words
from paceline_engine.quant.weight import QuantizedWeight

METHODS = ("awq",)

_Gemm = Annotated[Literal["gemm"], BeforeValidator(lambda layout: str(layout).lower())]

# AutoAWQ divides these activation functions by scales of their own where an MLP has no gate, as in GPT-NeoX.
_ACTIVATIONS = ("act", "gelu_impl")


class _Settings(BaseModel):
    bits: Literal[4] = Field(4, validation_alias=AliasChoices("bits", "w_bit"))
    group_size: GroupSize = Field(128, validation_alias=AliasChoices("group_size", "q_group_size"))
    version: _Gemm = "gemm"
    format: _Gemm = "gemm"
    dynamic: dict[str, Override] | None = None


@dataclass(frozen=True)
class Awq(Scheme):
    name = "awq"
    group_sizes: frozenset[int]  # a layer's shapes tell which of these it has

    def holds(self, tensors: Mapping[str, torch.Tensor], prefix: str) -> bool:
        return f"{prefix}.qweight" in tensors or f"{prefix}.qzeros" in tensors

    def read(self, stored: Stored) -> QuantizedWeight:
        for name in (f"{stored.prefix.rpartition('.')[0]}.{each}.scales" for each in _ACTIVATIONS):
            if name in stored.tensors and (stored.tensors[name] != 1).any():
                raise ModelError(f"{name} scales an activation function, which is not supported")
        outputs, inputs = stored.outputs, stored.inputs
        packed = stored.take("qweight", (inputs, words(outputs, 4)), dtype=torch.int32)
        scales, block = stored.scales("scales", [(1, size) for size in self.group_sizes], transposed=True)
        zeros = stored.take("qzeros", (scales.shape[1], words(outputs, 4)), dtype=torch.int32)
        return from_unsigned(
            4, _by_output(packed)[:outputs], _by_output(zeros)[:outputs], scales, stored.groups(block)
        )


def parse(settings: dict[str, Any]) -> Awq:
    parsed = _Settings.model_validate(settings)
    return Awq("int4", group_sizes_of(parsed.group_size, (parsed.dynamic or {}).values()))


def _by_output(packed: torch.Tensor) -> torch.Tensor:
    """A word holds four even outputs, and then the four odd ones."""
    rows, count = packed.shape
    codes = unpacked(packed, 4, 8 * count).T.contiguous()
    return codes.view(count, 2, 4, rows).transpose(1, 2).reshape(8 * count, rows)
