"""Arguments that each stand between tags, as in XML. A string is written as it is, and the rest as JSON."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from paceline_verifier.dialects.calls import escaped, to_json
from paceline_verifier.dialects.literals import as_json, read_value
from paceline_verifier.dialects.scanner import SPACES, Emit, Mismatch, Reading, Scanner
from paceline_verifier.dialects.schemas import Schema, argument_types

_TYPES_BY_START = {"{": {"object"}, "[": {"array"}, "t": {"boolean"}, "f": {"boolean"}, "n": {"null"}}
_CONTAINERS = {"object", "array"}
_OPENERS, _STRAY_CLOSERS = re.compile(r"[\s{\[]*"), re.compile(r"[\s}\]]*")


@dataclass(frozen=True, kw_only=True)
class TaggedArguments:
    """For each argument: `before_key`, the key, `after_key`, the value, `after_value` and `between`."""

    before_key: str
    after_key: str
    after_value: str
    between: str = ""
    end: str  # follows the last argument
    # In place of `after_key` for a value that is no string. Without it, only the schema tells "1" from 1.
    after_json_key: str = ""

    def read(self, scanner: Scanner, schema: Schema, write: Emit) -> Reading[None]:
        key_end, _, value_start = self.after_key.partition("\n")
        separator = "{"
        yield from scanner.span(SPACES)
        while (yield from scanner.take(self.before_key)):
            key, found = yield from scanner.before(*filter(None, (key_end, self.after_json_key)))
            yield from scanner.expect(value_start)
            if self.after_key.endswith("\n"):
                yield from scanner.take("\n")
            write(f"{separator}{to_json(key)}: ")
            if self.after_json_key:
                yield from self._value(scanner, {"string"} if found == key_end else _CONTAINERS, write)
            else:
                yield from self._value(scanner, argument_types(schema, key), write)
            separator = ", "
            yield from scanner.span(SPACES)
        yield from scanner.expect(self.end)
        write("{}" if separator == "{" else "}")

    def written(self, arguments: dict[str, Any]) -> str:
        def member(key: str, value: object) -> str:
            text = self.after_key + value if isinstance(value, str) else self.before_json + to_json(value)
            return f"{self.before_key}{key}{text}{self.after_value}{self.between}"

        return "".join(member(*each) for each in arguments.items()) + self.end

    @property
    def before_json(self) -> str:
        return self.after_json_key or self.after_key

    def _value(self, scanner: Scanner, types: set[str], write: Emit) -> Reading[None]:
        """A value streams if the schema says whether it is a string. Otherwise it waits for its end."""
        ends = self.after_value, self.after_value.lstrip()
        nulls = [word + end for word in ("null", "None") for end in ends]
        if types == {"string"} or (types == {"string", "null"} and not (yield from scanner.peek(*nulls))):
            write('"')
            if not (end := (yield from scanner.until(ends, lambda text: write(escaped(text))))):
                raise Mismatch
            scanner.at += len(end)
            write('"')
        elif types & _CONTAINERS and "string" not in types and (yield from _starts_as_json(scanner)):
            yield from read_value(scanner, write)
            yield from scanner.span(_STRAY_CLOSERS)
            yield from scanner.expect(self.after_value)
        else:
            write(_typed((yield from scanner.before(*ends))[0], types))


def _starts_as_json(scanner: Scanner) -> Reading[bool]:
    """Whether a quote follows the opening brackets. Other values, like [a, b], may be no JSON."""
    openers = yield from scanner.span(_OPENERS)
    quote = yield from scanner.peek('"')
    scanner.at -= len(openers)
    return bool(openers.strip() and quote)


def _typed(text: str, types: Collection[str]) -> str:
    value = as_json(text)
    if value is None or value.startswith('"'):
        return to_json(text)
    numbers = {"number", "integer"} if value.lstrip("-").isdecimal() else {"number"}
    fits = _TYPES_BY_START.get(value[0], numbers).intersection(types)
    return value if fits or "string" not in types else to_json(text)
