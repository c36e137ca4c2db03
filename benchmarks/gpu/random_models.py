"""Models with random weights. Each matrix is made on the device when it is read, the same every time."""

import os
import zlib
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.gpu.shapes import Shape
from paceline_engine.backends.cuda.backend import CudaBackend
from paceline_engine.cache.pages import PAGE_SIZE, pages_for
from paceline_engine.loading import loader
from paceline_engine.loading.checkpoint import Checkpoint
from paceline_engine.models.projections import Projection, insert_placeholders, modules_of, quantize_on_load
from paceline_engine.parallel.group import Group
from paceline_engine.quant.weight import FP4_VALUES, QuantizedWeight
from paceline_engine.runner import Runner
from paceline_engine.settings import EngineSettings
from paceline_engine.vocabulary import Vocabulary

_TABLE = "model.embed_tokens.weight"


class RandomCheckpoint(Checkpoint):
    """It has a config and a vocabulary, and no files."""

    def __init__(self, shape: Shape) -> None:
        self.name, self.config, self.folder = shape.name, config_of(shape), Path(os.devnull)
        self.gguf = None
        self.vocabulary = Vocabulary(tuple(map(str, range(shape.tokens or shape.vocabulary))), frozenset())


def config_of(shape: Shape) -> Any:
    experts = {"num_local_experts": shape.experts, "num_experts_per_tok": shape.top_k}
    return AutoConfig.for_model(
        shape.model_type,
        num_hidden_layers=shape.layers,
        hidden_size=shape.hidden,
        intermediate_size=shape.mlp,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        vocab_size=shape.vocabulary,
        tie_word_embeddings=shape.tied,
        rope_parameters=dict(shape.rope),
        max_position_embeddings=1 << 17,
        dtype="bfloat16",
        **(experts if shape.experts > 1 else {}),
    )


def load_random(shape: Shape, device: torch.device, slots: int, most_rows: int) -> Runner:
    """Through the server's loader, but it raises BackendFailed where the server would fall back."""
    settings = EngineSettings(
        quantization=shape.quantization or "none",
        kv_cache_memory_bytes=shape.kv_bytes(pages_for(slots) * PAGE_SIZE),
        max_model_len=slots,
        max_num_batched_tokens=most_rows,
    )
    checkpoint, backend = RandomCheckpoint(shape), CudaBackend(device, Group(), 1, settings)
    plan = loader._plan(checkpoint, settings, False, backend)
    # On a CPU the loader would choose an fp16 cache, and so other kernels than on a GPU.
    with (
        patch.object(loader, "read_model", lambda *_: with_placeholders(shape, device)),
        patch.object(loader.Precision, "kv_dtype", lambda *_: torch.bfloat16),
    ):
        share = loader._load_on(backend, checkpoint, settings, *plan)
    return Runner(share.forward, share.pool, checkpoint.vocabulary, shape.vocabulary, share.context, backend)


def fill_cache(runner: Runner) -> None:
    """Random keys and values stand in for a prefill."""
    for layer in runner.pool.layers:
        for tensor in layer.values():
            tensor.normal_()


def with_placeholders(shape: Shape, device: torch.device) -> Any:
    """What `read_model` returns for a checkpoint."""
    model = _skeleton(shape, device, "eager")
    insert_placeholders(model)
    for name, parameter in list(model.named_parameters()):
        _assign(model, name, _random(shape, name, parameter.shape, device))
    for name, projection in modules_of(model, Projection):
        stored_as = _TABLE if shape.tied and name == "lm_head" else f"{name}.weight"
        projection.source = partial(
            _random, shape, stored_as, (projection.outputs, projection.inputs), device
        )
        if projection.bias is not None:
            projection.bias = _random(shape, f"{name}.bias", (projection.outputs,), device)
    return model


def in_transformers(shape: Shape, device: torch.device, dtype: torch.dtype, experts: str) -> Any:
    """With the values that `load_random` has after quantising. `experts` names their implementation."""
    source, model = with_placeholders(shape, device), _skeleton(shape, device, "sdpa")
    if shape.experts > 1:
        model.set_experts_implementation(experts)
    if shape.quantization:
        quantize_on_load(source, shape.quantization)

    def dense(projection: Projection) -> torch.Tensor:
        weight = projection.read()
        if isinstance(weight, QuantizedWeight):
            return replace(weight, groups=weight.groups.to(device)).dense(dtype, FP4_VALUES.to(device))
        return weight

    def value(name: str) -> torch.Tensor:
        path, _, leaf = name.rpartition(".")
        module = source.get_submodule(path)
        if leaf == "gate_up_proj":
            return torch.stack([torch.cat([dense(mlp.gate_proj), dense(mlp.up_proj)]) for mlp in module.mlps])
        if leaf == "down_proj":
            return torch.stack([dense(mlp.down_proj) for mlp in module.mlps])
        return dense(module) if isinstance(module, Projection) and leaf == "weight" else getattr(module, leaf)

    for name in [name for name, _ in model.named_parameters(remove_duplicate=False)]:
        _assign(model, name, value(name).to(dtype))
    return model


def _skeleton(shape: Shape, device: torch.device, attention: str) -> Any:
    config = config_of(shape)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to(device)
    return model.eval()


def _assign(model: nn.Module, name: str, value: torch.Tensor) -> None:
    path, _, leaf = name.rpartition(".")
    setattr(model.get_submodule(path), leaf, nn.Parameter(value, requires_grad=False))


def _random(shape: Shape, name: str, size: tuple[int, ...], device: torch.device) -> torch.Tensor:
    """Products keep their input's variance, and the blocks together add about as much as the embedding."""
    tensor = torch.empty(size, dtype=torch.bfloat16, device=device)
    if tensor.is_meta:
        return tensor
    generator = torch.Generator(device).manual_seed(zlib.crc32(f"{shape.name} {name}".encode()))
    if len(size) == 1:
        return tensor.normal_(0.0 if name.endswith(".bias") else 1.0, 0.1, generator=generator)
    deviation = size[1] ** -0.5
    if name == _TABLE and not shape.tied:
        deviation = 1.0
    elif name.endswith(("o_proj.weight", "down_proj.weight")):
        deviation /= (2 * shape.layers) ** 0.5
    elif name.endswith("q_proj.weight"):
        deviation *= 2  # attention that is spread evenly would hide a wrong mask
    return tensor.normal_(0.0, deviation, generator=generator)
