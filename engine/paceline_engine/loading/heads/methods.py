"""Tells draft heads from models by their config. Imports nothing heavy, so the command line can use it."""

from collections.abc import Mapping
from typing import Any


def head_method(fields: Mapping[str, Any]) -> str | None:
    """Such as "eagle3", "dflash" or "assistant", from a config.json. None for a whole model."""
    architectures = str(fields.get("architectures")).lower()
    if stated := fields.get("speculators_model_type"):
        return str(stated)
    if str(fields.get("model_type")) in ("gemma4_assistant", "gemma4_unified_assistant"):
        return "assistant"
    if "dflash_config" in fields or "dflash" in architectures:
        return "dflash"
    return "eagle3" if "draft_vocab_size" in fields or "eagle3" in architectures else None
