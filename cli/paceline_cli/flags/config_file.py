"""Reads --config: a YAML file whose keys are flags, as in vLLM."""

import json
from pathlib import Path

import yaml

from paceline_services.files import decode_text

# A flag's values as typed, so that YAML does not turn the key 0123 into a number, or off into false.
Settings = dict[str, list[str]]


def read_config(path: str) -> Settings:
    """Raises ValueError."""
    try:
        root = yaml.compose(decode_text(Path(path).expanduser().read_bytes()), yaml.SafeLoader)
        if root is None:
            return {}
        if not isinstance(root, yaml.MappingNode):
            raise ValueError("it must map flags to values, as in `max-model-len: 4096`")
        return {_flag(key): _values(value) for key, value in root.value}
    except OSError as error:
        raise ValueError(error.strerror) from error
    except (yaml.YAMLError, RecursionError, TypeError) as error:
        # Not its own message, which quotes the line, and so perhaps a key.
        mark = getattr(error, "problem_mark", None)
        place = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        raise ValueError(f"it is not valid YAML{place}") from None


def _flag(key: yaml.Node) -> str:
    name = str(key.value).lstrip("-")
    return f"-{name}" if len(name) <= 2 else f"--{name}"


def _values(node: yaml.Node) -> list[str]:
    if isinstance(node, yaml.SequenceNode):
        return [value for item in node.value for value in _values(item)]
    if isinstance(node, yaml.MappingNode):
        return [json.dumps(yaml.safe_load(yaml.serialize(node)))]
    return [] if node.tag.endswith(":null") else [node.value]
