"""What a tool dialect consists of, and the JSON calls that most dialects share."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

_BETWEEN_MEMBERS = re.compile(r"[\s{}:,]*")


@dataclass(frozen=True)
class Call:
    name: str
    arguments: str  # a JSON object, as the model wrote it


class CallReader(Protocol):
    """Reads one call. Each call gets a new reader."""

    def end_in(self, text: str, start: int) -> int | None:
        """Where the call at `text[start:]` ends. After None, it is asked again when `text` has grown."""

    def parse(self, text: str) -> Call | None:
        """None if the complete text is not a valid call."""


class JsonCallReader:
    """Reads {"name": ..., "arguments": {...}}, scanning each character of a growing text only once."""

    def __init__(self) -> None:
        self._at = self._depth = 0
        self._in_string = False

    def end_in(self, text: str, start: int) -> int | None:
        self._at = max(self._at, start)
        while self._at < len(text):
            character = text[self._at]
            self._at += 2 if self._in_string and character == "\\" else 1
            if character == '"':
                self._in_string = not self._in_string
            elif not self._in_string and character in "{}":
                self._depth += 1 if character == "{" else -1
                if not self._depth:
                    return self._at
        return None

    def parse(self, text: str) -> Call | None:
        try:
            fields = json.loads(text, parse_constant=_refuse, parse_int=str.encode)
            written = dict(_members(text))
        except (ValueError, RecursionError):
            return None
        key = "arguments" if "arguments" in fields else "parameters"
        if key not in fields and fields.keys() - {"name", "id", "type"}:
            return None  # it has other keys, which would be lost if it were read as a call without arguments
        if isinstance(fields.get("name"), str) and isinstance(fields.get(key, {}), dict):
            return Call(fields["name"], written.get(key, "{}"))
        return None


@dataclass(frozen=True)
class Dialect:
    """How a family of models writes tool calls: `opener`, one or more calls, and `closer` if it has one."""

    opener: str
    closer: str = ""
    call_prefix: str = "{"  # how each call starts; dialects with the same prefix need the same reader
    reader: Callable[[], CallReader] = JsonCallReader


def _members(text: str) -> Iterator[tuple[str, str]]:
    """A valid object's keys, each with its value's source text. Serialising again would round numbers."""
    decoder, at = json.JSONDecoder(parse_int=str), 0
    while (at := match_end(_BETWEEN_MEMBERS, text, at)) < len(text):
        key, at = decoder.raw_decode(text, at)
        start = text.index(":", at) + 1
        start += len(text[start:]) - len(text[start:].lstrip())
        _, at = decoder.raw_decode(text, start)
        yield key, text[start:at]


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON")


def match_end(pattern: re.Pattern[str], text: str, start: int = 0) -> int:
    found = pattern.match(text, start)
    return found.end() if found else start
