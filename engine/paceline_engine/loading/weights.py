"""Reads a checkpoint into a transformers model. The files are mapped, so only what is used gets read."""

import re
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from transformers import PreTrainedModel

from paceline_engine.errors import ModelError
from paceline_engine.loading.checkpoint import Checkpoint
from paceline_engine.loading.skeleton import WITH_VISION, plain_config, skeleton_of
from paceline_engine.models.projections import Experts, Projection, adopt, modules_of
from paceline_engine.parallel.sharding import is_tested
from paceline_engine.quant.scheme import Scheme
from paceline_engine.quant.weight import Weight
from paceline_engine.settings import EngineSettings

Tensors = dict[str, torch.Tensor]

# Old checkpoints store these buffers, in a type of their own; the model computes them anew.
_NOT_WEIGHTS = ("inv_freq", "masked_bias", ".attn.bias", ".attention.bias")
# Scales of activations and of the KV cache, which are not quantised here as the checkpoint's tool planned.
_UNUSED = (".k_scale", ".v_scale", ".q_scale", ".kv_scale", ".input_scale")
# How checkpoints name the modules that transformers has since renamed.
_STORED_NAMES = (
    (r"\.mlp\.(experts|gate)\b", r".block_sparse_moe.\1"),
    (r"^model\.language_model\.", "language_model.model."),
    (r"^lm_head$", "embed_out"),
    (r"\.router$", ".router.layer"),
    (r"^transformer\.", ""),
    (r"^model\.", ""),
)
_MIXTRAL_NAMES = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}
_LANGUAGE_PART = re.compile(r"(model\.)?language_model\.(model\.)?(?P<name>.+)|lm_head\..+")


def read_model(checkpoint: Checkpoint, settings: EngineSettings, scheme: Scheme | None) -> PreTrainedModel:
    """transformers reads what it can map. What needs decoding, converting or joining it would copy whole."""
    skeleton, tensors = skeleton_of(checkpoint, settings), Tensors()
    for path in checkpoint.weight_files():
        with checkpoint.reading(f"file {path.name}"):
            tensors |= _map(path)
    if checkpoint.config.model_type in WITH_VISION:
        tensors = _language_model(tensors)
    with checkpoint.reading("weights"):
        dtype = _exact_dtype(tensors) if settings.dtype == "auto" else getattr(torch, settings.dtype)
        sources, stand_ins, taken = _set_aside(skeleton, tensors, scheme, dtype)
        rest = {
            name: tensor
            for name, tensor in tensors.items()
            if name not in taken and not name.endswith(_UNUSED)
        }
        rest |= {name: torch.zeros((), dtype=dtype).expand(shape) for name, shape in stand_ins.items()}
        model = _assemble(type(skeleton), plain_config(checkpoint), rest, dtype)
    adopt(model)
    for name, projection in modules_of(model, Projection):
        if name in sources:
            projection.source = partial(_in_dtype, sources[name], dtype)
    return model


def _language_model(tensors: Tensors) -> Tensors:
    """Its tensors, named as they would be if it stood alone."""
    own = Tensors()
    for stored, tensor in tensors.items():
        if match := _LANGUAGE_PART.fullmatch(stored):
            name = match["name"] or stored
            own[name if name.startswith("lm_head.") else f"model.{name}"] = tensor
    return own


def _map(path: Path) -> Tensors:
    if path.suffix == ".safetensors":
        return load_file(path)
    return dict(torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path)))


