"""What a checkpoint format implements, and the readers and bit layouts that formats share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from math import ceil
from typing import ClassVar

import torch

from paceline_engine.errors import ModelError
from paceline_engine.quant.weight import BITS, QuantFormat, QuantizedWeight

Shape = tuple[int, ...]
Block = tuple[int, int]  # the outputs and inputs that share a scale; ALL for the whole of either

ALL = -1
_E4M3_NAN = 0x7F


@dataclass(frozen=True)
class Stored:
    """One module's tensors in the files. Each is validated as it is taken."""

    tensors: Mapping[str, torch.Tensor]
    prefix: str
    outputs: int
    inputs: int

    def has(self, leaf: str) -> bool:
        return f"{self.prefix}.{leaf}" in self.tensors

    def fault(self, leaf: str, problem: str) -> ModelError:
        return ModelError(f"{self.prefix}.{leaf} {problem}")

    def take(self, leaf: str, *shapes: Shape, dtype: torch.dtype | None = None) -> torch.Tensor:
        """A tensor with one of these shapes, if any are given."""
        if not self.has(leaf):
            raise ModelError(f"its files lack {self.prefix}.{leaf}")
        tensor = self.tensors[f"{self.prefix}.{leaf}"]
        if dtype is not None and tensor.dtype != dtype:
            raise self.fault(leaf, f"has type {tensor.dtype}, but its format calls for {dtype}")
        if shapes and tensor.shape not in shapes:
            wanted = " or ".join(str(list(shape)) for shape in dict.fromkeys(shapes))
            raise self.fault(leaf, f"has shape {list(tensor.shape)}, but its config calls for {wanted}")
        return tensor

    def fp8_codes(self) -> torch.Tensor:
        codes = self.take("weight", (self.outputs, self.inputs), dtype=torch.float8_e4m3fn).view(torch.uint8)
        if (codes & _E4M3_NAN).max() == _E4M3_NAN:
            raise self.fault("weight", "holds values that are not finite")
        return codes

    def scales(
        self, leaf: str, blocks: Iterable[Block], *, transposed: bool = False
    ) -> tuple[torch.Tensor, Block]:
        """float32 [outputs, groups], and which of these blocks the tensor has one value for."""
        fitting: dict[Shape, set[Block]] = {}
        for rows, columns in blocks:
            block = _within(rows, self.outputs), _within(columns, self.inputs)
            grid = self.grid(block)
            for shape in [grid[::-1]] if transposed else _stored_shapes(grid):
                fitting.setdefault(shape, set()).add(block)
        tensor = self.take(leaf, *fitting)
        block, *others = sorted(fitting[tensor.shape])
        if others:
            raise self.fault(leaf, f"fits blocks of both {list(block)} and {list(others[0])} weights")
        if not tensor.is_floating_point():
            raise self.fault(leaf, f"has type {tensor.dtype}, but its format calls for floating point")
        scales = tensor.float()
        if not scales.isfinite().all():
            raise self.fault(leaf, "holds values that are not finite")
        return self.by_output(scales.T if transposed else scales, block), block

    def grid(self, block: Block) -> tuple[int, int]:
        return ceil(self.outputs / block[0]), ceil(self.inputs / block[1])

    def by_output(self, values: torch.Tensor, block: Block) -> torch.Tensor:
        """[outputs, groups], from one value for each block."""
        return values.reshape(self.grid(block))[torch.arange(self.outputs) // block[0]].contiguous()

    def groups(self, block: Block, order: str | None = None) -> torch.Tensor:
        """The group of each input. With act-order, it is read from the tensor named `order`."""
        consecutive = torch.arange(self.inputs) // block[1]
        if order is None:
            return consecutive
        groups = self.take(order, (self.inputs,))
        if groups.is_floating_point() or not torch.equal(groups.long().sort().values, consecutive):
            raise self.fault(order, f"does not put the inputs into groups of {block[1]}")
        return groups.long()


@dataclass(frozen=True)
class Width:
    """What decides how much memory a quantised matrix takes once it is loaded."""

    kind: QuantFormat
    group_size: int = 128  # the inputs that share a scale
    scale_bits: int = 32  # of the narrowest type that is sure to hold its scales exactly; 8 is E8M0

    def bits(self, *, float32_scales: bool) -> float:
        """For each weight. `float32_scales` is for the CPU's kernels, which have no 16-bit scales."""
        scale_bits = 32 if float32_scales and self.scale_bits == 16 else self.scale_bits
        return BITS[self.kind] + scale_bits / self.group_size


@dataclass(frozen=True)
class Scheme(ABC):
    """How a checkpoint stores its quantised matrices. `prefix` is a module's name in the files."""

    name: ClassVar[str]
    kind: QuantFormat  # of most matrices: a tool can give some layers another

    @property
    def bits(self) -> int:
        return BITS[self.kind]

    def width(self, module: str) -> Width | None:
        """Going by the config alone, to estimate memory. None if the module is not quantised."""
        return Width(self.kind)

    @abstractmethod
    def holds(self, tensors: Mapping[str, torch.Tensor], prefix: str) -> bool:
        """Whether this module is quantised, going by its tensors and not by the config's lists."""

    @abstractmethod
    def read(self, stored: Stored) -> QuantizedWeight:
        """The result may share the files' memory. Raises ModelError, naming the tensor at fault."""


def read_first(readers: Iterable[Callable[[Stored], QuantizedWeight]], stored: Stored) -> QuantizedWeight:
    """With the first reader that the tensors fit. If they fit none, raises the first one's error."""
    errors = []
    for read in readers:
        try:
            return read(stored)
        except ModelError as error:
            errors.append(error)
    raise errors[0]


def unwrapped(name: str) -> str:
    """A name from a multimodal model's config, as it would be if the language model stood alone."""
    return name.replace("language_model.", "")


def words(count: int, bits: int) -> int:
    """How many int32 hold this many codes."""
    return ceil(count * bits / 32)


def unpacked(packed: torch.Tensor, bits: int, count: int) -> torch.Tensor:
    """uint8 [rows, count], from rows of int32 or of bytes that hold their first code in their lowest bits."""
    codes = packed.flatten().contiguous().view(torch.uint8).view(len(packed), -1)
    if bits == 4:
        codes = torch.stack((codes & 15, codes >> 4), dim=2).flatten(1)
    return codes[:, :count]


def from_unsigned(
    bits: int, codes: torch.Tensor, zeros: torch.Tensor, scales: torch.Tensor, groups: torch.Tensor
) -> QuantizedWeight:
    """Codes and zeros count up from 0. At 8 bits both move down by 128, which keeps their difference."""
    if bits == 4:
        return QuantizedWeight(
            "int4", codes.contiguous(), scales, groups, zeros.contiguous().view(torch.int8)
        )
    signed = (zeros ^ 128).contiguous().view(torch.int8)
    return QuantizedWeight(
        "int8", (codes ^ 128).contiguous(), scales, groups, signed if signed.any() else None
    )


def _within(size: int, whole: int) -> int:
    return whole if size == ALL else min(size, whole)


def _stored_shapes(grid: tuple[int, int]) -> list[Shape]:
    """Some tools drop a last dimension of 1."""
    rows, columns = grid
    return [grid] if columns > 1 else [grid, (rows,)] if rows > 1 else [grid, (1,), ()]
