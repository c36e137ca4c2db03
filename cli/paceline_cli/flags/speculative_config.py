"""Reads vLLM's --speculative-config."""

import json
from dataclasses import dataclass
from typing import Any

# The verifier's setting that each method without a model turns on.
_SWITCHES = {"ngram": "prompt_lookup", "suffix": "draft_history"}
# vLLM's limits on how far a method matches and guesses. Here the budget decides that.
_TUNING = {
    "ngram": {"prompt_lookup_min", "prompt_lookup_max"},
    "suffix": {
        "suffix_decoding_max_tree_depth",
        "suffix_decoding_max_spec_factor",
        "suffix_decoding_min_token_prob",
    },
}


@dataclass(frozen=True)
class SpeculativeConfig:
    draft: str | None
    # Fields of VerifierSettings.
    settings: dict[str, Any]
    ignored_keys: list[str]


def speculative_config(text: str) -> SpeculativeConfig:
    try:
        config = json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not JSON: {error}") from error
    if not isinstance(config, dict):
        raise ValueError('it must be a JSON object, such as {"model": "NAME", "num_speculative_tokens": 5}')
    method, draft = config.pop("method", "draft_model"), None
    settings: dict[str, Any] = {}
    if method == "draft_model":
        if not isinstance(draft := config.pop("model", None), str) or not draft:
            raise ValueError("model must name the draft model")
    elif isinstance(method, str) and method in _SWITCHES:
        settings[_SWITCHES[method]] = True
    else:
        raise ValueError(f"the method {method!r} is not supported; use draft_model, ngram or suffix")
    if "num_speculative_tokens" in config:
        depth = settings["num_speculative_tokens"] = config.pop("num_speculative_tokens")
        if type(depth) is not int or depth < 0:
            raise ValueError(f"num_speculative_tokens must be a whole number of at least 0, got {depth!r}")
    if unknown := sorted(config.keys() - _TUNING.get(method, ())):
        raise ValueError(f"the method {method} does not support {', '.join(unknown)}")
    return SpeculativeConfig(draft, settings, sorted(config))
