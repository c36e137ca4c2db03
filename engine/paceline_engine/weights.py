"""Reads a checkpoint's weights into a transformers model, without rounding any unless told to."""

from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, PreTrainedModel

from paceline_engine import gate
from paceline_engine.checkpoint import Checkpoint
from paceline_engine.errors import ModelError
from paceline_engine.settings import EngineSettings

_STORED = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float32}
# Old checkpoints store these buffers, in a type of their own; the model computes them anew.
_NOT_WEIGHTS = ("inv_freq", "masked_bias", ".attn.bias", ".attention.bias")


def read_model(checkpoint: Checkpoint, settings: EngineSettings) -> PreTrainedModel:
    config = checkpoint.config
    with checkpoint.reading("config"):
        gate.check_config(config)
        if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING:
            gate.check_class(MODEL_FOR_CAUSAL_LM_MAPPING[type(config)])
        elif not settings.trust_remote_code:
            raise ModelError(f"{config.model_type} is not a causal language model")
    stored: set[torch.dtype] = set()
    for path in checkpoint.weight_files():
        with checkpoint.reading(f"file {path.name}"):
            stored |= _stored_dtypes(path)
    # The type that holds every stored weight exactly. A config's `dtype` can be wrong.
    exact = stored.pop() if len(stored) == 1 else torch.float32
    with checkpoint.reading("weights"):
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            checkpoint.folder,
            dtype=exact if settings.dtype == "auto" else getattr(torch, settings.dtype),
            attn_implementation="eager",
            use_safetensors=settings.load_format != "pt",
            trust_remote_code=settings.trust_remote_code,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # refused below, by name
        )
        model: PreTrainedModel = loaded[0]
        # transformers would fill these with random numbers.
        if missing := sorted(loaded[1]["missing_keys"]):
            raise ModelError(f"its files lack {len(missing)} of its weights, such as {missing[0]}")
        if mismatched := sorted(loaded[1]["mismatched_keys"]):
            name, found, wanted = mismatched[0]
            raise ModelError(f"{name} has shape {list(found)}, but config.json calls for {list(wanted)}")
    model.requires_grad_(False)
    return model


def _stored_dtypes(path: Path) -> set[torch.dtype]:
    """The floating-point types of a file's weights."""
    if path.suffix == ".safetensors":
        with safe_open(path, "pt") as stored:
            found = {name: _STORED.get(stored.get_slice(name).get_dtype()) for name in stored.keys()}  # noqa: SIM118
    else:
        tensors = torch.load(path, map_location="meta", weights_only=True)
        found = {name: tensor.dtype for name, tensor in tensors.items()}
    return {
        dtype
        for name, dtype in found.items()
        if dtype and dtype.is_floating_point and not name.endswith(_NOT_WEIGHTS)
    }