def _set_aside(
    skeleton: Any, tensors: Tensors, scheme: Scheme | None, dtype: torch.dtype
) -> tuple[dict[str, Callable[[], Weight]], dict[str, tuple[int, ...]], set[str]]:
    """The projections that are read here, the shapes of the parameters they replace, and their tensors."""
    sources: dict[str, Callable[[], Weight]] = {}
    stand_ins: dict[str, tuple[int, ...]] = {}
    prefixes, quantized = set(), set()

    def claim(name: str, stored_as: Iterator[str], projection: Projection, *, dense_too: bool) -> bool:
        shape = projection.outputs, projection.inputs
        for prefix in stored_as:
            if scheme and scheme.holds(tensors, prefix):
                sources[name] = partial(scheme.read, tensors, prefix, *shape)
                quantized.add(prefix)
            elif dense_too and _is_wide(tensors.get(f"{prefix}.weight")):
                sources[name] = partial(_of_shape, tensors, f"{prefix}.weight", shape)
            else:
                continue
            prefixes.add(prefix)
            return True
        return False

    for name, experts in modules_of(skeleton, Experts):
        parts = modules_of(experts.mlps, Projection)
        claimed = [
            claim(f"{name}.mlps.{part}", _stored_names(f"{name}.{part}"), projection, dense_too=True)
            for part, projection in parts
        ]
        if all(claimed):
            count, (size, width) = len(experts.mlps), (parts[0][1].outputs, parts[0][1].inputs)
            stand_ins[f"{name}.gate_up_proj"] = count, 2 * size, width
            stand_ins[f"{name}.down_proj"] = count, width, size
        elif any(claimed):
            raise ModelError(f"its files lack the expert weight {name}.{parts[claimed.index(False)][0]}")
    head = skeleton.get_output_embeddings()  # may be tied, which only transformers can see to
    for name, projection in modules_of(skeleton, Projection):
        plain = is_tested(skeleton) and projection is not head and not projection.transposed
        converted = plain and getattr(tensors.get(f"{name}.weight"), "dtype", dtype) != dtype
        if ".mlps." not in name and claim(name, _stored_names(name), projection, dense_too=converted):
            shape = projection.outputs, projection.inputs
            stand_ins[f"{name}.weight"] = shape[::-1] if projection.transposed else shape
    if scheme and not quantized:
        raise ModelError(f"its config says {scheme.name}, but no weight is stored in that format")
    if scheme:
        _widen_others(skeleton, tensors, scheme)
    taken = {name for name in tensors if name.rpartition(".")[0] in prefixes and not name.endswith(".bias")}
    return sources, stand_ins, taken


def _widen_others(skeleton: PreTrainedModel, tensors: Tensors, scheme: Scheme) -> None:
    """Some tools also quantise routers or embeddings, which have no quantised form here."""
    for name, parameter in skeleton.named_parameters():
        module, _, leaf = name.rpartition(".")
        if leaf == "weight" and parameter.ndim == 2:
            for prefix in (each for each in _stored_names(module) if scheme.holds(tensors, each)):
                weight = scheme.read(tensors, prefix, *parameter.shape).dense(_exact_dtype(tensors))
                for stored in [each for each in tensors if each.rpartition(".")[0] == prefix]:
                    del tensors[stored]
                tensors[f"{prefix}.weight"] = weight


def _stored_names(name: str) -> Iterator[str]:
    yield name
    for pattern, stored in _STORED_NAMES:
        if (renamed := re.sub(pattern, stored, name)) != name:
            yield renamed
            start, _, leaf = renamed.rpartition(".")
            if leaf in _MIXTRAL_NAMES:
                yield f"{start}.{_MIXTRAL_NAMES[leaf]}"


def _is_wide(tensor: torch.Tensor | None) -> bool:
    return tensor is not None and tensor.is_floating_point() and tensor.itemsize > 1


def _is_code(name: str, tensor: torch.Tensor) -> bool:
    return tensor.itemsize == 1 and (tensor.is_floating_point() or name.endswith(".weight"))


def _of_shape(tensors: Tensors, name: str, shape: tuple[int, int]) -> torch.Tensor:
    if tensors[name].shape != shape:
        raise _misshapen(name, tensors[name].shape, shape)
    return tensors[name]


def _in_dtype(source: Callable[[], Weight], dtype: torch.dtype) -> Weight:
    weight = source()
    return weight.to(dtype) if isinstance(weight, torch.Tensor) else weight


def _exact_dtype(tensors: Tensors) -> torch.dtype:
    """The type that holds every unquantised weight exactly. A config's `dtype` can be wrong."""
    stored = {
        torch.float32 if tensor.dtype == torch.float64 else tensor.dtype
        for name, tensor in tensors.items()
        if _is_wide(tensor)
        and not name.endswith(_NOT_WEIGHTS)
        and not re.search(r"[._]scales?(_inv)?$", name)
    }
    return stored.pop() if len(stored) == 1 else torch.float32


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
