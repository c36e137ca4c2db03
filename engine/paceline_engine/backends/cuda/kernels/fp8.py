"""E4M3 numbers as bytes, inside kernels. Triton has no such type before sm_89."""

import triton
import triton.language as tl


@triton.jit
def from_e4m3(codes: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The exact values of uint8 codes. The two codes for NaN give 480 and -480.

    A code's bits are moved into a 16-bit float, and one product corrects the exponent's bias.
    """
    wide = codes.to(tl.uint16)
    sign, size = (wide & 0x80) << 8, wide & 0x7F
    if dtype == tl.bfloat16:
        values = (sign | size << 4).to(tl.bfloat16, bitcast=True) * tl.full((), 2.0**120, tl.bfloat16)
    else:
        values = ((sign | size << 7).to(tl.float16, bitcast=True) * 256.0).to(dtype)
    return values


@triton.jit
def to_e4m3(values: tl.tensor) -> tl.tensor:
    """The uint8 codes of fp32 values: rounded to the nearest, ties to even, and limited to 448."""
    size = tl.minimum(tl.abs(values), 448.0)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)
    # Beside 2^14, the last place of a float is 2^-9, which is the step between subnormal codes.
    subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 0xF
    sign = values.to(tl.int32, bitcast=True) >> 24 & 0x80
    return (sign | tl.where(size < 0.015625, subnormal, normal)).to(tl.uint8)
