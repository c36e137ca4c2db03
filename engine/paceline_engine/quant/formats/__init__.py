"""Checkpoints that a tool has quantised. Only weights are read; settings for activations are ignored.

Each module here is one format. It has METHODS, the values of `quant_method` that it reads, and
`parse(settings)`, which turns the checkpoint's `quantization_config` into a Scheme.
"""

import json
from pathlib import Path

from pydantic import ValidationError
from transformers import PreTrainedConfig

from paceline_engine.discovery import modules_in
from paceline_engine.errors import ModelError
from paceline_engine.quant.scheme import Scheme

# Where AutoGPTQ, AutoAWQ and ModelOpt kept their settings before config.json had a place for them.
_OWN_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}
# Such weights are right only for inputs that are rotated as the model runs.
_ROTATIONS = ("rotation", "rotation_config", "hadamard_config", "spinquant_config")


def scheme_of(config: PreTrainedConfig, folder: Path) -> Scheme | None:
    """None if the weights are not quantised. Reads no weights."""
    found = _settings_of(config, folder)
    if found is None:
        return None
    source, settings, method = found
    if not isinstance(settings, dict):
        raise ModelError(f"its {source} is not a JSON object")
    if "quant_algo" in settings:  # only ModelOpt has this key, and its older versions name no method
        method = "modelopt"
    method = settings.get("quant_method", method)
    if method is None:
        raise ModelError(f"its {source} has no quant_method")
    parsers = {name: module.parse for module in modules_in(__name__) for name in module.METHODS}
    if str(method).lower() not in parsers:
        raise ModelError(f"it is quantised with {method!r}; the supported methods are {', '.join(parsers)}")
    if rotation := next((key for key in _ROTATIONS if settings.get(key)), None):
        raise ModelError(f"its {source} sets {rotation}, and rotated weights are not supported")
    try:
        scheme: Scheme | None = parsers[str(method).lower()](settings)
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"]))
        if first["type"] == "missing":
            raise ModelError(f"its {source} lacks {field}, which {method} needs") from error
        raise ModelError(
            f"its {source} has {field} = {first['input']!r}, which is not supported for {method}: "
            f"{first['msg']}"
        ) from error
    return scheme


def _settings_of(config: PreTrainedConfig, folder: Path) -> tuple[str, object, str | None] | None:
    """The key or file that has the settings, the settings, and the method to assume if they name none."""
    for part in (config, config.get_text_config()):
        for key, method in (("quantization_config", None), ("compression_config", "compressed-tensors")):
            if settings := getattr(part, key, None):
                return key, settings, method
    for name, method in _OWN_FILES.items():
        if (folder / name).is_file():
            try:
                return name, json.loads((folder / name).read_bytes()), method
            except (OSError, ValueError) as error:
                raise ModelError(f"cannot read its {name}: {error}") from error
    return None
