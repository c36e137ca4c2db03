"""A model's shapes without its weights, and whether its architecture can be served."""

import copy
from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from paceline_engine.errors import ModelError
from paceline_engine.loading.checkpoint import Checkpoint
from paceline_engine.models.projections import adopt
from paceline_engine.settings import EngineSettings

# From 4B up, Gemma 3 comes with a vision tower. Only its language model is read.
WITH_VISION = ("gemma3",)


def skeleton_of(checkpoint: Checkpoint, settings: EngineSettings) -> PreTrainedModel:
    """Built on the meta device, from the config alone. Raises ModelError."""
    config = plain_config(checkpoint)
    with checkpoint.reading("config"):
        _check_config(config)
        if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING:
            _check_class(MODEL_FOR_CAUSAL_LM_MAPPING[type(config)])
        elif not settings.trust_remote_code:
            raise ModelError(f"{config.model_type} is not a causal language model")
        with torch.device("meta"):
            model: PreTrainedModel = AutoModelForCausalLM.from_config(  # type: ignore[no-untyped-call]
                config, attn_implementation="eager", trust_remote_code=settings.trust_remote_code
            )
    adopt(model)
    return model


def plain_config(checkpoint: Checkpoint) -> Any:
    """A copy that describes only the language model, unquantised."""
    config = copy.deepcopy(checkpoint.config)
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
    if config.model_type not in WITH_VISION:
        return config
    text = config.get_text_config()
    text.tie_word_embeddings = config.tie_word_embeddings is not False
    return text


def _check_config(config: PreTrainedConfig) -> None:
    if config.is_encoder_decoder:
        raise ModelError("it is an encoder-decoder model; only decoder-only language models can be served")
    kinds = getattr(config.get_text_config(), "layer_types", None) or ()
    if others := set(kinds) - {"full_attention", "sliding_attention"}:
        raise ModelError(
            f"it has {', '.join(sorted(others))} layers, whose state cannot be rolled back "
            "after a rejected draft"
        )


def _check_class(model_class: Any) -> None:
    if getattr(model_class, "_is_stateful", False):
        raise ModelError("it keeps recurrent state, which cannot be rolled back after a rejected draft")
    # Many models that work do not declare themselves compatible, so only a no from both tests counts.
    replaceable = getattr(model_class, "_can_set_attn_implementation", lambda: True)
    if not model_class.is_backend_compatible() and not replaceable():
        raise ModelError("it has no attention that transformers lets a server replace")
