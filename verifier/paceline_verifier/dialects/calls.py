"""The two shapes of a tool call: one JSON object, or a name and then the arguments."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from paceline_verifier.dialects.scanner import SPACES, Emit, Mismatch, Reading, Scanner
from paceline_verifier.dialects.schemas import Schema

NAME = re.compile(r"[A-Za-z0-9_.-]*")
_HEX_DIGITS = re.compile("[0-9a-fA-F]*")
_BETWEEN_MEMBERS = re.compile(r"[\s{}:,]*")


class CallOutput(Protocol):
    """Takes one call from a reader."""

    streams: bool  # whether the arguments are wanted before the call is known to be sound

    def begin(self, name: str) -> Schema:
        """Returns the schema of the arguments. Raises Mismatch if no such tool was offered."""

    def write(self, arguments: str) -> None:
        """The next piece of a JSON object."""


class CallReader(Protocol):
    def read(self, scanner: Scanner, call: CallOutput) -> Reading[None]:
        """Raises Mismatch if no call in this format comes next."""


class Arguments(Protocol):
    """A way to write a call's arguments."""

    def read(self, scanner: Scanner, schema: Schema, write: Emit) -> Reading[None]:
        """Translates them to JSON as they come."""

    def written(self, arguments: dict[str, Any]) -> str: ...


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def escaped(text: str) -> str:
    """As the inside of a JSON string."""
    return to_json(text)[1:-1]


def read_escape(scanner: Scanner, digits_after: Mapping[str, int]) -> Reading[str]:
    """From after a backslash. Returns JSON for what the model means: in an unknown escape, it is text.

    `digits_after` has the letters that start a character's code, with the code's count of hex digits.
    """
    letter = yield from scanner.characters(1)
    if count := digits_after.get(letter):
        digits = yield from scanner.span(_HEX_DIGITS)
        return ("\\u" + "0" * (4 - count) if len(digits) >= count else "\\\\" + letter) + digits
    if letter in '"\\/bfnrt':
        return "\\" + letter
    return "'" if letter == "'" else escaped("\\" + letter)


@dataclass(frozen=True)
class JsonArguments:
    def read(self, scanner: Scanner, schema: Schema, write: Emit) -> Reading[None]:
        yield from scanner.span(SPACES)
        _parsed((yield from _read_object(scanner, write)))

    def written(self, arguments: dict[str, Any]) -> str:
        return to_json(arguments)


@dataclass(frozen=True)
class NamedCall:
    """`head`, the name, `after_name`, the arguments and `tail`."""

    head: str = ""
    after_name: str = ""
    arguments: Arguments = JsonArguments()
    tail: str = ""
    id_marker: str = ""  # if this follows the name, the model's own id for the call comes next

    def read(self, scanner: Scanner, call: CallOutput) -> Reading[None]:
        yield from scanner.expect(self.head)
        schema = call.begin((yield from scanner.span(NAME)))
        if self.id_marker and (yield from scanner.take(self.id_marker)):
            yield from scanner.span(NAME)
        yield from scanner.expect(self.after_name)
        yield from self.arguments.read(scanner, schema, call.write)
        yield from scanner.expect(self.tail)

    def written(self, name: str, arguments: dict[str, Any]) -> str:
        return f"{self.head}{name}{self.after_name}{self.arguments.written(arguments)}{self.tail}"


@dataclass(frozen=True)
class JsonCall:
    """{"name": ..., "arguments": {...}}. It is read with its keys in any order, and with "parameters" too."""

    key: str = "arguments"
    head = "{"

    def read(self, scanner: Scanner, call: CallOutput) -> Reading[None]:
        start = scanner.at
        if call.streams and (yield from _read_up_to_arguments(scanner, call)):
            yield from _read_object(scanner, call.write)
            yield from _read_object(scanner, len, depth=1)
            return
        scanner.at = start
        fields = _parsed(text := (yield from _read_object(scanner, len)))
        key = "arguments" if "arguments" in fields else "parameters"
        if "description" in fields:
            raise Mismatch  # it is a tool's definition
        if key not in fields and fields.keys() - {"name", "id", "type"}:
            raise Mismatch  # it has other keys, which would be lost in a call without arguments
        if not (isinstance(fields.get("name"), str) and isinstance(fields.get(key, {}), dict)):
            raise Mismatch
        call.begin(fields["name"])
        call.write(dict(_members(text)).get(key, "{}"))

    def written(self, name: str, arguments: object) -> str:
        return to_json({"name": name, self.key: arguments})


def _read_up_to_arguments(scanner: Scanner, call: CallOutput) -> Reading[bool]:
    """False unless the object starts with an offered tool's name, and then its arguments."""
    try:
        yield from scanner.expect('{\n"name"\n:\n"')
        call.begin((yield from scanner.span(NAME)))
        yield from scanner.expect('"\n,\n"')
        if not (yield from scanner.take('arguments"', 'parameters"')):
            return False
        yield from scanner.expect(":")
    except Mismatch:
        return False
    yield from scanner.span(SPACES)
    return bool((yield from scanner.peek("{")))


def _read_object(scanner: Scanner, emit: Emit, depth: int = 0) -> Reading[str]:
    """Reads to the brace that closes an object, of which `depth` levels are open. Returns what it emitted."""
    if not (depth or (yield from scanner.peek("{"))):
        raise Mismatch
    pieces: list[str] = []

    def write(text: str) -> None:
        pieces.append(text)
        emit(text)

    while found := (yield from scanner.until(('"', "{", "}"), write)):
        write((yield from scanner.characters(1)))
        if found == '"':
            yield from _read_string(scanner, write)
        depth += (found == "{") - (found == "}")
        if not depth:
            return "".join(pieces)
    raise Mismatch


def _read_string(scanner: Scanner, write: Emit) -> Reading[None]:
    """From after the opening quote. It escapes the line breaks and backslashes that the model left bare."""
    while (yield from scanner.until(('"', "\\"), lambda text: write(escaped(text)))) == "\\":
        scanner.at += 1
        write((yield from read_escape(scanner, {"u": 4})))
    write((yield from scanner.characters(1)))


def _parsed(text: str) -> Any:
    try:
        return json.loads(text, parse_constant=_refuse, parse_int=str.encode)
    except (ValueError, RecursionError):
        raise Mismatch from None


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON")


def _members(text: str) -> Iterator[tuple[str, str]]:
    """A valid object's keys, each with its value's source text. Serialising again would round numbers."""
    decoder, at = json.JSONDecoder(parse_int=str), 0
    while (at := _end_of(_BETWEEN_MEMBERS, text, at)) < len(text):
        key, at = decoder.raw_decode(text, at)
        start = _end_of(SPACES, text, text.index(":", at) + 1)
        try:
            _, at = decoder.raw_decode(text, start)
        except RecursionError:
            raise Mismatch from None
        yield key, text[start:at]


def _end_of(run: re.Pattern[str], text: str, start: int) -> int:
    return found.end() if (found := run.match(text, start)) else start
