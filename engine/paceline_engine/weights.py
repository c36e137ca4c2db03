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
    files = checkpoint.weight_files()
    with checkpoint.reading("weights"):
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            checkpoint.folder,
            dtype=_stored_dtype(files) if settings.dtype == "auto" else getattr(torch, settings.dtype),
            attn_implementation="eager",
            use_safetensors=settings.load_format != "pt",
            trust_remote_code=settings.trust_remote_code,
            output_loading_info=True,
        )
        model: PreTrainedModel = loaded[0]
        # transformers would fill these with random numbers.
        if missing := sorted(loaded[1]["missing_keys"]):
            raise ModelError(f"its files lack {len(missing)} of its weights, such as {missing[0]}")
    model.requires_grad_(False)
    return model


def _stored_dtype(files: list[Path]) -> torch.dtype:
    """The type that holds every stored weight exactly. A config's `dtype` can be wrong, so read the files."""
    found: set[torch.dtype | None] = set()
    for path in files:
        if path.suffix == ".safetensors":
            with safe_open(path, "pt") as stored:
                names = [name for name in stored.keys() if not name.endswith(_NOT_WEIGHTS)]  # noqa: SIM118
                found |= {_STORED.get(stored.get_slice(name).get_dtype()) for name in names}
        else:
            tensors = torch.load(path, map_location="meta", weights_only=True)
            found |= {tensor.dtype for name, tensor in tensors.items() if not name.endswith(_NOT_WEIGHTS)}
    floats = [dtype for dtype in found if dtype is not None and dtype.is_floating_point]
    return floats[0] if len(floats) == 1 else torch.float32
