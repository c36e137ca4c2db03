"""Reads a checkpoint into a transformers model. The files are mapped, so only what is used gets read."""

import re
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from transformers import PreTrainedModel

from paceline_engine.errors import ModelError
from paceline_engine.loading.checkpoint import Checkpoint
from paceline_engine.loading.context import pin_frequencies
from paceline_engine.loading.gguf.model import attach_matrices, initial_tensors, scale_frequencies
from paceline_engine.loading.gguf.weights import GgufWeights
from paceline_engine.loading.skeleton import plain_config, skeleton_of
from paceline_engine.loading.stored_types import Tensors, UsedTensors, is_unquantized
from paceline_engine.loading.wrappers import is_wrapper, unwrapped
from paceline_engine.models.families import family_of
from paceline_engine.models.family import Family
from paceline_engine.models.projections import Experts, Projection, insert_placeholders, modules_of
from paceline_engine.quant.scheme import Scheme, Stored
from paceline_engine.quant.weight import Weight
from paceline_engine.settings import EngineSettings

# Prefixes that a checkpoint of any family may have in place of transformers' own.
_STORED_PREFIXES = ((r"^model\.language_model\.", "language_model.model."), (r"^model\.", ""))


def read_model(checkpoint: Checkpoint, settings: EngineSettings, scheme: Scheme | None) -> PreTrainedModel:
    """Weights that need decoding, converting or joining are read lazily, as transformers would copy them."""
    if checkpoint.gguf:
        return _read_gguf(checkpoint, GgufWeights(checkpoint.gguf), settings)
    skeleton, tensors = skeleton_of(checkpoint, settings), map_weights(checkpoint)
    with checkpoint.reading("weights"):
        if is_wrapper(checkpoint.config):
            tensors = unwrapped(checkpoint.config, skeleton, tensors)
        used = UsedTensors(skeleton, tensors)
        dtype = used.exact_dtype() if settings.dtype == "auto" else getattr(torch, settings.dtype)
        sources, dummies, taken = _lazy_sources(skeleton, tensors, scheme, dtype)
        rest = {name: tensors[name] for name in tensors if name in used.names and name not in taken}
        if scheme:
            rest |= _dequantized_others(skeleton, tensors, scheme, used.exact_dtype())
        rest |= {name: torch.zeros((), dtype=dtype).expand(shape) for name, shape in dummies.items()}
        model = _assemble(type(skeleton), plain_config(checkpoint), rest, dtype)
        if settings.dtype == "auto":
            used.restore_small(model)
        pin_frequencies(model, settings.max_model_len)
    insert_placeholders(model)
    for name, projection in modules_of(model, Projection):
        if name in sources:
            projection.source = partial(_in_dtype, sources[name], dtype)
    return model


def _read_gguf(checkpoint: Checkpoint, weights: GgufWeights, settings: EngineSettings) -> PreTrainedModel:
    skeleton = skeleton_of(checkpoint, settings)
    wanted = None if settings.dtype == "auto" else getattr(torch, settings.dtype)
    with checkpoint.reading("weights"):
        dtype = wanted or weights.file.dtype
        tensors = initial_tensors(skeleton, weights, dtype)
        model = _assemble(type(skeleton), plain_config(checkpoint), tensors, dtype)
        if not wanted:
            UsedTensors(skeleton, tensors).restore_small(model)
        pin_frequencies(model, settings.max_model_len)
        scale_frequencies(model, weights)
        insert_placeholders(model)
        attach_matrices(model, weights, wanted)
    return model


def map_weights(checkpoint: Checkpoint) -> Tensors:
    tensors = Tensors()
    for path in checkpoint.weight_files():
        with checkpoint.reading(f"file {path.name}"):
            tensors |= _map(path)
    return tensors


def _map(path: Path) -> Tensors:
    if path.suffix == ".safetensors":
        return load_file(path)
    return dict(torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path)))


