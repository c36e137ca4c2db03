"""What a tool's JSON Schema says about the types of its arguments."""

from typing import Any, TypeAlias
from urllib.parse import unquote

Schema: TypeAlias = dict[str, Any]

_MAX_KEYWORDS = 16384  # to visit. References can form a cycle, or double the alternatives at each level.
_SAMPLED_VALUES = 32  # of an enum, for its types
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


class SchemaError(Exception):
    """Its message continues the sentence "The schema cannot be enforced: "."""


def alternatives(schema: object, root: Schema) -> list[Schema]:
    """Schemas without unions or references, of which a value must fit one. Each has at most one `type`."""
    found: list[Schema] = []
    waiting, visited = [schema], 0
    while waiting:
        one = waiting.pop()
        branches = (one.get(key) for key in ("anyOf", "oneOf", "type")) if isinstance(one, dict) else ()
        copies = 1 + sum(len(each) for each in branches if isinstance(each, list))
        if (visited := visited + copies * (1 + len(one) if isinstance(one, dict) else 1)) > _MAX_KEYWORDS:
            raise SchemaError("it has too many alternatives, or refers to itself without end")
        if not isinstance(one, dict):
            found += [] if one is False else [{}]
        elif "$ref" in one:
            waiting.append(_merged(one, "$ref", _referred_to(one["$ref"], root)))
        elif key := next((key for key in ("anyOf", "oneOf") if isinstance(one.get(key), list)), None):
            waiting += [_merged(one, key, each) for each in reversed(one[key])]
        elif isinstance(parts := one.get("allOf"), list) and len(parts) == 1:
            waiting.append(_merged(one, "allOf", parts[0]))
        elif isinstance(one.get("type"), list):
            waiting += [one | {"type": each} for each in reversed(one["type"])]
        elif one.get("not") != {}:  # which zod writes for "undefined"
            found.append(one)
    return found


def listed_values(schema: Schema) -> list[Any] | None:
    """The values that `const` or `enum` allows."""
    if "const" in schema:
        return [schema["const"]]
    return schema["enum"] if isinstance(schema.get("enum"), list) else None


def type_of(value: object) -> str:
    return _TYPES.get(type(value), "null")


def argument_types(parameters: Schema, name: str) -> set[str]:
    """The JSON types that an argument may have. Empty if the schema does not say."""
    try:
        wholes = alternatives(parameters, parameters)
        declared = [x["properties"].get(name) for x in wholes if isinstance(x.get("properties"), dict)]
        schemas = list(filter(None, declared)) or [each.get("additionalProperties") for each in wholes]
        options = alternatives({"anyOf": schemas}, parameters)
    except SchemaError:
        return set()
    types: set[str] = set()
    for each in options:
        if (values := listed_values(each)) is not None:
            types |= set(map(type_of, values[:_SAMPLED_VALUES]))
        elif isinstance(each.get("type"), str):
            types.add(each["type"])
        else:
            return set()
    return types


def _merged(outer: Schema, key: str, inner: object) -> object:
    if inner is False:
        return False
    rest = {name: value for name, value in outer.items() if name != key}
    return rest | inner if isinstance(inner, dict) else rest


def _referred_to(reference: object, root: Schema) -> object:
    first, *steps = str(reference).split("/")
    found: object = root if first == "#" else None
    for step in steps:
        name = unquote(step).replace("~1", "/").replace("~0", "~")
        found = found.get(name) if isinstance(found, dict) else None
    if found is None:
        raise SchemaError(f"it lacks the definition {str(reference)[:200]!r}")
    return found
