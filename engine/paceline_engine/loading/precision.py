"""The formats of a model's weights and KV cache, from its checkpoint and the flags."""

from dataclasses import dataclass

import torch

from paceline_engine.errors import ModelError
from paceline_engine.loading.checkpoint import Checkpoint
from paceline_engine.loading.gguf.stored import FLOAT_TYPES
from paceline_engine.loading.gguf.weights import GgufWeights
from paceline_engine.models.projections import online_format_of
from paceline_engine.quant.formats import scheme_of
from paceline_engine.quant.ggml_conversion import KEPT_ON_GPU
from paceline_engine.quant.scheme import Scheme
from paceline_engine.quant.weight import GROUP_SIZES, QuantFormat
from paceline_engine.settings import EngineSettings, HeadSettings

_KV_DTYPES = {"float32": torch.float32, "float16": torch.float16, "fp8": torch.float8_e4m3fn}


def head_formats(
    settings: HeadSettings, *, has_kernels: bool, int8_drafts: bool
) -> tuple[QuantFormat | None, QuantFormat | None]:
    """What a draft head's layers and its output matrix are quantised to, on a backend with these traits."""
    if settings.quantization == "auto":
        return "int8" if int8_drafts else None, "int8" if has_kernels else None
    if settings.quantization == "none":
        return None, None
    return settings.quantization, online_format_of("", True, settings.quantization)


@dataclass(frozen=True)
class Precision:
    scheme: Scheme | None  # if the checkpoint is quantised
    online_format: QuantFormat | None  # if it is to be quantised while loading
    stored_bits: int  # of its unquantised weights, according to the config
    kv_cache: str
    gguf: GgufWeights | None = None  # if it is a GGUF file with quantised tensors

    @classmethod
    def of(cls, checkpoint: Checkpoint, settings: EngineSettings, *, int8_by_default: bool) -> "Precision":
        scheme, wanted = scheme_of(checkpoint.config, checkpoint.folder), settings.quantization
        online_format: QuantFormat | None = None
        file = checkpoint.gguf
        gguf = GgufWeights(file) if file and file.quantization else None
        if gguf:
            if wanted not in ("auto", "none", "gguf"):
                raise ModelError(
                    f"--quantization {wanted} was given, but it is quantised to {gguf.file.quantization}"
                )
        elif file and wanted in ("auto", "gguf"):
            pass  # a GGUF file was chosen for its type, so not even a draft is rounded unless a flag asks
        elif scheme:
            stored = {scheme.name} | ({"fp8"} if scheme.kind == "fp8" else set())
            if wanted not in ("auto", "none", *stored):
                raise ModelError(f"--quantization {wanted} was given, but it is quantised with {scheme.name}")
        elif wanted in GROUP_SIZES:
            online_format = wanted
        elif wanted == "auto":
            online_format = "int8" if int8_by_default else None
        elif wanted == "gguf":
            raise ModelError("--quantization gguf was given, but it is not a GGUF file")
        elif wanted != "none":
            raise ModelError(
                f"--quantization {wanted} was given, but it is not quantised; "
                f"to round it on load, use one of {', '.join(GROUP_SIZES)}"
            )
        stated = checkpoint.config.get_text_config().dtype or checkpoint.config.dtype
        dtype = stated if settings.dtype == "auto" else getattr(torch, settings.dtype)
        bits = 8 * dtype.itemsize if isinstance(dtype, torch.dtype) else 16
        return cls(scheme, online_format, bits, settings.kv_cache_dtype, gguf)

    @property
    def prequantized(self) -> bool:
        return bool(self.scheme or self.gguf)

    def block_bits(self, module: str, *, keeps_blocks: bool, is_table: bool = False) -> float | None:
        """For each weight of a matrix that stays in its GGUF type on such a backend. Otherwise None."""
        tensor = self.gguf.find(f"{module}.weight") if self.gguf else None
        if tensor is None or tensor.kind in FLOAT_TYPES:
            return None
        if is_table:
            return tensor.bits if keeps_blocks and tensor.kind != "MXFP4" else None
        return tensor.bits if keeps_blocks or tensor.kind in KEPT_ON_GPU else None

    def quantized_bits(self, projection: str, *, float32_scales: bool) -> float | None:
        """For each weight, with its share of the scales. None unless the checkpoint has it quantised."""
        width = self.scheme.width(projection.replace(".mlps.", ".")) if self.scheme else None
        return width.bits(float32_scales=float32_scales) if width else None

    def kv_dtype(self, weights: torch.dtype, device: torch.device) -> torch.dtype:
        # On the CPU, fp16 is as fast as bf16, with a tenth of the error in logprobs.
        usual = torch.float16 if device.type == "cpu" and weights != torch.float32 else weights
        return _KV_DTYPES.get(self.kv_cache, usual)

    def weight_format(self, weights: torch.dtype) -> str:
        """Part of the verifier's fingerprint, so the spelling is fixed."""
        if self.gguf:
            return f"GGUF {self.gguf.file.quantization}"
        if self.scheme:
            return f"{self.scheme.bits}-bit {self.scheme.name}"
        return self.online_format or str(weights).removeprefix("torch.")
