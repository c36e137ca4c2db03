"""auto-round's own export, which borrows the packing of GPTQ or of AWQ."""

from typing import Any, Literal

from pydantic import BaseModel

from paceline_engine.errors import ModelError
from paceline_engine.quant.formats.awq import Awq
from paceline_engine.quant.formats.gptq import Gptq, GroupSize, Override, group_sizes_of, widths_of

METHODS = ("auto-round",)


class _Override(Override):
    data_type: Literal["int", "float", "fp", "fp16", "bf16"] | None = None


class _Settings(BaseModel):
    packing_format: Literal[
        "auto_round", "auto_round:gptqmodel", "auto_round:auto_gptq", "auto_round:auto_awq"
    ]
    data_type: Literal["int"] = "int"
    bits: Literal[4, 8]
    group_size: GroupSize
    act_bits: Literal[16, 32] | None = None  # with fewer, the weights have a packing of their own
    extra_config: dict[str, _Override] | None = None


def parse(settings: dict[str, Any]) -> Gptq | Awq:
    parsed = _Settings.model_validate(settings)
    overrides = (parsed.extra_config or {}).values()
    widths, group_sizes = widths_of(parsed.bits, overrides), group_sizes_of(parsed.group_size, overrides)
    if parsed.packing_format == "auto_round:auto_awq":
        if widths != {4}:
            raise ModelError("it has 8-bit layers in AWQ's packing, which is supported only at 4 bits")
        return Awq("int4", group_sizes)
    zeros_less_one = parsed.packing_format == "auto_round:auto_gptq"
    return Gptq("int4" if parsed.bits == 4 else "int8", widths, group_sizes, zeros_less_one)
