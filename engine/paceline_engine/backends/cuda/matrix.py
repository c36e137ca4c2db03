"""Weights on a GPU at their stored size, laid out for the product kernel.

Inputs are sorted by group, and each group is padded to a multiple of a size from GROUP_SIZES. So the kernel
sees only equal groups of consecutive inputs, and any other grouping costs one gather of the activations.

Codes are stored in tiles of TILE inputs, as int32 words. Each half of a word has a code in each of its
fields. With W words to a tile, field f of half h of word w is input 2 * (W * f + w) + h. One shift and one
mask then give two neighbouring inputs, which is what a tensor core wants in a register. Rows are
interleaved every CHUNK words, so that a warp's reads of shared memory fall in different banks.

Scales are in the narrowest float that holds them exactly. MXFP4's stay E8M0 bytes, as uint8.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor

from paceline_engine.quant.ggml_conversion import without_blocks
from paceline_engine.quant.microscaling import from_e8m0, is_mxfp4, to_e8m0
from paceline_engine.quant.weight import BITS, FP4_VALUES, QuantFormat, QuantizedWeight, Unstackable, Weight

TILE = 128
CHUNK = 8
GROUP_SIZES = (128, 64, 32, 16)
OFFSET = 128  # is added to zeros and to int8 codes, which makes them unsigned
# An E2M1 code is split: field f has its magnitude at bit 3 * f, and its sign at the bit given here. Two
# fields then have both parts as far apart as a bf16 has them, and need only one shift.
FP4_SIGN_BITS = (14, 12, 15, 13)

_OUTPUT_ALIGNMENT = 16
_OUTPUTS_FOR_A_COUNTER = 8
_MOST_COUNTERS = 1024
_PACKED_AT_ONCE = 1 << 26  # weights; packing takes a few bytes for each


@dataclass(frozen=True, eq=False)
class DeviceMatrix:
    """One matrix, or one for each expert. Products with it must not overlap in time: they share counters."""

    kind: QuantFormat | None
    outputs: int
    inputs: int
    dtype: torch.dtype  # of the activations
    codes: Tensor  # int32 [experts, chunks, padded outputs, CHUNK]; unquantised, [experts, outputs, inputs]
    counters: Tensor  # int32: how many splits of each output tile have finished; 0 between launches
    scales: Tensor | None = None  # [experts, groups, padded outputs]; a single group covers all tiles
    zeros: Tensor | None = None  # uint8, in the shape of the scales
    order: Tensor | None = None  # int32 [experts, stored inputs]: the input at each place; `inputs` if none
    group_size: int = TILE
    bias: Tensor | None = None

    @property
    def experts(self) -> int:
        return len(self.codes)

    @property
    def stored_inputs(self) -> int:
        return self.codes.shape[1] * CHUNK * 32 // BITS[self.kind] if self.kind else self.inputs

    @property
    def scale_strides(self) -> tuple[int, int, int]:
        """The padded outputs, and the distances between the scales of two experts and of two groups."""
        _, groups, outputs = (0, 0, 0) if self.scales is None else self.scales.shape
        return outputs, groups * outputs, outputs if groups > 1 else 0

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in vars(self).values() if isinstance(each, Tensor))

    @property
    def plain(self) -> Tensor | None:
        """The [outputs, inputs] tensor of an unquantised matrix, not a copy."""
        return None if self.kind else self.codes[0]

    def dense(self, rows: slice, expert: int = 0) -> Tensor:
        """These rows as [rows, inputs] in the activations' type, computed without Triton."""
        if self.kind is None or self.scales is None:
            return self.codes[expert, rows]

        def by_row(stored: Tensor) -> Tensor:
            return stored[expert].transpose(0, 1)[: self.outputs][rows]

        places = torch.arange(self.stored_inputs, device=self.codes.device)
        if self.order is not None:
            places = self.order[expert].argsort()
        places = places[: self.inputs]
        codes = _from_words(by_row(self.codes), self.kind)[:, places]
        groups = (places // self.group_size).clamp(max=self.scales.shape[1] - 1)
        zeros = None if self.zeros is None else (by_row(self.zeros) ^ OFFSET).view(torch.int8)
        weight = QuantizedWeight(self.kind, codes, _as_floats(by_row(self.scales)).float(), groups, zeros)
        return weight.dense(self.dtype, FP4_VALUES.to(codes.device))


def pack(weight: Weight, bias: Tensor | None, device: torch.device, dtype: torch.dtype) -> DeviceMatrix:
    """Always copies. `dtype` is the activations'."""
    weight = without_blocks(weight, dtype)
    outputs, inputs = weight.shape
    bias = None if bias is None else _copied(bias, device, dtype)
    count = min(_MOST_COUNTERS, -(-outputs // _OUTPUTS_FOR_A_COUNTER))
    counters = torch.zeros(count, dtype=torch.int32, device=device)
    if not isinstance(weight, QuantizedWeight):
        codes = _copied(weight, device, dtype)[None]
        return DeviceMatrix(None, outputs, inputs, dtype, codes, counters, bias=bias)

    size, order, groups = _arrange(weight.groups.cpu(), BITS[weight.kind])
    order, groups = None if order is None else order.to(device), groups.to(device)

    def by_group(values: Tensor) -> Tensor:
        return F.pad(values[:, groups].T, (0, -outputs % _OUTPUT_ALIGNMENT)).contiguous()[None]

    scales = to_e8m0(weight.scales) if is_mxfp4(weight) else _narrowest([weight.scales], dtype)[0]
    zeros = None if weight.zeros is None else weight.zeros.to(device).view(torch.uint8) ^ OFFSET
    return DeviceMatrix(
        weight.kind,
        outputs,
        inputs,
        dtype,
        _packed_codes(weight, order, device)[None],
        counters,
        scales=by_group(scales.to(device)),
        zeros=None if zeros is None else by_group(zeros),
        order=None if order is None else order.int()[None],
        group_size=size,
        bias=bias,
    )


def pack_experts(weights: Iterable[Weight], device: torch.device, dtype: torch.dtype) -> DeviceMatrix:
    """Raises Unstackable if the experts differ in kind. The device holds them twice while they are joined."""
    experts = []
    for weight in weights:
        experts.append(pack(weight, None, device, dtype))
        del weight  # before the next one is read
        if experts[-1].kind != experts[0].kind:
            raise Unstackable
    if experts[0].kind is None:
        return replace(experts[0], codes=torch.cat([each.codes for each in experts]))
    return _joined(experts)


def _joined(experts: Sequence[DeviceMatrix]) -> DeviceMatrix:
    """Gives every expert the smallest group size and the most tiles of any, and what any other one has."""
    first = experts[0]
    size, stored = min(each.group_size for each in experts), max(each.stored_inputs for each in experts)
    chunks = max(each.codes.shape[1] for each in experts)
    scales = _narrowest([each.scales for each in experts if each.scales is not None], first.dtype)
    places = torch.arange(stored, dtype=torch.int32, device=first.codes.device)
    starts = places[::size] if any(each.shape[1] > 1 for each in scales) else places[:1]

    def regrouped(parts: Iterable[Tensor]) -> Tensor:
        pairs = zip(parts, (each.group_size for each in experts), strict=True)
        return torch.cat([part[:, (starts // own).clamp(max=part.shape[1] - 1)] for part, own in pairs])

    def zeros_of(expert: DeviceMatrix) -> Tensor:
        if expert.zeros is not None:
            return expert.zeros
        return torch.full_like(scales[0], OFFSET, dtype=torch.uint8)

    def order_of(expert: DeviceMatrix) -> Tensor:
        if expert.order is None:
            return places.clamp(max=first.inputs)[None]
        return F.pad(expert.order, (0, stored - expert.stored_inputs), value=first.inputs)

    def codes_of(expert: DeviceMatrix) -> Tensor:
        missing = chunks - expert.codes.shape[1]
        return F.pad(expert.codes, (0, 0, 0, 0, 0, missing)) if missing else expert.codes

    has_zeros = any(each.zeros is not None for each in experts)
    has_order = any(each.order is not None for each in experts)
    return replace(
        first,
        codes=torch.cat([codes_of(each) for each in experts]),
        scales=regrouped(scales),
        zeros=regrouped(map(zeros_of, experts)) if has_zeros else None,
        order=torch.cat([order_of(each) for each in experts]) if has_order else None,
        group_size=size,
    )


def _arrange(groups: Tensor, bits: int) -> tuple[int, Tensor | None, Tensor]:
    """The stored group size, the input at each place if any has to move, and each stored group's source."""
    inputs, counts = len(groups), groups.bincount()
    for size in GROUP_SIZES:
        if torch.equal(groups[::size].repeat_interleave(size)[:inputs], groups):
            sources = F.pad(groups[::size], (0, -inputs % TILE // size))
            return size, None, sources[:1] if counts.max() == inputs else sources

    def stored_bits(size: int) -> int:
        return int((-(-counts // size)).sum()) * (size * bits + 24)  # with a 16-bit scale and a zero

    size = min(GROUP_SIZES, key=stored_bits)
    padding = -counts % size
    stored = inputs + int(padding.sum())
    ascending, moved = groups.sort(stable=True)
    order = torch.full((stored + -stored % TILE,), inputs)
    order[torch.arange(inputs) + (padding.cumsum(0) - padding)[ascending]] = moved
    return size, order, F.pad(groups, (0, 1))[order[::size]]


def _packed_codes(weight: QuantizedWeight, order: Tensor | None, device: torch.device) -> Tensor:
    outputs, inputs = weight.shape
    tiles = -(-(inputs if order is None else len(order)) // TILE)
    shape = tiles * TILE * BITS[weight.kind] // 32 // CHUNK, outputs + -outputs % _OUTPUT_ALIGNMENT, CHUNK
    packed = torch.zeros(shape, dtype=torch.int32, device=device)
    step = max(1, _PACKED_AT_ONCE // inputs)
    for first in range(0, outputs, step):
        codes = weight.codes[first : first + step].to(device)
        codes = F.pad(codes, (0, -inputs % TILE)) if order is None else F.pad(codes, (0, 1))[:, order]
        packed[:, first : first + len(codes)] = _to_words(codes, weight.kind).transpose(0, 1)
    return packed


def _to_words(codes: Tensor, kind: QuantFormat) -> Tensor:
    """int32 [rows, chunks, CHUNK], from uint8 [rows, stored inputs]."""
    bits = BITS[kind]

    def placed(field: int, part: Tensor) -> Tensor:
        if kind == "fp4":
            return (part & 7) << 3 * field | (part >> 3) << FP4_SIGN_BITS[field]
        return (part ^ OFFSET if kind == "int8" else part) << bits * field

    fields = codes.unflatten(1, (-1, 16 // bits, TILE * bits // 16)).unbind(2)
    halves = reduce(torch.bitwise_or, (placed(field, part.short()) for field, part in enumerate(fields)))
    return halves.contiguous().view(torch.int32).view(len(codes), -1, CHUNK)


def _from_words(words: Tensor, kind: QuantFormat) -> Tensor:
    bits = BITS[kind]
    halves = words.contiguous().view(torch.int16).flatten(1).unflatten(1, (-1, TILE * bits // 16))
    if kind == "fp4":
        fields = [halves >> 3 * at & 7 | (halves >> sign & 1) << 3 for at, sign in enumerate(FP4_SIGN_BITS)]
    else:
        fields = [halves >> shift & (1 << bits) - 1 for shift in range(0, 16, bits)]
    codes = torch.stack(fields, dim=2).flatten(1).to(torch.uint8)
    return codes ^ OFFSET if kind == "int8" else codes


def _narrowest(scales: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """In one type that holds them all exactly. The activations' own type saves the kernel a conversion."""
    if all(each.dtype == torch.uint8 for each in scales):
        return scales
    scales = [_as_floats(each) for each in scales]
    if scales[0].is_meta:
        common = reduce(torch.promote_types, (each.dtype for each in scales))
        return [each.to(common) for each in scales]
    for narrow in sorted((torch.float16, torch.bfloat16), key=lambda each: each != dtype):
        if all(each.dtype == narrow or torch.equal(each.to(narrow).float(), each.float()) for each in scales):
            return [each.to(narrow) for each in scales]
    return [each.float() for each in scales]


def _as_floats(scales: Tensor) -> Tensor:
    return from_e8m0(scales) if scales.dtype == torch.uint8 else scales


def _copied(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    return torch.empty(tensor.shape, dtype=dtype, device=device).copy_(tensor.detach())
