"""Reads the files that configure a verifier. A fault is a ModelError that names the file."""

import json
from pathlib import Path
from typing import Any

from paceline_engine.errors import ModelError
from paceline_services.files import decode_text


def read_json(path: Path) -> dict[str, Any]:
    try:
        fields = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise ModelError(f"{path}, line {error.lineno}: not JSON: {error.msg}") from error
    if not isinstance(fields, dict):
        raise ModelError(f"{path} must hold one JSON object")
    return fields


def read_text(path: Path) -> str:
    try:
        return decode_text(path.read_bytes())
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise ModelError(f"{path} is not UTF-8 text (byte {error.start}); save it as UTF-8") from error
