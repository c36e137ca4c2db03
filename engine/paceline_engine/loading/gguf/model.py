"""Fits a GGUF file's tensors to a transformers model. A `skeleton` has placeholders, and no weights."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from paceline_engine.errors import ModelError
from paceline_engine.loading.gguf.architectures import ROPE_FACTORS, config_fields
from paceline_engine.loading.gguf.file import MappedFiles
from paceline_engine.loading.gguf.weights import GgufWeights
from paceline_engine.loading.stored_types import Tensors
from paceline_engine.models.projections import Experts, Projection, modules_of
from paceline_engine.quant.weight import QuantizedWeight, Weight

Shapes = dict[str, tuple[int, ...]]

# llama.cpp does without these, which is the same as having them with this value.
_OPTIONAL = {".bias": 0.0, ".layer_scalar": 1.0}


def check_tensors(skeleton: Any, weights: GgufWeights) -> None:
    """Raises ModelError if the file lacks a tensor, or has one that the model would ignore."""
    shapes = _matrices(skeleton) | _small(skeleton)
    used = {
        weights.check(name, *shape).name for name, shape in shapes.items() if _default(weights, name) is None
    }
    if _is_llama(skeleton) or skeleton.config.model_type == "gemma4_text":
        used.add(ROPE_FACTORS)
    blocks = weights.file.size(".block_count")
    for name in weights.file.tensors:
        if name not in used and not _is_spare(name, skeleton.config, blocks):
            raise ModelError(f"it has the tensor {name}, which {skeleton.config.model_type} has no use for")


def initial_tensors(skeleton: Any, weights: GgufWeights, dtype: torch.dtype) -> Tensors:
    """What transformers is to load: the small tensors, and dummies that take no memory for the large ones."""
    tensors = Tensors()
    for name, shape in _small(skeleton).items():
        default = _default(weights, name)
        tensors[name] = weights.dense(name, *shape) if default is None else torch.full(shape, default)
    dummies = {name: shape for name, shape in _matrices(skeleton).items() if ".mlps." not in name}
    for name, experts in modules_of(skeleton, Experts):
        for stack, parts in ((experts.first_name, experts.first_parts), ("down_proj", ["down_proj"])):
            dummies[f"{name}.{stack}"] = experts.shapes[stack]
            if experts.shell.has_bias:  # only gpt-oss, in which gate and up alternate
                biases = (
                    torch.stack([tensors.pop(f"{name}.mlps.{index}.{part}.bias") for part in parts], dim=1)
                    for index in range(len(experts.mlps))
                )
                tensors[f"{name}.{stack}_bias"] = torch.stack([each.flatten() for each in biases])
    if skeleton.config.tie_word_embeddings:
        del dummies["lm_head.weight"]
    return tensors | {name: torch.zeros((), dtype=dtype).expand(shape) for name, shape in dummies.items()}


def attach_matrices(model: Any, weights: GgufWeights, dtype: torch.dtype | None) -> None:
    """Puts the file's matrices in place of the dummies. With `dtype`, unquantised ones are converted."""
    for name, projection in modules_of(model, Projection):
        source = weights.matrix(f"{name}.weight", projection.outputs, projection.inputs)
        projection.source = partial(_converted, source, dtype)
    for name, embedding in modules_of(model, nn.Embedding):
        table = _converted(weights.matrix(f"{name}.weight", *embedding.weight.shape), dtype)
        if embedding is model.get_input_embeddings() and "output.weight" not in weights.file.tensors:
            model.get_output_embeddings().source = partial(_same, table)  # backends then keep it once
        # No backend looks rows up in MXFP4. bfloat16 holds its values exactly.
        stored = table.dense(torch.bfloat16) if isinstance(table, QuantizedWeight) else table
        vars(embedding)["stored_table"] = stored


def scale_frequencies(model: Any, weights: GgufWeights) -> None:
    """Llama 3's RoPE scaling is stored as its result. Another kind in --hf-overrides takes its place."""
    file = weights.file
    if ROPE_FACTORS not in file.tensors or not _is_llama(model):
        return
    if model.config.rope_parameters["rope_type"] == config_fields(file)["rope_parameters"]["rope_type"]:
        rotary, factors = model.model.rotary_emb, MappedFiles().data(file.tensors[ROPE_FACTORS])
        if factors.shape != rotary.inv_freq.shape or not (factors > 0).all():
            raise ModelError(f"{ROPE_FACTORS} must hold {len(rotary.inv_freq)} numbers above 0")
        rotary.inv_freq = rotary.inv_freq / factors


def _matrices(skeleton: Any) -> Shapes:
    shapes: Shapes = {
        f"{name}.weight": (each.outputs, each.inputs) for name, each in modules_of(skeleton, Projection)
    }
    return shapes | {f"{name}.weight": each.weight.shape for name, each in modules_of(skeleton, nn.Embedding)}


def _small(skeleton: Any) -> Shapes:
    tables = {f"{name}.weight" for name, _ in modules_of(skeleton, nn.Embedding)}
    shapes: Shapes = {name: each.shape for name, each in skeleton.state_dict().items() if name not in tables}
    biased = ((name, each) for name, each in modules_of(skeleton, Projection) if each.bias is not None)
    return shapes | {f"{name}.bias": (each.outputs,) for name, each in biased}


def _default(weights: GgufWeights, name: str) -> float | None:
    """The value of a tensor that the file leaves out and may. gpt-oss needs all of its biases."""
    if weights.find(name) or weights.file.architecture == "gpt-oss":
        return None
    return next((value for suffix, value in _OPTIONAL.items() if name.endswith(suffix)), None)


def _is_llama(model: Any) -> bool:
    return model.config.model_type in ("llama", "mistral", "mixtral")


def _is_spare(name: str, config: Any, blocks: int) -> bool:
    """Of an MTP layer or one that --hf-overrides drops, or left over in one that shares keys and values."""
    if not (match := re.match(r"blk\.(\d+)\.(\w+)", name)):
        return False
    layer, layers = int(match[1]), config.num_hidden_layers
    shares = layer >= layers - getattr(config, "num_kv_shared_layers", 0)
    if layer >= layers:
        return layer < blocks
    return shares and match[2] in ("attn_k", "attn_v", "attn_k_norm")


def _converted(source: Callable[[], Weight], dtype: torch.dtype | None) -> Weight:
    weight = source()
    return weight.to(dtype) if dtype and isinstance(weight, torch.Tensor) else weight


def _same(weight: Weight) -> Weight:
    return weight
