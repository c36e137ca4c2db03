"""How a service loads and runs its models. Imports nothing heavy, so the command line can use it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True, kw_only=True)
class EngineSettings:
    device: str = "auto"
    # Only tests ask for "packed", the native kernels without fused blocks, or for "cuda", which on a CPU
    # needs Triton's interpreter. So they are not values of the flag.
    backend: Literal["auto", "packed", "cuda", "reference"] = "auto"
    enforce_eager: bool = False
    dtype: Literal["auto", "float32", "float16", "bfloat16"] = "auto"
    # "auto" lets the CPU's kernels round a product's input: to bf16 for bf16 weights, to 8 bits for integers.
    activation_dtype: Literal["auto", "float32"] = "auto"
    # Whether the CPU's kernels keep bf16 weights in 12 bits, which changes no result. "auto" times both.
    weight_compression: Literal["auto", "on", "off"] = "auto"
    threads: int | None = None
    # "auto" leaves a target as it is, and makes a draft int8 where the CPU's kernels run.
    # The last six convert nothing: the checkpoint must already be in that format.
    quantization: Literal[
        "auto",
        "none",
        "int8",
        "int4",
        "fp8",
        "fp4",
        "gptq",
        "awq",
        "compressed-tensors",
        "modelopt",
        "mxfp4",
        "gguf",
    ] = "auto"
    kv_cache_dtype: Literal["auto", "float32", "float16", "fp8"] = "auto"
    kv_cache_memory_bytes: int | None = None
    # The part of the host's default KV budget that this model may take, where several share a host.
    kv_cache_share: float = 1.0
    # The part of a GPU's memory for this process's weights, activations and KV pages.
    gpu_memory_utilization: float = 0.9
    max_model_len: int | None = None
    max_num_seqs: int = 64
    max_num_batched_tokens: int = 512
    enable_prefix_caching: bool = True
    download_dir: str | None = None
    load_format: Literal["auto", "safetensors", "pt", "gguf"] = "auto"
    trust_remote_code: bool = False
    revision: str | None = None
    # Another model, whose tokenizer and chat template take the place of the model's own.
    tokenizer: str | None = None
    # Changes to the fields of config.json.
    hf_overrides: Mapping[str, Any] | None = None


@dataclass(frozen=True, kw_only=True)
class HeadSettings:
    """A verifier's draft head. It has at most one."""

    # An EAGLE-3, DFlash or assistant checkpoint, which takes the place of the target's own MTP head.
    checkpoint: str | None = None
    method: str | None = None  # if given, the checkpoint must be of this method
    # "auto" uses the target's MTP head if it has one, and "on" refuses a target without one.
    mtp: Literal["auto", "on", "off"] = "auto"
    # "auto" makes the output matrix int8, and where the CPU's kernels run, the layers too.
    quantization: Literal["auto", "none", "int8", "int4", "fp8", "fp4"] = "auto"

    @property
    def required(self) -> bool:
        """A target's own head is a bonus unless it was asked for, so its faults do not stop the server."""
        return bool(self.checkpoint) or self.mtp == "on"
