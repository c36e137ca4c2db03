"""Turns tiles of packed codes into weights, inside kernels. matrix.py describes the layout.

Conversion instructions are slow, so a code's bits are moved into the low bits of a 16-bit float instead. That
gives a tiny number in proportion to the code's value, and one multiply-add corrects it. All of this is done
on pairs: two such floats in a uint32.
"""

import torch
import triton
import triton.language as tl

from paceline_engine.backends.cuda import matrix

TILE = tl.constexpr(matrix.TILE)
_CHUNK = tl.constexpr(matrix.CHUNK)
_OFFSET = tl.constexpr(matrix.OFFSET)
_FP4_SIGN_BITS = tl.constexpr(matrix.FP4_SIGN_BITS)
_BOTH = tl.constexpr(0x10001)  # times a 16-bit pattern, gives it in both halves of a pair
_WIDENED_AT_ONCE = 64  # outputs
_RUNS_PTX = tl.constexpr(not triton.knobs.runtime.interpret)


def widened(stored: matrix.DeviceMatrix) -> torch.Tensor:
    """[outputs, inputs] in the activations' type, for a matrix whose inputs are stored in their own order."""
    out = stored.codes.new_empty(stored.outputs, stored.inputs, dtype=stored.dtype)
    padded_outputs, _, group_stride = stored.scale_strides
    _widen[(triton.cdiv(stored.outputs, _WIDENED_AT_ONCE), stored.stored_inputs // matrix.TILE)](
        stored.codes,
        stored.scales,
        stored.zeros,
        out,
        *out.shape,
        padded_outputs,
        group_stride,
        kind=stored.kind,
        group_size=stored.group_size,
        block=_WIDENED_AT_ONCE,
    )
    return out


@triton.jit
def _widen(
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    out: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    padded_outputs: tl.tensor,
    group_stride: tl.tensor,
    kind: tl.constexpr,
    group_size: tl.constexpr,
    block: tl.constexpr,
) -> None:
    dtype: tl.constexpr = out.dtype.element_ty
    output, tile = tl.program_id(0) * block + tl.arange(0, block), tl.program_id(1).to(tl.int64)
    group, within = tile * (TILE // group_size) * group_stride, tl.minimum(output, outputs - 1)
    weights, _ = load_tile(
        codes, scales, zeros, tile, group, within, padded_outputs, group_stride, kind, group_size, dtype, True
    )
    row, column = output.to(tl.int64)[:, None], tile * TILE + tl.arange(0, TILE)[None, :]
    weights *= attenuation(kind, dtype, True)
    tl.store(out + row * inputs + column, weights, (row < outputs) & (column < inputs))


@triton.constexpr_function
def attenuation(kind: str | None, dtype: tl.dtype, scaled: bool) -> float:
    """By how many times `load_tile` gives too little. It is cheaper to correct sums than weights."""
    if kind in ("int4", "int8") and not scaled:
        return 64.0 if dtype == tl.bfloat16 else 512.0
    # The whole of a float's shortfall would make a bf16 scale of 4 infinite.
    return 2.0**30 if kind in ("fp4", "fp8") and scaled and dtype == tl.bfloat16 else 1.0


@triton.constexpr_function
def _shortfall(kind: str, half: tl.dtype) -> float:
    """By how many times a float's field, or the result of `_integers`, is too small."""
    own_bias = {"fp4": 1, "fp8": 7}.get(kind)
    return float(2 ** (half.exponent_bias - own_bias if own_bias else half.fp_mantissa_width - 1))


@triton.constexpr_function
def _needs_own_product(kind: str, half: tl.dtype, scaled: bool) -> bool:
    """Otherwise the shortfall goes into the scale. In fp16, that limits scales to less than 128."""
    return (kind == "fp8" and not scaled) or (kind == "fp4" and (not scaled or half == tl.float16))


@triton.jit
def load_tile(
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    tile: tl.tensor,
    group: tl.tensor,
    output: tl.tensor,
    padded_outputs: tl.tensor,
    group_stride: tl.tensor,
    kind: tl.constexpr,
    group_size: tl.constexpr,
    dtype: tl.constexpr,
    scaled: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """[outputs, TILE] weights divided by their `attenuation`, and their [outputs, groups] scales.

    `tile` counts on through the experts, and `group` is the offset of the tile's first scale.
    """
    chunks: tl.constexpr = TILE // _CHUNK // (8 if kind == "int4" or kind == "fp4" else 4)
    rows = tl.arange(0, chunks)[:, None] * padded_outputs + output[None, :]
    words_at = rows[:, :, None] * _CHUNK + tl.arange(0, _CHUNK)[None, None, :]
    words = tl.load(codes + tile * (chunks * _CHUNK * padded_outputs) + words_at)
    words = words.permute(1, 0, 2).reshape(output.shape[0], chunks * _CHUNK)
    # With fewer scales than threads, the compiler would pass the weights through shared memory.
    columns: tl.constexpr = 2 if scaled and group_size == TILE else TILE // group_size
    at = output[:, None] + (tl.arange(0, columns) * (TILE // columns) // group_size)[None, :] * group_stride
    scale = _load_narrow(scales + group, at)
    e8m0: tl.constexpr = scales.dtype.element_ty == tl.uint8
    if e8m0:
        scale = tl.maximum(scale << 23, 1 << 22).to(tl.float32, bitcast=True)  # byte 0 is a subnormal
    zero = None if zeros is None else _load_narrow(zeros + group, at)
    fits: tl.constexpr = e8m0 or scales.dtype.element_ty == dtype  # a power of two leaves no remainder
    return _decode(words, zero, scale if scaled else None, kind, dtype, fits), scale


@triton.jit
def _load_narrow(values: tl.tensor, at: tl.tensor) -> tl.tensor:
    """`values[at]`, read as whole words: a smaller load cannot be asynchronous, and would stall the loop.

    Floats are returned as fp32, and bytes as uint32.
    """
    dtype: tl.constexpr = values.dtype.element_ty
    bits: tl.constexpr = dtype.primitive_bitwidth
    if bits == 32:
        result = tl.load(values + at)
    else:
        words = tl.load(values.to(tl.pointer_type(tl.uint32)) + at // (32 // bits))
        words >>= (at % (32 // bits) * bits).to(tl.uint32)
        result = words.to(tl.uint16).to(dtype, bitcast=True).to(tl.float32) if bits == 16 else words & 0xFF
    return result


@triton.jit
def _decode(
    words: tl.tensor,
    zeros: tl.tensor,
    scales: tl.tensor,
    kind: tl.constexpr,
    dtype: tl.constexpr,
    scales_fit: tl.constexpr,
) -> tl.tensor:
    """Zeros and scales are [outputs, groups] or None. `scales_fit` if `dtype` holds the scales exactly."""
    half: tl.constexpr = tl.bfloat16 if dtype == tl.bfloat16 else tl.float16
    pairs = _fields(words.to(tl.uint32, bitcast=True), kind, half.fp_mantissa_width)
    missing: tl.constexpr = _shortfall(kind, half)
    separately: tl.constexpr = _needs_own_product(kind, half, scales is not None)
    if kind == "int4" or kind == "int8":
        pairs = _integers(pairs, zeros, kind, half)
    elif separately:
        pairs = _fma(pairs, _constant(missing, half), _constant(0.0, half), half)
    if scales is not None:
        scales *= (1.0 if separately else missing) / attenuation(kind, dtype, True)
        if dtype != tl.float32:
            pairs = _scaled(pairs, scales, half, scales_fit)
    weights = _halves(pairs, half).reshape(words.shape[0], TILE).to(dtype)
    if scales is not None and dtype == tl.float32:
        weights *= _spread(scales, TILE)
    return weights


@triton.jit
def _fields(words: tl.tensor, kind: tl.constexpr, mantissa: tl.constexpr) -> tl.tensor:
    """[outputs, TILE / 2] pairs of tiny floats, in the order of the inputs."""
    first, second = _field(words, 0, kind, mantissa), _field(words, 1, kind, mantissa)
    if words.shape[1] == TILE // 4:
        pairs = tl.join(first, second).permute(0, 2, 1)
    else:
        third, fourth = _field(words, 2, kind, mantissa), _field(words, 3, kind, mantissa)
        pairs = tl.join(tl.join(first, third), tl.join(second, fourth)).permute(0, 2, 3, 1)
    return pairs.reshape(words.shape[0], TILE // 2)


@triton.jit
def _field(words: tl.tensor, field: tl.constexpr, kind: tl.constexpr, mantissa: tl.constexpr) -> tl.tensor:
    if kind == "fp4":
        sign = _shifted(words, 15 - _FP4_SIGN_BITS[field]) & 0x8000 * _BOTH
        pairs = sign | _shifted(words, mantissa - 1 - 3 * field) & (7 << mantissa - 1) * _BOTH
    elif kind == "fp8":
        sign = _shifted(words, 8 - 8 * field) & 0x8000 * _BOTH
        pairs = sign | _shifted(words, mantissa - 3 - 8 * field) & (0x7F << mantissa - 3) * _BOTH
    elif kind == "int4":
        pairs = words >> field // 2 * 8 & (0xF << field % 2 * 4) * _BOTH  # odd fields are 16 times too large
    else:
        pairs = words >> 8 * field & 0xFF * _BOTH
    return pairs


@triton.jit
def _shifted(words: tl.tensor, left: tl.constexpr) -> tl.tensor:
    return words << left if left >= 0 else words >> -left


@triton.jit
def _integers(pairs: tl.tensor, zeros: tl.tensor, kind: tl.constexpr, half: tl.constexpr) -> tl.tensor:
    """Exactly (code - zero) * unit. Read as a float, any byte is that many times the least subnormal."""
    largest: tl.constexpr = 2.0**half.exponent_bias
    unit: tl.constexpr = 2.0 ** (1 - half.fp_mantissa_width)  # the least subnormal times `largest`
    gain = _constant(largest, half)
    if kind == "int4":
        even, odd = gain, _constant(largest / 16, half)
        gains = tl.join(even.broadcast_to(pairs.shape[0], 2), odd.broadcast_to(pairs.shape[0], 2))
        gain = _spread(gains.reshape(pairs.shape[0], 4), TILE // 2)
    code_offset: tl.constexpr = _OFFSET if kind == "int8" else 0
    if zeros is None:
        less = _constant(-code_offset * unit, half)
    else:
        less = _fma(
            zeros * _BOTH, _constant(-largest, half), _constant((_OFFSET - code_offset) * unit, half), half
        )
        less = _spread(less, TILE // 2)
    return _fma(pairs, gain, less, half)


@triton.jit
def _scaled(pairs: tl.tensor, scales: tl.tensor, half: tl.constexpr, scales_fit: tl.constexpr) -> tl.tensor:
    """A scale that does not fit is applied in two parts. Rounding it would bias all weights of its group."""
    leading, rest = _narrowed(scales, half), _constant(0.0, half)
    if not scales_fit:
        remainder = _narrowed(scales - leading.to(tl.float32), half)
        rest = _fma(pairs, _spread(_paired(remainder), TILE // 2), rest, half)
    return _fma(pairs, _spread(_paired(leading), TILE // 2), rest, half)


@triton.jit
def _narrowed(values: tl.tensor, half: tl.constexpr) -> tl.tensor:
    if half == tl.bfloat16:
        result = (values.to(tl.uint32, bitcast=True) >> 16).to(tl.uint16).to(half, bitcast=True)
    else:
        result = values.to(half)
    return result


@triton.jit
def _spread(values: tl.tensor, width: tl.constexpr) -> tl.tensor:
    """From [outputs, groups] to [outputs, width]."""
    outputs: tl.constexpr = values.shape[0]
    groups: tl.constexpr = values.shape[1]
    return values[:, :, None].broadcast_to(outputs, groups, width // groups).reshape(outputs, width)


@triton.jit
def _constant(value: tl.constexpr, half: tl.constexpr) -> tl.tensor:
    """Must be a literal: after anything else but a load, the weights would pass through shared memory."""
    return tl.full((1, 1), _bits(value, half) * _BOTH, tl.uint32)


@triton.constexpr_function
def _bits(value: float, half: tl.dtype) -> int:
    """For 0, and for powers of two with either sign."""
    above, below = value.as_integer_ratio()
    exponent: int = above.bit_length() - below.bit_length() + half.exponent_bias
    return (value < 0) << 15 | exponent << int(half.fp_mantissa_width) if value else 0


@triton.jit
def _paired(values: tl.tensor) -> tl.tensor:
    return values.to(tl.uint16, bitcast=True).to(tl.uint32) * _BOTH


@triton.jit
def _halves(pairs: tl.tensor, half: tl.constexpr) -> tl.tensor:
    return tl.join(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16)).to(half, bitcast=True)


@triton.jit
def _fma(one: tl.tensor, other: tl.tensor, plus: tl.tensor, half: tl.constexpr) -> tl.tensor:
    """For pairs. Given tl.fma, the compiler often takes a pair apart, at three times the instructions."""
    if _RUNS_PTX:
        code: tl.constexpr = (
            "fma.rn.bf16x2 $0, $1, $2, $3;" if half == tl.bfloat16 else "fma.rn.f16x2 $0, $1, $2, $3;"
        )
        result = tl.inline_asm_elementwise(code, "=r,r,r,r", [one, other, plus], tl.uint32, True, 1)
    else:
        exact = _halves(one, half).to(tl.float32) * _halves(other, half).to(tl.float32)
        rounded = (exact + _halves(plus, half).to(tl.float32)).to(half)
        low, high = rounded.to(tl.uint16, bitcast=True).to(tl.uint32).split()
        result = low | high << 16
    return result
