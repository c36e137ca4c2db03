"""Tells draft heads from models by their config. Imports nothing heavy, so the command line can use it."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from paceline_engine.errors import ModelError
from paceline_engine.loading.gguf.naming import is_gguf

# The fields that heads read themselves, by what each must be unless it is null. transformers checks the rest.
_FIELDS: list[tuple[str, Callable[[Any], bool], str]] = [
    (
        "an object",
        lambda value: isinstance(value, dict),
        "transformer_layer_config eagle_config dflash_config",
    ),
    (
        "a whole number of at least 0",
        lambda value: type(value) is int and value >= 0,
        "draft_vocab_size target_hidden_size num_target_layers block_size mask_token_id",
    ),
    (
        "a whole number of at least 1",
        lambda value: type(value) is int and value >= 1,
        "num_centroids centroid_intermediate_top_k",
    ),
    (
        "a number of at least 0",
        lambda value: type(value) in (int, float) and value >= 0,
        "logit_scale output_multiplier final_logit_softcapping input_embedding_scale",
    ),
    (
        "a list of whole numbers",
        lambda value: isinstance(value, list) and all(type(each) is int for each in value),
        "eagle_aux_hidden_state_layer_ids aux_hidden_state_layer_ids target_layer_ids",
    ),
    (
        "true or false",
        lambda value: value in (True, False),
        "use_aux_hidden_state norm_before_residual norm_before_fc fc_norm norm_output is_causal causal "
        "sliding_window_non_causal",
    ),
]


def head_method(fields: Mapping[str, Any]) -> str | None:
    """Such as "eagle3", "dflash" or "assistant", from a config.json. None for a whole model.

    Raises ModelError if a head's field has the wrong type, which might otherwise only spoil its guesses.
    """
    if method := _method(fields):
        for section in (fields, fields.get("eagle_config"), fields.get("dflash_config")):
            _check_types(section or {})
    return method


def find_method(name: str, cache: str | None, revision: str | None = None) -> str | None:
    """Of a folder, a Hub id or id@revision. None too if its config cannot be read: loading it says why."""
    if is_gguf(name):
        return None
    # The command line imports this module, and a gateway's image has no Hub client.
    from paceline_engine.loading.repository import Repository

    try:
        folder = Repository(name, ["config.json"], cache, revision).folder
        fields = json.loads((folder / "config.json").read_bytes())
    except (ModelError, OSError, ValueError, RecursionError):
        return None
    return _method(fields) if isinstance(fields, dict) else None


def _method(fields: Mapping[str, Any]) -> str | None:
    architectures = str(fields.get("architectures")).lower()
    if stated := fields.get("speculators_model_type"):
        return str(stated)
    if str(fields.get("model_type")) in ("gemma4_assistant", "gemma4_unified_assistant"):
        return "assistant"
    if "dflash_config" in fields or "dflash" in architectures:
        return "dflash"
    if "dspark" in architectures:  # not supported, but no model either
        return "dspark"
    return "eagle3" if "draft_vocab_size" in fields or "eagle3" in architectures else None


def _check_types(fields: Mapping[str, Any]) -> None:
    for kind, is_valid, names in _FIELDS:
        for name in names.split():
            if (value := fields.get(name)) is not None and not is_valid(value):
                raise ModelError(f"its config has {name} = {json.dumps(value)}, which must be {kind}")
