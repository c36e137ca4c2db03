"""Writes a grammar in llguidance's Lark syntax."""

import json
import re
import time
from collections.abc import Mapping
from typing import Any

from paceline_verifier.dialects.schemas import SchemaError

ANY_TEXT = "/(?s:.*)/"
# Fixed whitespace: otherwise a model can emit it for ever, and the grammar can force no tokens as drafts.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_MAX_CHARACTERS, _MAX_SECONDS = 4 << 20, 2.0  # references can make a small schema's grammar vast


class Lark:
    """Collects definitions. Each method returns an expression to use in others."""

    def __init__(self, marker_tokens: Mapping[str, int]) -> None:
        """`marker_tokens` are the special tokens to write by id. A grammar's text never matches those."""
        self._ids = marker_tokens
        longest_first = sorted(marker_tokens, key=len, reverse=True)
        self._tokens = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._lines: list[str] = []
        self._names = self._size = 0
        self._deadline = time.thread_time() + _MAX_SECONDS

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def new_name(self, stem: str = "rule") -> str:
        self._names += 1
        return f"{stem}{self._names}"

    def define(self, name: str, body: str) -> str:
        self._size += len(body)
        if self._size > _MAX_CHARACTERS or time.thread_time() > self._deadline:
            raise SchemaError("it is too large once its references are followed")
        self._lines.append(f"{name}: {body}")
        return name

    def rule(self, *alternatives: str) -> str:
        if not alternatives:
            raise SchemaError("no value can match it")
        return self.define(self.new_name(), " | ".join(alternatives))

    def terminal(self, body: str) -> str:
        return self.define(self.new_name("TEXT"), body)

    def json(self, schema: dict[str, Any], *, lenient: bool = False) -> str:
        """With `lenient`, keywords that llguidance cannot enforce are left out."""
        options = _LAYOUT | ({"lenient": True} if lenient else {})
        return self.rule(f"%json {json.dumps(schema | {'x-guidance': options})}")

    def marker(self, text: str) -> str:
        """Exactly this text, with the model's special tokens as tokens."""
        # The lexer never backtracks, so a line break that two markers start with must be a lexeme of its own.
        pieces = filter(None, (x for line in re.split("(\n)", text) for x in self._tokens.split(line)))
        return " ".join(f"<[{self._ids[x]}]>" if x in self._ids else quoted(x) for x in pieces)

    def until(self, end: str, text: str = ANY_TEXT) -> str:
        """What the regular expression `text` matches, without `end` in it, and then `end`."""
        first = self._tokens.split(end)[0]
        # The lexer never backtracks, so text that starts the end must be in the same lexeme.
        lexeme = self.terminal(f"({text} & {without(end.strip())}) {quoted(first) if first else ''}")
        return f"{lexeme} {self.marker(end.removeprefix(first))}"


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def without(marker: str) -> str:
    """To intersect with a regular expression."""
    return f"~({ANY_TEXT} {quoted(marker)} {ANY_TEXT})"
