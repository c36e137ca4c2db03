"""NVIDIA ModelOpt: NVFP4, FP8 and MX weights, in one algorithm or in one for each module."""

import fnmatch
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

import torch
from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, NonNegativeInt

from paceline_engine.errors import ModelError
from paceline_engine.quant.microscaling import MXFP4, MXFP8, NVFP4, read_mxfp4, read_mxfp8, read_nvfp4
from paceline_engine.quant.scheme import ALL, Scheme, Stored, Width, read_first, unwrapped
from paceline_engine.quant.weight import QuantizedWeight

# The tool writes the first. Some published checkpoints have vLLM's or SGLang's name instead.
METHODS = ("modelopt", "modelopt_fp4", "modelopt_fp8", "modelopt_mixed")

_MIXED = "MIXED_PRECISION"


@dataclass(frozen=True)
class _Form:
    layout: Literal["nvfp4", "mxfp4", "mxfp8", "fp8", "fp8 blocks"]
    width: Width

    def fits(self, stored: Stored) -> tuple[bool, bool]:
        """Whether the module's codes, and its scales, are of this form's types."""
        packed, exponents = (stored.take(leaf).dtype == torch.uint8 for leaf in ("weight", "weight_scale"))
        return packed == (self.width.kind == "fp4"), exponents == (self.layout in ("mxfp4", "mxfp8"))

    def read(self, stored: Stored) -> QuantizedWeight:
        size = self.width.group_size
        if self.layout == "nvfp4":
            return read_nvfp4(stored, "weight", "weight_scale_2", size, divides=False)
        if self.layout == "mxfp4":
            return read_mxfp4(stored, "weight")
        if self.layout == "mxfp8":
            return read_mxfp8(stored)
        codes, grid = stored.fp8_codes(), stored.take("weight_scale")
        if self.layout == "fp8 blocks" and grid.shape[1::2] == (1, 1):  # [rows, 1, columns, 1]
            stored = replace(stored, tensors={f"{stored.prefix}.weight_scale": grid.squeeze(1, 3)})
        blocks = [(size, size)] if self.layout == "fp8 blocks" else [(ALL, ALL), (1, ALL)]
        scales, block = stored.scales("weight_scale", blocks)
        return QuantizedWeight("fp8", codes, scales, stored.groups(block))


# By `quant_algo`. Algorithms with the same form differ only in what they do to activations.
_FORMS = {
    "NVFP4": _Form("nvfp4", NVFP4),
    "W4A16_NVFP4": _Form("nvfp4", NVFP4),
    "W4A8_NVFP4_FP8": _Form("nvfp4", replace(NVFP4, group_size=32)),
    "MXFP4": _Form("mxfp4", MXFP4),
    "W4A16_MXFP4": _Form("mxfp4", MXFP4),
    "W4A8_MXFP4_FP8": _Form("mxfp4", MXFP4),
    "MXFP8": _Form("mxfp8", MXFP8),
    "FP8": _Form("fp8", Width("fp8")),
    "FP8_PER_CHANNEL_PER_TOKEN": _Form("fp8", Width("fp8")),
    "FP8_PB_WO": _Form("fp8 blocks", Width("fp8", 128)),
}

_Algorithm = Annotated[str, BeforeValidator(lambda name: name.upper() if isinstance(name, str) else name)]


class _Layer(BaseModel):
    quant_algo: _Algorithm | None = None
    group_size: NonNegativeInt | None = None


class _Settings(_Layer):
    exclude_modules: list[str] | None = Field(
        None, validation_alias=AliasChoices("exclude_modules", "ignore")
    )
    quantized_layers: dict[str, _Layer] | None = None


class _OwnFile(BaseModel):
    quantization: _Settings


@dataclass(frozen=True)
class ModelOpt(Scheme):
    name = "modelopt"
    forms: tuple[_Form, ...]  # the narrowest first
    # A module can have been renamed as it was saved, so these two serve only to estimate memory.
    listed: Mapping[str, _Form]
    excluded: re.Pattern[str]

    def holds(self, tensors: Mapping[str, torch.Tensor], prefix: str) -> bool:
        weight = tensors.get(f"{prefix}.weight")
        return (weight is not None and weight.itemsize == 1) or f"{prefix}.weight_scale" in tensors

    def read(self, stored: Stored) -> QuantizedWeight:
        if stored.has("pre_quant_scale"):
            raise stored.fault("pre_quant_scale", "scales the inputs at run time, which is not supported")
        # The best fit goes first, so that an error is about the form that the tensors were meant to have.
        forms = sorted(self.forms, key=lambda form: form.fits(stored), reverse=True)
        return read_first((form.read for form in forms), stored)

    def width(self, module: str) -> Width | None:
        # The config can name a layer's experts as a whole.
        names = module, re.sub(r"(?<=\.experts)\.\d+\.\w+$", "", module)
        if form := next(filter(None, map(self.listed.get, names)), None):
            return form.width
        return None if any(map(self.excluded.match, names)) else self.forms[0].width


def parse(settings: dict[str, Any]) -> ModelOpt | None:
    """None if only the KV cache was to be quantised."""
    if "quantization" in settings:
        parsed = _OwnFile.model_validate(settings).quantization
    else:
        parsed = _Settings.model_validate(settings)
    if parsed.quant_algo is None:
        return None
    listed = {}
    if parsed.quant_algo == _MIXED:
        layers = (parsed.quantized_layers or {}).items()
        listed = {unwrapped(name): _form_of(name, layer) for name, layer in layers if layer.quant_algo}
        found = list(listed.values() or _FORMS.values())
    else:
        found = [_form_of("quantisation config", parsed)]
    forms = sorted(dict.fromkeys(found), key=lambda form: (form.width.kind != "fp4", form.layout != "nvfp4"))
    wildcards = [fnmatch.translate(unwrapped(each)) for each in parsed.exclude_modules or ()]
    return ModelOpt(forms[0].width.kind, tuple(forms), listed, re.compile("|".join(wildcards) or "(?!)"))


def _form_of(name: str, layer: _Layer) -> _Form:
    form = _FORMS.get(layer.quant_algo or "")
    if form is None:
        raise ModelError(
            f"its {name} has quant_algo = {layer.quant_algo!r}, which is not supported for modelopt; "
            f"the supported ones are {', '.join(_FORMS)}, and a {_MIXED} of them"
        )
    if layer.group_size and form.layout in ("nvfp4", "fp8 blocks"):
        return replace(form, width=replace(form.width, group_size=layer.group_size))
    return form
