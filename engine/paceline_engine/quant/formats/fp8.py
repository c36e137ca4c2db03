"""E4M3 weights with a scale for each matrix, each output or each block."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from pydantic import BaseModel, PositiveInt

from paceline_engine.quant.scheme import ALL, Block, Scheme, Stored
from paceline_engine.quant.weight import QuantizedWeight

METHODS = ("fp8", "fbgemm_fp8")

_SCALES = ("weight_scale", "weight_scale_inv")


class _Settings(BaseModel):
    weight_block_size: tuple[PositiveInt, PositiveInt] | None = None
    fmt: Literal["e4m3", "float8_e4m3fn"] = "e4m3"
    format: Literal["e4m3", "float8_e4m3fn", "fp8"] = "e4m3"
    weight_scale_semantics: Literal["inverse"] | None = None


@dataclass(frozen=True)
class Fp8(Scheme):
    name = "fp8"
    block: Block | None
    # Despite its name, weight_scale_inv multiplies the codes. Only GPTQModel's divides them, and it says so.
    divides: bool

    def holds(self, tensors: Mapping[str, torch.Tensor], prefix: str) -> bool:
        weight = tensors.get(f"{prefix}.weight")
        narrow = weight is not None and weight.itemsize == 1
        return narrow or any(f"{prefix}.{leaf}" in tensors for leaf in _SCALES)

    def read(self, stored: Stored) -> QuantizedWeight:
        codes = stored.fp8_codes()
        usual = "weight_scale_inv" if self.block or self.divides else "weight_scale"
        leaf = next(filter(stored.has, _SCALES), usual)
        scales, block = stored.scales(leaf, [self.block] if self.block else [(ALL, ALL), (1, ALL)])
        if self.divides:
            scales = scales.reciprocal()
            if not scales.isfinite().all():
                raise stored.fault(leaf, "holds a divisor of 0")
        return QuantizedWeight("fp8", codes, scales, stored.groups(block))


def parse(settings: dict[str, Any]) -> Fp8:
    parsed = _Settings.model_validate(settings)
    return Fp8("fp8", parsed.weight_block_size, divides=parsed.weight_scale_semantics == "inverse")
