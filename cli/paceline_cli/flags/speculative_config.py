"""Reads vLLM's --speculative-config."""

import json
import re
from dataclasses import dataclass
from typing import Any

_WITH_MODEL = ("draft_model", "eagle3", "dflash")
# vLLM's older names for mtp, one for each family, such as deepseek_mtp and qwen3_5_mtp.
_OLD_MTP = re.compile(r"\w+_mtp")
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
# vLLM's choices of kernels and limits for any method's draft. None can change an answer.
_DRAFT_TUNING = {
    *("attention_backend", "moe_backend", "enforce_eager", "max_model_len", "draft_sample_method"),
    *("disable_padded_drafter_batch", "disable_by_batch_size", "use_local_argmax_reduction"),
}


@dataclass(frozen=True)
class SpeculativeConfig:
    method: str | None  # None if the config of `draft` decides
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
    stated, draft = config.pop("method", None), None
    method = "mtp" if isinstance(stated, str) and _OLD_MTP.fullmatch(stated) else stated
    settings: dict[str, Any] = {}
    if method is None or method in _WITH_MODEL or stated == "gemma4_mtp":
        draft = _model(config)
    elif method == "mtp":  # the target's own head, or with a model, Gemma 4's assistant
        draft = _model(config) if "model" in config else None
    elif isinstance(method, str) and method in _SWITCHES:
        settings[_SWITCHES[method]] = True
    else:
        methods = ", ".join([*_WITH_MODEL, "mtp", *_SWITCHES])
        raise ValueError(f"the method {method!r} is not supported; use one of {methods}")
    if config.pop("draft_tensor_parallel_size", 1) != 1:
        raise ValueError("draft_tensor_parallel_size must be 1: a draft model or a head runs on one rank")
    if "num_speculative_tokens" in config:
        depth = settings["num_speculative_tokens"] = config.pop("num_speculative_tokens")
        if type(depth) is not int or depth < 0:
            raise ValueError(f"num_speculative_tokens must be a whole number of at least 0, got {depth!r}")
    if unknown := sorted(config.keys() - _TUNING.get(method, set()) - _DRAFT_TUNING):
        raise ValueError(f"the method {stated or 'draft_model'} does not support {', '.join(unknown)}")
    return SpeculativeConfig(method, draft, settings, sorted(config))


def _model(config: dict[str, Any]) -> str:
    if not isinstance(draft := config.pop("model", None), str) or not draft:
        raise ValueError("model must name the draft model or head")
    return draft
