"""The base of the readers that split a chat's streamed text into content, reasoning and tool calls."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TypeAlias

from paceline_verifier.dialects.calls import CallReader
from paceline_verifier.dialects.dialect import AnswerFormat, Reasoning
from paceline_verifier.dialects.scanner import Mismatch, Reading, Scanner
from paceline_verifier.dialects.schemas import Schema


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Thought:
    text: str


@dataclass(frozen=True)
class PartialCall:
    """The next piece of the arguments of a call that has not ended."""

    name: str
    arguments: str


@dataclass(frozen=True)
class Call:
    name: str
    arguments: str  # a JSON object, unless the call streamed and then broke off
    whole: bool = field(default=True, compare=False)


Piece: TypeAlias = Text | Thought | PartialCall | Call


class AnswerReader:
    """A subclass implements `_read`. The pieces, once joined, do not depend on how the text was cut."""

    def __init__(self, expected: AnswerFormat) -> None:
        self._expected = expected
        self._scanner = Scanner()
        self._pieces: list[Piece] = []
        self.reasoning = expected.open_reasoning  # the one that the text so far ends in
        self._reading = self._read()

    def push(self, text: str, *, last: bool = False) -> list[Piece]:
        self._scanner.text += text
        self._scanner.ended = last
        next(self._reading, None)
        pieces, self._pieces[:] = self._pieces.copy(), []
        return pieces

    def _read(self) -> Reading[None]:
        raise NotImplementedError

    def _say(self, text: str) -> None:
        self._pieces += [Text(text)] if text else []

    def _text_until(self, ends: tuple[str, ...], kind: type[Text | Thought] = Text) -> Reading[str]:
        def emit(text: str) -> None:
            self._pieces += [kind(text)] if text else []
            self._scanner.forget()

        return (yield from self._scanner.until(ends, emit))

    def _reason(self, reasoning: Reasoning) -> Reading[None]:
        """Reads from after the opener to after the closer."""
        self.reasoning = reasoning
        yield from self._text_until((reasoning.closer,), Thought)
        yield from self._scanner.take(reasoning.closer)
        self.reasoning = None

    def _call(self, formats: Iterable[CallReader]) -> Reading[int | None]:
        """Reads a call in the first format that fits, and returns where it ends. None if there is none.

        The scanner stays after all that was tried, so that no text is read twice. The caller must emit what
        lies between.
        """
        scanner = self._scanner
        start = furthest = scanner.at
        for each in formats:
            scanner.at, call = start, _OpenCall(self._expected, scanner, self._pieces)
            try:
                yield from each.read(scanner, call)
                call.end, whole = scanner.at, True
            except Mismatch:
                furthest, whole = max(furthest, scanner.at), False
                if not (call.streams and call.arguments):
                    continue
            self._pieces.append(Call(call.name, "".join(call.arguments), whole))
            return call.end
        scanner.at = furthest
        return None


class _OpenCall:
    """A `CallOutput`."""

    def __init__(self, expected: AnswerFormat, scanner: Scanner, pieces: list[Piece]) -> None:
        self._tools, self._scanner, self._pieces = expected.tools, scanner, pieces
        self.streams = expected.streams_calls
        self.name = ""
        self.arguments: list[str] = []
        self.end = scanner.at  # of the text that the arguments so far stand for

    def begin(self, name: str) -> Schema:
        if name not in self._tools:
            raise Mismatch
        self.name = name
        return self._tools[name]

    def write(self, arguments: str) -> None:
        self.end = self._scanner.at
        if arguments:
            self.arguments.append(arguments)
            self._pieces += [PartialCall(self.name, arguments)] if self.streams else []
