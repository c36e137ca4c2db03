"""Reads a text that arrives in pieces, with results that do not depend on where it was cut.

Each method is a generator that yields while it needs more text. So a reader is written as if it had the
whole text, with `yield from` before each call.
"""

import re
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeAlias, TypeVar

T = TypeVar("T")

Reading: TypeAlias = Generator[None, None, T]
Emit: TypeAlias = Callable[[str], object]

SPACES = re.compile(r"\s*")


class Mismatch(Exception):
    """The text is not in the format that was being read, or ends too early."""


class Scanner:
    def __init__(self, text: str = "", *, ended: bool = False) -> None:
        self.text = text
        self.at = 0
        self.ended = ended

    def forget(self) -> None:
        """Drops the text that has been read."""
        self.text, self.at = self.text[self.at :], 0

    def peek(self, *literals: str) -> Reading[str]:
        """The first of these that comes next, or "" if none does."""
        for literal in literals:
            while not self.ended and len(self.text) - self.at < len(literal):
                if not literal.startswith(self.text[self.at :]):
                    break
                yield
            if self.text.startswith(literal, self.at):
                return literal
        return ""

    def take(self, *literals: str) -> Reading[str]:
        found = yield from self.peek(*literals)
        self.at += len(found)
        return found

    def characters(self, count: int) -> Reading[str]:
        while len(self.text) - self.at < count:
            if self.ended:
                raise Mismatch
            yield
        self.at += count
        return self.text[self.at - count : self.at]

    def span(self, run: re.Pattern[str]) -> Reading[str]:
        """`run` is a class of characters with a star."""
        start = self.at
        while True:
            self.at = found.end() if (found := run.match(self.text, self.at)) else self.at
            if self.ended or self.at < len(self.text):
                return self.text[start : self.at]
            yield

    def expect(self, marker: str) -> Reading[None]:
        """Takes each line of `marker`, after any spaces: models are careless with line breaks."""
        for line in filter(None, map(str.strip, marker.split("\n"))):
            yield from self.span(SPACES)
            if not (yield from self.take(line)):
                raise Mismatch

    def until(self, ends: tuple[str, ...], emit: Emit) -> Reading[str]:
        """Emits the text before the first of `ends`. Returns that end, unread, or "" if the text has none."""
        pattern, prefixes, longest = _search_for(ends)
        while True:
            text, start = self.text, self.at
            last = () if self.ended else range(max(start, len(text) - longest + 1), len(text))
            safe = next((at for at in last if text[at:] in prefixes), len(text))
            found = pattern.search(text, start)
            end = found[0] if found and found.start() < safe else ""
            self.at = found.start() if found and end else safe
            emit(text[start : self.at])
            if end or self.ended:
                return end
            yield

    def before(self, *ends: str) -> Reading[tuple[str, str]]:
        """The text before the first of `ends`, and that end. Takes both."""
        pieces: list[str] = []
        if not (end := (yield from self.until(ends, pieces.append))):
            raise Mismatch
        self.at += len(end)
        return "".join(pieces), end


@lru_cache(maxsize=256)
def _search_for(ends: tuple[str, ...]) -> tuple[re.Pattern[str], frozenset[str], int]:
    """A pattern that finds them, their proper prefixes, and the greatest length."""
    longest_first = sorted(ends, key=len, reverse=True)
    prefixes = frozenset(end[:length] for end in ends for length in range(1, len(end)))
    pattern = re.compile("|".join(map(re.escape, longest_first)) or r"\A(?!)")
    return pattern, prefixes, max(map(len, ends), default=0)
