"""What a model's files and the flags say about requests: EOS, BOS and default sampling."""

import logging
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paceline_engine.errors import ModelError
from paceline_engine.loading.checkpoint import Checkpoint
from paceline_engine.loading.gguf.special_tokens import generation_fields
from paceline_verifier.inputs.files import read_json

log = logging.getLogger(__name__)

_FILE = "generation_config.json"
_OVERRIDE, _LIMIT = "--override-generation-config", "max_new_tokens"
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
# Ignored without a warning: transformers' bookkeeping, and `do_sample`, which vLLM ignores too.
_HARMLESS = ("transformers_version", "use_cache", "cache_implementation", "do_sample")


@dataclass(frozen=True)
class Defaults:
    temperature: float
    top_k: int
    top_p: float
    eos: frozenset[int]
    bos: int | None
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    max_new_tokens: int = sys.maxsize  # a ceiling for every request


def read_defaults(
    checkpoint: Checkpoint, source: str, overrides: Mapping[str, Any] | None = None
) -> Defaults:
    """`source` is --generation-config. The model's own EOS tokens stop a request whatever it says."""
    if checkpoint.gguf:
        with checkpoint.reading("metadata"):
            own_path, own = checkpoint.folder, generation_fields(checkpoint.gguf)
    else:
        own_path = checkpoint.folder / _FILE
        own = read_json(own_path) if own_path.is_file() else {}
    if source in ("auto", "none", "vllm"):
        path, chosen = own_path, own if source == "auto" else {}
    else:
        path = Path(source).expanduser()
        path = path / _FILE if path.is_dir() else path
        chosen = read_json(path)
    overrides = overrides or {}
    chosen = {**chosen, **overrides}

    def number(name: str, default: float, valid: Callable[[float], bool], rule: str) -> float:
        value = default if chosen.get(name) is None else chosen[name]
        if type(value) not in (int, float) or not valid(value):
            origin = _OVERRIDE if name in overrides else path
            raise ModelError(f"{origin}: {name} must be {rule}, not {value!r}")
        return value

    if unknown := sorted(name for name in overrides if not _understood(name) and name != _LIMIT):
        raise ModelError(f"{_OVERRIDE} cannot set {unknown[0]}; it takes {', '.join(_SAMPLING)} and {_LIMIT}")
    ignored = (name for name, value in chosen.items() if value is not None and name not in overrides)
    if unused := sorted(name for name in ignored if not _understood(name)):
        log.warning("%s sets options that have no effect here: %s", path, ", ".join(unused))

    config, tokenizer = checkpoint.config.get_text_config(), checkpoint.tokenizer
    eos = _token_ids(own.get("eos_token_id"), own_path) | _token_ids(chosen.get("eos_token_id"), path)
    eos |= _token_ids(tokenizer.eos_token_id, checkpoint.folder)
    if not own.get("eos_token_id"):
        eos |= _token_ids(getattr(config, "eos_token_id", None), checkpoint.folder / "config.json")
    # A model without a BOS token starts its documents after an EOS token.
    starts = (
        tokenizer.bos_token_id,
        own.get("bos_token_id"),
        getattr(config, "bos_token_id", None),
        *sorted(eos),
    )
    top_k = number("top_k", 0, lambda k: -1 <= k < 2**31 and k % 1 == 0, "a whole number of at least -1")
    return Defaults(
        temperature=number(
            "temperature", 1.0, lambda t: 0 <= t <= sys.float_info.max, "a number of at least 0"
        ),
        top_k=max(0, int(top_k)),
        top_p=number("top_p", 1.0, lambda p: 0 < p <= 1, "a number above 0 and at most 1"),
        eos=frozenset(eos),
        bos=next((token for token in starts if isinstance(token, int)), None),
        min_p=number("min_p", 0.0, lambda p: 0 <= p <= 1, "a number from 0 to 1"),
        repetition_penalty=number(
            "repetition_penalty", 1.0, lambda factor: 0.01 <= factor <= 100, "a number from 0.01 to 100"
        ),
        max_new_tokens=int(number(_LIMIT, 0, lambda n: n >= 1 and n % 1 == 0, "a whole number of at least 1"))
        if overrides.get(_LIMIT) is not None
        else sys.maxsize,
    )


def _understood(option: str) -> bool:
    return (
        option in _SAMPLING + _HARMLESS or option.endswith("_token_id") or option.startswith(("_", "output_"))
    )


def _token_ids(value: Any, path: Path) -> set[int]:
    ids = value if isinstance(value, list) else [] if value is None else [value]
    if not all(isinstance(token, int) for token in ids):
        raise ModelError(f"{path}: eos_token_id must be a token id or a list of them, not {value!r}")
    return set(ids)
