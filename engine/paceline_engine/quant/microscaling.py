"""NVFP4 and the MX formats: tiny floats, with a one-byte scale for every few consecutive inputs.

The tools name these tensors differently, but agree on their layout.
"""

from math import ceil

import torch

from paceline_engine.errors import ModelError
from paceline_engine.quant.scheme import Stored, Width, unpacked
from paceline_engine.quant.weight import QuantizedWeight

NVFP4 = Width("fp4", 16)  # an E4M3 scale times the matrix's global scale needs a float32
MXFP4 = Width("fp4", 32, scale_bits=8)
MXFP8 = Width("fp8", 32, scale_bits=16)  # bfloat16 holds every E8M0 scale

_E8M0_NAN = 0xFF


def read_nvfp4(
    stored: Stored, codes: str, global_scale: str, group_size: int, *, divides: bool
) -> QuantizedWeight:
    """`codes` and `global_scale` name tensors. The global scale multiplies or divides each group's."""
    values, block = _fp4_codes(stored, codes), (1, group_size)
    stored.take("weight_scale", dtype=torch.float8_e4m3fn)
    scales, _ = stored.scales("weight_scale", [block])
    factor, _ = stored.scales(global_scale, [(stored.outputs, stored.inputs)])
    scales = scales / factor if divides else scales * factor
    if not scales.isfinite().all():
        raise stored.fault(global_scale, f"is {float(factor[0]):g}, which gives scales that are not finite")
    return QuantizedWeight("fp4", values, scales, stored.groups(block))


def read_mxfp4(stored: Stored, codes: str) -> QuantizedWeight:
    values = _fp4_codes(stored, codes)
    return QuantizedWeight("fp4", values, _mx_scales(stored), stored.groups((1, MXFP4.group_size)))


def read_mxfp8(stored: Stored) -> QuantizedWeight:
    values = stored.fp8_codes()
    return QuantizedWeight("fp8", values, _mx_scales(stored), stored.groups((1, MXFP8.group_size)))


def from_ggml_mxfp4(rows: torch.Tensor, name: str) -> QuantizedWeight:
    """In a GGUF file, a block is its scale and then 16 bytes, whose low halves are its first 16 inputs."""
    blocks = rows.unflatten(1, (-1, 1 + MXFP4.group_size // 2))
    exponents, packed = blocks[:, :, 0], blocks[:, :, 1:]
    if exponents.max() == _E8M0_NAN:
        raise ModelError(f"{name} has scales that are not finite")
    codes = torch.cat([packed & 15, packed >> 4], dim=2).flatten(1)
    return QuantizedWeight(
        "fp4", codes, from_e8m0(exponents), torch.arange(codes.shape[1]) // MXFP4.group_size
    )


def e8m0_values(stored: Stored, leaf: str, exponents: torch.Tensor) -> torch.Tensor:
    """The float32 powers of two for these bytes, which come from the tensor named `leaf`."""
    if exponents.max() == _E8M0_NAN:
        raise stored.fault(leaf, "holds values that are not finite")
    return from_e8m0(exponents)


def from_e8m0(exponents: torch.Tensor) -> torch.Tensor:
    """float32 2 ** (byte - 127). A byte is the float's exponent field, except that 0 gives a subnormal."""
    return (exponents.int() << 23).clamp_(min=1 << 22).view(torch.float32)


def to_e8m0(scales: torch.Tensor) -> torch.Tensor:
    """The bytes for powers of two. E8M0 has no 0, so the scales of a row of padding become 1."""
    return (scales.float().masked_fill(scales == 0, 1).view(torch.int32) >> 23).to(torch.uint8)


def is_mxfp4(weight: QuantizedWeight) -> bool:
    """Whether it is fp4, and `to_e8m0` of its scales leaves every weight as it is.

    Only the values are consulted, so the answer holds however a matrix has been cut, joined or padded.
    """
    if weight.kind != "fp4" or weight.scales.is_meta:
        return False
    changed = (from_e8m0(to_e8m0(weight.scales)) != weight.scales).any(dim=1)
    return not (weight.scales[changed].any() or weight.codes[changed].any())


def _fp4_codes(stored: Stored, leaf: str) -> torch.Tensor:
    """A byte holds two neighbouring inputs, the first in its low half."""
    packed = stored.take(leaf, (stored.outputs, ceil(stored.inputs / 2)), dtype=torch.uint8)
    return unpacked(packed, 4, stored.inputs)


def _mx_scales(stored: Stored) -> torch.Tensor:
    exponents = stored.take("weight_scale", stored.grid((1, MXFP4.group_size)), dtype=torch.uint8)
    return e8m0_values(stored, "weight_scale", exponents)