def _lazy_sources(
    skeleton: Any, tensors: Tensors, scheme: Scheme | None, dtype: torch.dtype
) -> tuple[dict[str, Callable[[], Weight]], dict[str, tuple[int, ...]], set[str]]:
    """Readers by projection, the shapes of the dummies that transformers gets instead, and names used."""
    sources: dict[str, Callable[[], Weight]] = {}
    dummies: dict[str, tuple[int, ...]] = {}
    prefixes, quantized, family = set(), set(), family_of(skeleton)

    def claim(name: str, stored_as: str, projection: Projection, *, dense_too: bool) -> bool:
        shape = projection.outputs, projection.inputs
        for prefix in _stored_names(stored_as, family):
            if scheme and scheme.holds(tensors, prefix):
                sources[name] = partial(scheme.read, Stored(tensors, prefix, *shape))
                quantized.add(prefix)
            elif dense_too and is_unquantized(tensors.get(f"{prefix}.weight")):
                sources[name] = partial(_of_shape, tensors, f"{prefix}.weight", shape)
            else:
                continue
            prefixes.add(prefix)
            return True
        return False

    for name, experts in modules_of(skeleton, Experts):
        parts = modules_of(experts.mlps, Projection)
        claimed = [
            claim(f"{name}.mlps.{part}", f"{name}.{part}", projection, dense_too=True)
            for part, projection in parts
        ]
        if all(claimed):
            dummies |= {f"{name}.{each}": experts.shapes[each] for each in (experts.first_name, "down_proj")}
        elif any(claimed):
            raise ModelError(f"its files lack the expert weight {name}.{parts[claimed.index(False)][0]}")
    head = skeleton.get_output_embeddings()  # may be tied, so transformers must load it
    for name, projection in modules_of(skeleton, Projection):
        plain = bool(family.model_types) and projection is not head and not projection.transposed
        converted = plain and getattr(tensors.get(f"{name}.weight"), "dtype", dtype) != dtype
        if ".mlps." not in name and claim(name, name, projection, dense_too=converted):
            shape = projection.outputs, projection.inputs
            dummies[f"{name}.weight"] = shape[::-1] if projection.transposed else shape
    if scheme and not quantized:
        raise ModelError(f"its config says {scheme.name}, but no weight is stored in that format")
    taken = {name for name in tensors if name.rpartition(".")[0] in prefixes and not name.endswith(".bias")}
    return sources, dummies, taken


def _dequantized_others(skeleton: Any, tensors: Tensors, scheme: Scheme, dtype: torch.dtype) -> Tensors:
    """Some tools also quantise routers or embeddings, which have no quantised form here."""
    dense, family = Tensors(), family_of(skeleton)
    for name, parameter in skeleton.named_parameters():
        module, _, leaf = name.rpartition(".")
        if leaf == "weight" and parameter.ndim == 2:
            for prefix in (each for each in _stored_names(module, family) if scheme.holds(tensors, each)):
                stored = Stored(tensors, prefix, *parameter.shape)
                dense[f"{prefix}.weight"] = scheme.read(stored).dense(dtype)
    return dense


def _stored_names(name: str, family: Family) -> list[str]:
    """The names that a module may have in the files, its own first."""
    renames = (*family.stored_names, *_STORED_PREFIXES)
    return list(dict.fromkeys([name, *(re.sub(pattern, stored, name) for pattern, stored in renames)]))


def _is_code(name: str, tensor: torch.Tensor) -> bool:
    return tensor.itemsize == 1 and (tensor.is_floating_point() or name.endswith(".weight"))


def _of_shape(tensors: Tensors, name: str, shape: tuple[int, int]) -> torch.Tensor:
    if tensors[name].shape != shape:
        raise _misshapen(name, tensors[name].shape, shape)
    return tensors[name]


def _in_dtype(source: Callable[[], Weight], dtype: torch.dtype) -> Weight:
    weight = source()
    return weight.to(dtype) if isinstance(weight, torch.Tensor) else weight


def _assemble(model_class: Any, config: Any, tensors: Tensors, dtype: torch.dtype) -> PreTrainedModel:
    if narrow := [name for name, each in tensors.items() if _is_code(name, each)]:
        raise ModelError(f"{narrow[0]} has 8 bits, in a format that its config does not describe")
    loaded = model_class.from_pretrained(
        None,
        config=config,
        state_dict=tensors,
        dtype=dtype,
        attn_implementation="eager",
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # refused below, by name
    )
    model: PreTrainedModel = loaded[0]
    # transformers would fill these with random numbers.
    if missing := sorted(loaded[1]["missing_keys"]):
        raise ModelError(f"its files lack {len(missing)} of its weights, such as {missing[0]}")
    if mismatched := sorted(loaded[1]["mismatched_keys"]):
        raise _misshapen(*mismatched[0])
    return model.requires_grad_(False)


def _misshapen(name: str, found: tuple[int, ...], wanted: tuple[int, ...]) -> ModelError:
    return ModelError(f"{name} has shape {list(found)}, but config.json calls for {list(wanted)}")
