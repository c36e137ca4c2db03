"""A model's shapes without its weights, and whether its architecture can be served."""

import copy
from functools import partial
from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from paceline_engine.cache.specs import LAYER_TYPES
from paceline_engine.errors import ModelError
from paceline_engine.loading.checkpoint import Checkpoint
from paceline_engine.loading.gguf.model import check_tensors
from paceline_engine.loading.gguf.weights import GgufWeights
from paceline_engine.loading.wrappers import is_wrapper, language_config, without_towers
from paceline_engine.models.families import has_mixers
from paceline_engine.models.projections import insert_placeholders
from paceline_engine.settings import EngineSettings

_UNLISTED = "is not among the families whose drafts can be verified with that"


def skeleton_of(checkpoint: Checkpoint, settings: EngineSettings) -> PreTrainedModel:
    """Built on the meta device, from the config alone. Raises ModelError."""
    config = plain_config(checkpoint)
    with checkpoint.reading("config"):
        _check_config(config)
        build: Any = partial(AutoModelForCausalLM.from_config, trust_remote_code=settings.trust_remote_code)
        if is_wrapper(config):
            _check_class(without_towers(config), config.model_type)
            build = without_towers(config)._from_config
        elif type(config) in MODEL_FOR_CAUSAL_LM_MAPPING:
            _check_class(MODEL_FOR_CAUSAL_LM_MAPPING[type(config)], config.model_type)
        elif not settings.trust_remote_code:
            raise ModelError(f"{config.model_type} is not a causal language model")
        with torch.device("meta"):
            model: PreTrainedModel = build(config, attn_implementation="eager")
    insert_placeholders(model)
    if checkpoint.gguf:
        with checkpoint.reading("tensors"):
            check_tensors(model, GgufWeights(checkpoint.gguf))
    return model


def plain_config(checkpoint: Checkpoint) -> Any:
    """An unquantised copy. For a multimodal model, it is that of the class which runs its text."""
    config = copy.deepcopy(checkpoint.config)
    with checkpoint.reading("config"):
        for part in (config, config.get_text_config()):
            vars(part).pop("quantization_config", None)
        return language_config(config) if is_wrapper(config) else config


def _check_config(config: PreTrainedConfig) -> None:
    if config.is_encoder_decoder:
        raise ModelError("it is an encoder-decoder model; only decoder-only language models can be served")
    kinds = getattr(config.get_text_config(), "layer_types", None) or ()
    if (others := set(kinds) - LAYER_TYPES) and not has_mixers(config.model_type):
        raise ModelError(f"it has {', '.join(sorted(others))} layers, and {config.model_type} {_UNLISTED}")


def _check_class(model_class: Any, model_type: str) -> None:
    if getattr(model_class, "_is_stateful", False) and not has_mixers(model_type):
        raise ModelError(f"it keeps recurrent state, and {model_type} {_UNLISTED}")
    # Many models that work do not declare themselves compatible, so refuse only if both checks fail.
    replaceable = getattr(model_class, "_can_set_attn_implementation", lambda: True)
    if not model_class.is_backend_compatible() and not replaceable():
        raise ModelError("it has no attention that transformers lets a server replace")
