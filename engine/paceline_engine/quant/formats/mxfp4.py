"""gpt-oss's MXFP4. Only experts are quantised, and one tensor holds a matrix of all of a layer's experts.

`NAME_blocks` is uint8 [experts, outputs, groups, 16], two E2M1 codes to a byte, and `NAME_scales` is E8M0
[experts, outputs, groups]. NAME is `down_proj`, or `gate_up_proj`, in which gate and up rows alternate.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from math import ceil
from typing import Any

import torch

from paceline_engine.errors import ModelError
from paceline_engine.quant.microscaling import MXFP4, e8m0_values
from paceline_engine.quant.scheme import Scheme, Stored, Width, unpacked
from paceline_engine.quant.weight import QuantizedWeight

METHODS = ("mxfp4",)

# For each of an expert's matrices: the tensor that has it, its first row there, and the step between rows.
_PLACES = {
    "gate_proj": ("gate_up_proj", 0, 2),
    "up_proj": ("gate_up_proj", 1, 2),
    "down_proj": ("down_proj", 0, 1),
}
_MATRIX = re.compile(rf"(?P<experts>.+)\.(?P<index>\d+)\.(?P<part>{'|'.join(_PLACES)})")


@dataclass(frozen=True)
class Mxfp4(Scheme):
    """A matrix goes by the name that it would have if stored alone, such as `....experts.3.up_proj`."""

    name = "mxfp4"

    def holds(self, tensors: Mapping[str, torch.Tensor], prefix: str) -> bool:
        match = _MATRIX.fullmatch(prefix)
        if match is None:
            return False
        stack = f"{match['experts']}.{_PLACES[match['part']][0]}"
        return f"{stack}_blocks" in tensors or f"{stack}_scales" in tensors

    def read(self, stored: Stored) -> QuantizedWeight:
        match = _MATRIX.fullmatch(stored.prefix)
        if match is None:
            raise ModelError(f"{stored.prefix} is not an expert's matrix, and mxfp4 holds no others")
        experts = Stored(stored.tensors, match["experts"], stored.outputs, stored.inputs)
        return expert_weight(experts, int(match["index"]), match["part"])

    def width(self, module: str) -> Width | None:
        return MXFP4 if _MATRIX.fullmatch(module) else None


def parse(settings: dict[str, Any]) -> Mxfp4:
    return Mxfp4("fp4")


def expert_weight(experts: Stored, index: int, part: str) -> QuantizedWeight:
    """One expert's "gate_proj", "up_proj" or "down_proj". Reads no other expert's bytes.

    `experts` has the prefix of the layer's experts, and the outputs and inputs of this one matrix.
    """
    (stack, first, step), size = _PLACES[part], MXFP4.group_size
    codes, scales = f"{stack}_blocks", f"{stack}_scales"
    count = experts.take(codes).shape[:1]
    grid = *count, step * experts.outputs, ceil(experts.inputs / size)
    blocks = experts.take(codes, (*grid, size // 2), dtype=torch.uint8)
    exponents = experts.take(scales, grid, dtype=torch.uint8)
    if not 0 <= index < len(blocks):
        raise experts.fault(codes, f"has {len(blocks)} experts, but its config calls for expert {index}")
    return QuantizedWeight(
        "fp4",
        unpacked(blocks[index, first::step], 4, experts.inputs),
        e8m0_values(experts, scales, exponents[index, first::step]),
        experts.groups((1, size)),
    )
