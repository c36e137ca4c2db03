"""Seeded damage to valid inputs. FUZZ_CASES sets how many each test tries, and a failure names its seed."""

import copy
import json
import math
import os
import random
from collections import Counter

from google.protobuf.descriptor import FieldDescriptor as Field

CASES = int(os.environ.get("FUZZ_CASES", "400"))

_INTEGERS = [
    0,
    1,
    -1,
    2,
    3,
    9,
    10,
    20,
    21,
    128,
    129,
    511,
    512,
    2**31 - 1,
    -(2**31),
    2**32 - 1,
    2**63 - 1,
    2**64,
]
_FLOATS = [0.0, -0.0, 1.0, 0.5, -1.0, 2.0, 100.0, 5e-324, 1e-40, 1e39, 1e308, math.inf, -math.inf, math.nan]
_PIECES = [
    *' \n\0\\"{}[]()|*+?^$/,:.-0a\x7f',
    *("삼", "🙂", "\u2028", "\ufeff", "\\ud800", "\\u0000", "NaN", "1e999", "9" * 5000, "[" * 2000, "{0,99}"),
    *("null", "true", "{}", "{{ 1 }}", "%json", "<s>", "</s>", "user", "tool", "function", "lookup", "text"),
    *("object", "array", "string", "integer", "#", "#/$defs/a"),
]
_KEYS = [
    "type",
    "$ref",
    "enum",
    "const",
    "anyOf",
    "allOf",
    "items",
    "pattern",
    "format",
    "minimum",
    "maxLength",
]
_KEYS += ["multipleOf", "required", "properties", "x-guidance", "name", "arguments", "messages", "self", "7"]


def fuzz(attempt):
    """Calls `attempt(dice)` for each seed, and counts what it returns."""
    outcomes = Counter()
    for seed in range(CASES):
        try:
            outcomes[attempt(random.Random(seed))] += 1
        except BaseException as error:
            error.add_note(f"seed {seed}")
            raise
    return outcomes


def mutated_text(dice, text=""):
    if text.startswith("{") and dice.random() < 0.7:
        try:
            return json.dumps(mutated_json(dice, json.loads(text)))
        except (ValueError, RecursionError):
            pass
    start = dice.randint(0, len(text))
    end = dice.choice([start, dice.randint(start, len(text))])
    return text[:start] + "".join(dice.choices(_PIECES, k=dice.randint(0, 3))) + text[end:]


def mutated_json(dice, value):
    """A copy with one place changed."""
    if isinstance(value, dict | list) and value and dice.random() < 0.9:
        value = copy.copy(value)
        key = dice.choice([*value] if isinstance(value, dict) else range(len(value)))
        if (kind := dice.random()) < 0.1:
            del value[key]
        elif kind < 0.25 and isinstance(value, dict):
            value[dice.choice(_KEYS)] = _any_json(dice)
        else:
            value[key] = mutated_json(dice, value[key])
        return value
    return mutated_text(dice, value) if isinstance(value, str) and dice.random() < 0.6 else _any_json(dice)


def mutate_message(dice, message):
    """Changes one field of a protobuf message, set or not, at any depth."""
    set_fields = [field for field, _ in message.ListFields()]
    field = dice.choice(set_fields if set_fields and dice.random() < 0.7 else list(message.DESCRIPTOR.fields))
    value, inner = getattr(message, field.name), field.message_type
    try:
        if dice.random() < 0.1:
            message.ClearField(field.name)
        elif inner and inner.GetOptions().map_entry:
            value[_scalar(dice, inner.fields[0])] = _scalar(dice, inner.fields[1])
        elif inner and field.is_repeated:
            mutate_message(dice, dice.choice(value) if value and dice.random() < 0.8 else value.add())
        elif inner:
            mutate_message(dice, value)
        elif field.is_repeated and value and dice.random() < 0.7:
            value[dice.randrange(len(value))] = _scalar(dice, field)
        elif field.is_repeated:
            value.append(_scalar(dice, field))
        else:
            setattr(message, field.name, _scalar(dice, field, value))
    except ValueError:  # the wire could not carry this value
        mutate_message(dice, message)


def _scalar(dice, field, old=""):
    if field.type == Field.TYPE_STRING:
        return mutated_text(dice, old)
    if field.type == Field.TYPE_BOOL:
        return dice.random() < 0.5
    return dice.choice(_FLOATS if field.type in (Field.TYPE_FLOAT, Field.TYPE_DOUBLE) else _INTEGERS)


def _any_json(dice):
    scalar = dice.choice(
        [None, True, dice.choice(_INTEGERS), dice.choice(_FLOATS), mutated_text(dice), "\ud800"]
    )
    return dice.choice([scalar, scalar, scalar, [], {}, [scalar], [[scalar]], {dice.choice(_KEYS): scalar}])
