"""What a model's files and the flags say about requests: EOS, default sampling, the chat template."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

from paceline_engine.checkpoint import Checkpoint
from paceline_engine.errors import ModelError
from paceline_services.files import decode_text

_FILE = "generation_config.json"


@dataclass(frozen=True)
class Defaults:
    temperature: float
    top_k: int
    top_p: float
    eos: frozenset[int]
    bos: int | None


def read_defaults(checkpoint: Checkpoint, source: str) -> Defaults:
    """`source` is --generation-config. The model's own EOS tokens stop a request whatever it says."""
    own_path = checkpoint.folder / _FILE
    own = _read_json(own_path) if own_path.is_file() else {}
    if source in ("auto", "none", "vllm"):
        path, chosen = own_path, own if source == "auto" else {}
    else:
        path = Path(source).expanduser()
        path = path / _FILE if path.is_dir() else path
        chosen = _read_json(path)

    def number(name: str, default: float, lowest: float, highest: float) -> float:
        value = default if chosen.get(name) is None else chosen[name]
        if not isinstance(value, int | float) or not lowest <= value <= highest or not math.isfinite(value):
            raise ModelError(f"{path}: {name} must be a number from {lowest:g} to {highest:g}, not {value!r}")
        return value

    config, tokenizer = checkpoint.config.get_text_config(), checkpoint.tokenizer
    eos: set[int] = set()
    for ids in (own.get("eos_token_id"), chosen.get("eos_token_id"), tokenizer.eos_token_id):
        eos |= _token_ids(ids, path)
    if not own.get("eos_token_id"):
        eos |= _token_ids(getattr(config, "eos_token_id", None), path)
    # A model without a BOS token starts its documents after an EOS token.
    starts = (
        tokenizer.bos_token_id,
        own.get("bos_token_id"),
        getattr(config, "bos_token_id", None),
        *sorted(eos),
    )
    return Defaults(
        temperature=number("temperature", 1.0, 0, math.inf),
        top_k=max(0, int(number("top_k", 0, -1, 2**31 - 1))),
        top_p=number("top_p", 1.0, 1e-9, 1),
        eos=frozenset(eos),
        bos=next((token for token in starts if isinstance(token, int)), None),
    )


def read_chat_template(given: str) -> str:
    """`given` is --chat-template: a template, or the path of one."""
    inline = "{{" in given or "{%" in given
    template = given if inline else _read_text(Path(given).expanduser())
    try:
        list(jinja2.Environment().lex(template))
    except jinja2.TemplateSyntaxError as error:
        raise ModelError(f"--chat-template, line {error.lineno}: {error.message}") from error
    if "{{" not in template:
        raise ModelError(f"--chat-template {given} is not a Jinja template: it prints nothing with {{{{ }}}}")
    return template


def _token_ids(value: Any, path: Path) -> set[int]:
    ids = value if isinstance(value, list) else [] if value is None else [value]
    if not all(isinstance(token, int) for token in ids):
        raise ModelError(f"{path}: eos_token_id must be a token id or a list of them, not {value!r}")
    return set(ids)


def _read_json(path: Path) -> dict[str, Any]:
    try:
        fields = json.loads(_read_text(path))
    except json.JSONDecodeError as error:
        raise ModelError(f"{path}, line {error.lineno}: not JSON: {error.msg}") from error
    if not isinstance(fields, dict):
        raise ModelError(f"{path} must hold one JSON object")
    return fields


def _read_text(path: Path) -> str:
    try:
        return decode_text(path.read_bytes())
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise ModelError(f"{path} is not UTF-8 text (byte {error.start}); save it as UTF-8") from error
