"""Arguments in a syntax close to JSON: Python's keyword arguments, or Gemma's objects."""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from paceline_verifier.dialects.calls import escaped, read_escape, to_json
from paceline_verifier.dialects.scanner import SPACES, Emit, Mismatch, Reading, Scanner
from paceline_verifier.dialects.schemas import Schema

_MAX_DEPTH = 64
_WORD, _BARE_KEY = re.compile(r"[\w.+-]*"), re.compile(r"[^:=,(){}\[\]]*")
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
_CONSTANTS = {"True": "true", "False": "false", "None": "null"} | {x: x for x in ("true", "false", "null")}


def spelled_key(key: str) -> str:
    """Bare, unless it could not be read back so."""
    return key if _BARE_KEY.fullmatch(key) and key[:1] not in "\"'" and key == key.strip() else to_json(key)


@dataclass(frozen=True)
class KeywordArguments:
    """(a=1, b="x")"""

    def read(self, scanner: Scanner, schema: Schema, write: Emit) -> Reading[None]:
        yield from scanner.expect("(")
        yield from _Translator(scanner, write).members("=", ")", 0)

    def written(self, arguments: dict[str, Any]) -> str:
        def spelled(value: object) -> str:
            return str(value) if value is None or isinstance(value, bool) else to_json(value)

        return f"({', '.join(f'{spelled_key(key)}={spelled(value)}' for key, value in arguments.items())})"


@dataclass(frozen=True)
class QuotedArguments:
    """{a:1,b:QxQ}, where Q is `quote`. Keys are bare and sorted, and a string has no escapes."""

    quote: str

    def read(self, scanner: Scanner, schema: Schema, write: Emit) -> Reading[None]:
        yield from scanner.expect("{")
        yield from _Translator(scanner, write, self.quote).members(":", "}", 0)

    def written(self, arguments: Any) -> str:
        if isinstance(arguments, dict):
            members = (f"{spelled_key(key)}:{self.written(arguments[key])}" for key in sorted(arguments))
            return f"{{{','.join(members)}}}"
        if isinstance(arguments, list):
            return f"[{','.join(map(self.written, arguments))}]"
        return self.quote + arguments + self.quote if isinstance(arguments, str) else to_json(arguments)


def read_value(scanner: Scanner, write: Emit) -> Reading[None]:
    """Translates a value in JSON's or Python's syntax as it comes."""
    return _Translator(scanner, write).value(0)


def as_json(text: str) -> str | None:
    """A whole value in JSON's or Python's syntax, or None if it is neither."""
    scanner, pieces = Scanner(text.strip(), ended=True), list[str]()
    with suppress(Mismatch):
        next(read_value(scanner, pieces.append), None)
        if scanner.at == len(scanner.text):
            return "".join(pieces)
    return None


@dataclass(frozen=True)
class _Translator:
    """Writes JSON for the values that it reads."""

    scanner: Scanner
    write: Emit
    raw_quote: str = ""

    def value(self, depth: int) -> Reading[None]:
        if depth > _MAX_DEPTH:
            raise Mismatch
        yield from self.scanner.span(SPACES)
        if (yield from self._string()):
            return
        if (yield from self.scanner.take("{")):
            yield from self.members(":", "}", depth)
        elif (yield from self.scanner.take("[")):
            yield from self._items(depth)
        elif (word := (yield from self.scanner.span(_WORD))) in _CONSTANTS or _NUMBER.fullmatch(word):
            self.write(_CONSTANTS.get(word, word))
        else:
            raise Mismatch

    def members(self, assigns: str, end: str, depth: int) -> Reading[None]:
        self.write("{")
        first = True
        while (yield from self._has_more(end, first)):
            if not (yield from self._string()):
                self.write(to_json((yield from self.scanner.span(_BARE_KEY)).strip()))
            yield from self.scanner.expect(assigns)
            self.write(": ")
            yield from self.value(depth + 1)
            first = False
        self.write("}")

    def _items(self, depth: int) -> Reading[None]:
        self.write("[")
        first = True
        while (yield from self._has_more("]", first)):
            yield from self.value(depth + 1)
            first = False
        self.write("]")

    def _has_more(self, end: str, first: bool) -> Reading[bool]:
        yield from self.scanner.span(SPACES)
        separated = first or (yield from self.scanner.take(","))
        yield from self.scanner.span(SPACES)
        if (yield from self.scanner.take(end)):
            return False
        if not separated or self.scanner.at == len(self.scanner.text):
            raise Mismatch
        self.write("" if first else ", ")
        return True

    def _string(self) -> Reading[bool]:
        """False if no string comes next."""
        if not (quote := (yield from self.scanner.take(*filter(None, (self.raw_quote, '"', "'"))))):
            return False
        self.write('"')
        ends = (quote,) if quote == self.raw_quote else (quote, "\\")
        while end := (yield from self.scanner.until(ends, lambda text: self.write(escaped(text)))):
            self.scanner.at += len(end)
            if end == quote:
                self.write('"')
                return True
            self.write((yield from read_escape(self.scanner, {"x": 2, "u": 4})))
        raise Mismatch
