"""compressed-tensors, as llm-compressor writes it: groups of layers, each with a form of its own."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from pydantic import BaseModel, Field, PositiveInt

from paceline_engine.errors import ModelError
from paceline_engine.quant.microscaling import MXFP4, NVFP4, read_mxfp4, read_nvfp4
from paceline_engine.quant.scheme import (
    ALL,
    Block,
    Scheme,
    Stored,
    Width,
    from_unsigned,
    read_first,
    unpacked,
    unwrapped,
    words,
)
from paceline_engine.quant.weight import BITS, QuantFormat, QuantizedWeight

METHODS = ("compressed-tensors",)

_Format = Literal[
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mixed-precision",
    "dense",
]
# The strategy and the width that go with each. A "tensor_group" has a global scale besides its groups' own.
_FP4_FORMATS = {"nvfp4-pack-quantized": ("tensor_group", NVFP4), "mxfp4-pack-quantized": ("group", MXFP4)}


class _Weights(BaseModel):
    num_bits: Literal[4, 8] = 8
    type: Literal["int", "float"] = "int"
    symmetric: bool = True
    strategy: Literal["tensor", "channel", "group", "tensor_group", "block"] | None = None
    group_size: int | None = Field(None, ge=ALL)
    block_structure: tuple[PositiveInt, PositiveInt] | None = None
    actorder: Literal["group", "dynamic", "weight", "static"] | bool | None = None


class _Group(BaseModel):
    format: _Format | None = None
    targets: list[str]
    weights: _Weights | None = None


class _Sparsity(BaseModel):
    format: Literal["dense"] = "dense"


class _TransformUse(BaseModel):
    location: Literal["weight_input", "weight_output"]  # already in the weights; the others act at run time


class _Transform(BaseModel):
    apply: list[_TransformUse] = []


class _Transforms(BaseModel):
    config_groups: dict[str, _Transform] = {}


class _Settings(BaseModel):
    format: _Format = "dense"
    config_groups: dict[str, _Group] | None = None
    ignore: list[str] | None = None
    sparsity_config: _Sparsity | None = None
    transform_config: _Transforms | None = None


@dataclass(frozen=True)
class _Targets:
    names: frozenset[str]  # of modules, or of their classes
    patterns: tuple[re.Pattern[str], ...]

    def match(self, module: str) -> bool:
        return any(each.match(module) for each in self.patterns)


@dataclass(frozen=True)
class _Form:
    targets: _Targets
    width: Width
    block: Block
    symmetric: bool
    act_order: bool

    def read(self, stored: Stored) -> QuantizedWeight:
        if self.width == NVFP4:
            return read_nvfp4(stored, "weight_packed", "weight_global_scale", NVFP4.group_size, divides=True)
        if self.width == MXFP4:
            return read_mxfp4(stored, "weight_packed")
        scales, block = stored.scales("weight_scale", [self.block])
        # A g_idx of all -1 is a placeholder, and means no act-order.
        ordered = (stored.take("weight_g_idx") != -1).any() if stored.has("weight_g_idx") else self.act_order
        groups = stored.groups(block, "weight_g_idx" if ordered else None)
        if self.width.kind == "fp8":
            return QuantizedWeight("fp8", stored.fp8_codes(), scales, groups)
        bits, shape = BITS[self.width.kind], (stored.outputs, stored.inputs)
        if stored.has("weight"):
            codes = _unsigned(stored, "weight", bits, shape)
        else:
            packed = stored.take(
                "weight_packed", (stored.outputs, words(stored.inputs, bits)), dtype=torch.int32
            )
            codes = unpacked(packed, bits, stored.inputs)
        return from_unsigned(
            bits, codes, stored.by_output(self._zeros(stored, bits, block), block), scales, groups
        )

    def _zeros(self, stored: Stored, bits: int, block: Block) -> torch.Tensor:
        leaf, (rows, columns) = "weight_zero_point", stored.grid(block)
        if self.symmetric and not stored.has(leaf):
            return torch.full((rows, columns), 1 << (bits - 1), dtype=torch.uint8)
        if stored.take(leaf).dtype == torch.int32:
            return unpacked(stored.take(leaf, (words(rows, bits), columns)).T, bits, rows).T
        return _unsigned(stored, leaf, bits, stored.take("weight_scale").shape)


@dataclass(frozen=True)
class CompressedTensors(Scheme):
    name = "compressed-tensors"
    forms: tuple[_Form, ...]
    ignored: _Targets

    def holds(self, tensors: Mapping[str, torch.Tensor], prefix: str) -> bool:
        weight = tensors.get(f"{prefix}.weight")
        narrow = weight is not None and weight.itemsize == 1
        return narrow or f"{prefix}.weight_packed" in tensors or f"{prefix}.weight_scale" in tensors

    def read(self, stored: Stored) -> QuantizedWeight:
        return read_first((form.read for form in self._forms_for(stored.prefix)), stored)

    def width(self, module: str) -> Width | None:
        if module in self.ignored.names or self.ignored.match(module):
            return None
        return self._forms_for(module)[0].width

    def _forms_for(self, module: str) -> list[_Form]:
        # A name outranks a pattern, and a pattern a class. The files name no classes, and a module can have
        # been renamed as it was saved, so the last resort is any form that its tensors fit.
        return (
            [form for form in self.forms if unwrapped(module) in form.targets.names]
            or [form for form in self.forms if form.targets.match(module)]
            or sorted(self.forms, key=lambda form: "Linear" not in form.targets.names)
        )


def parse(settings: dict[str, Any]) -> CompressedTensors | None:
    """None if only activations or the KV cache were to be quantised."""
    parsed = _Settings.model_validate(settings)
    forms = []
    for name, group in (parsed.config_groups or {}).items():
        if group.weights is not None:
            layout = group.format or parsed.format
            if layout == "dense":
                raise ModelError(
                    f"its {name} has the format 'dense'; save it again with save_compressed=True"
                )
            forms.append(_form_of(name, layout, group.targets, group.weights))
    if not forms:
        return None
    usual = next((form for form in forms if "Linear" in form.targets.names), forms[0])
    return CompressedTensors(usual.width.kind, tuple(forms), _targets_of("ignore", parsed.ignore or []))


def _form_of(name: str, layout: _Format, targets: list[str], weights: _Weights) -> _Form:
    if weights.type == "float" and not weights.symmetric:
        raise ModelError(f"its {name} has asymmetric float weights, which are not supported")
    act_order = weights.actorder in (True, "group", "dynamic")
    if layout in _FP4_FORMATS or (weights.type, weights.num_bits) == ("float", 4):
        width = _fp4_width(name, layout, weights)
        if act_order:
            raise ModelError(f"its {name} has 4-bit float weights in act-order, which is not supported")
        block = 1, width.group_size
    else:
        kind: QuantFormat = "fp8" if weights.type == "float" else "int4" if weights.num_bits == 4 else "int8"
        width, block = Width(kind), _block_of(name, weights)
    return _Form(_targets_of(name, targets), width, block, weights.symmetric, act_order)


def _fp4_width(name: str, layout: _Format, weights: _Weights) -> Width:
    found = weights.type, weights.num_bits, weights.strategy or "group", weights.group_size
    for own, (strategy, width) in _FP4_FORMATS.items():
        if layout in (own, "mixed-precision") and found == ("float", 4, strategy, width.group_size):
            return width
    raise ModelError(
        f"its {name} has format = {layout!r} and {weights.num_bits}-bit {weights.type} weights, with "
        f"strategy = {weights.strategy!r} and group_size = {weights.group_size}, "
        "which is neither NVFP4 nor MXFP4"
    )


def _targets_of(name: str, targets: list[str]) -> _Targets:
    try:
        patterns = tuple(re.compile(each.removeprefix("re:")) for each in targets if each.startswith("re:"))
    except re.error as error:
        raise ModelError(
            f"its {name} has the target {error.pattern!r}, which is not a pattern: {error}"
        ) from error
    return _Targets(frozenset(map(unwrapped, targets)), patterns)


def _block_of(name: str, weights: _Weights) -> Block:
    match weights.strategy, weights.group_size, weights.block_structure:
        case ("tensor", _, _) | (None, None, _):
            return ALL, ALL
        case "channel", _, _:
            return 1, ALL
        case "group" | None, int(size), _ if size:
            return 1, size
        case "block", _, (rows, columns):
            return rows, columns
        case "tensor_group", _, _:
            raise ModelError(f"its {name} has strategy = 'tensor_group', which is supported only for NVFP4")
    raise ModelError(f"its {name} has the strategy {weights.strategy!r}, but no size for it")


def _unsigned(stored: Stored, leaf: str, bits: int, shape: tuple[int, ...]) -> torch.Tensor:
    """Signed values, one to a byte, with the offset that packed ones already have."""
    values = stored.take(leaf, shape, dtype=torch.int8).view(torch.uint8) + (1 << (bits - 1))
    if bits == 4 and values.max() > 15:
        raise stored.fault(leaf, "holds values that do not fit in 4 bits")
    return values
