"""Finds reasoning and tool calls among an answer's text, in any of the common dialects."""

import re
from collections.abc import Iterable

from paceline_verifier.dialects.answer import AnswerReader
from paceline_verifier.dialects.calls import CallReader, JsonCall, NamedCall
from paceline_verifier.dialects.dialect import AnswerFormat, Dialect
from paceline_verifier.dialects.families.hermes import END_CALL
from paceline_verifier.dialects.registry import COMMON, REASONINGS
from paceline_verifier.dialects.scanner import SPACES, Reading

BARE_CALL = '{"name": "'  # how a call without an opener starts under a grammar
_PUNCTUATION = re.compile(r"[\s,;\]]*")
_REASONINGS = {each.opener: each for each in REASONINGS}


def reader_for(expected: AnswerFormat) -> AnswerReader:
    return ((expected.dialect and expected.dialect.reader) or Markup)(expected)


class Markup(AnswerReader):
    """A call that names no offered tool comes out as text. So does one that is malformed or cut short,
    unless its arguments have begun to stream."""

    def _read(self) -> Reading[None]:
        expected, scanner = self._expected, self._scanner
        if expected.may_reason and not self.reasoning:
            yield from scanner.span(SPACES)
            self.reasoning = _REASONINGS.get((yield from scanner.take(*_REASONINGS)))
            scanner.at = scanner.at if self.reasoning else 0
        if self.reasoning:
            yield from self._reason(self.reasoning)
            yield from scanner.span(SPACES)

        own = [expected.dialect] if expected.dialect else []
        dialects = (own if expected.enforced else own + COMMON) if expected.tools else []
        # A call that starts the answer needs no opener.
        if dialects and (not expected.enforced or (yield from self._bare_call_follows())):
            yield from self._calls(dialects)
        heads = (each.call.head for each in dialects if each.opener_is_optional and not expected.enforced)
        triggers = _longest_first([*(each.opener for each in dialects if not each.only_first), *heads])
        while (yield from self._text_until(triggers)):
            yield from self._calls(dialects)

    def _bare_call_follows(self) -> Reading[bool]:
        start = self._scanner.at
        yield from self._scanner.span(SPACES)
        found = yield from self._scanner.peek(BARE_CALL)
        self._scanner.at = start
        return bool(found)

    def _calls(self, dialects: list[Dialect]) -> Reading[None]:
        """Reads a run of calls. What follows the last one is text, but for the punctuation that closes it."""
        scanner, openers = self._scanner, _longest_first(each.opener for each in dialects)
        opener, start, after_call = "", scanner.at, False
        closers: tuple[str, ...] = (END_CALL,)
        while True:
            skipped = yield from scanner.span(_PUNCTUATION)
            marker = yield from scanner.take(*openers, *closers, "[")
            if after_call and start == scanner.at - len(skipped + marker):
                start = scanner.at if marker in closers else start + len(skipped)
            if marker in openers:
                opener = marker
                closers = _longest_first([END_CALL, *(x.closer for x in dialects if x.opener == opener)])
            elif marker in closers:
                opener, closers = "", (END_CALL,)
            if marker:
                continue
            if (end := (yield from self._call(_formats(dialects, opener)))) is None:
                return self._say(scanner.text[start : scanner.at])
            if end < scanner.at:  # the call broke off, and this much was read after it
                closing = "|".join([r"[\s,;\]]", *map(re.escape, closers)])
                return self._say(re.sub(f"^(?:{closing})+", "", scanner.text[end : scanner.at]))
            start, after_call = end, True


def _formats(dialects: list[Dialect], opener: str) -> list[CallReader]:
    """Those that a call may have after this opener, or after none."""
    named = (each for each in dialects if isinstance(each.call, NamedCall))
    return [JsonCall(), *dict.fromkeys(x.call for x in named if x.opener == opener or x.opener_is_optional)]


def _longest_first(markers: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(set(markers) - {""}, key=lambda marker: (-len(marker), marker)))
