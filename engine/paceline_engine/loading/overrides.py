"""Applies --hf-overrides to the fields of config.json, before transformers derives anything from them."""

from collections.abc import Mapping
from typing import Any

from paceline_engine.errors import ModelError


def overridden(fields: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """An object is merged into the file's object of that name. Any other value replaces the file's."""
    overrides = _as_spelled_in(fields, overrides)
    text = fields.get("text_config") or {}
    if misplaced := [key for key in _as_spelled_in(text, overrides) if key in text and key not in fields]:
        raise ModelError(
            f"--hf-overrides sets {misplaced[0]}, which this model keeps in its text_config: "
            f'write {{"text_config": {{"{misplaced[0]}": ...}}}}'
        )
    merged = dict(fields)
    for key, value in overrides.items():
        both_objects = isinstance(value, Mapping) and isinstance(fields.get(key), Mapping)
        merged[key] = overridden(fields[key], value) if both_objects else value
    return merged


def _as_spelled_in(fields: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """transformers has renamed some fields. Given both names, it would drop one value without a word."""
    spelled = dict(overrides)
    for old, new in (("torch_dtype", "dtype"), ("type", "rope_type")):
        if old in spelled and new in fields:
            spelled.setdefault(new, spelled.pop(old))
    if "rope_parameters" in spelled and fields.get("rope_scaling"):
        spelled["rope_scaling"] = spelled.pop("rope_parameters")
    elif "rope_theta" in (fields.get("rope_parameters") or {}):
        rope = {"rope_theta": spelled.pop("rope_theta")} if "rope_theta" in spelled else {}
        for key in ("rope_scaling", "rope_parameters"):
            if key in spelled:
                rope |= spelled.pop(key) or {"rope_type": "default"}
        if rope:
            spelled["rope_parameters"] = rope
    return spelled
