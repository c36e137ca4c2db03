"""Splits a chat's streamed text into content, reasoning and tool calls, regardless of chunking."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field

from paceline_verifier.outputs.dialects import DIALECTS
from paceline_verifier.outputs.text import start_of_partial
from paceline_verifier.outputs.tool_calls import Call, CallReader, match_end

THINK, END_THINK = "<think>", "</think>"
# Every dialect is recognised for every model. A call that starts the answer needs no opener.
_OPENERS = sorted({each.opener for each in DIALECTS})
_CLOSERS = sorted({each.closer for each in DIALECTS if each.closer})
_READERS = {each.call_prefix: each.reader for each in DIALECTS}
MARKERS = (THINK, END_THINK, *_CLOSERS, *_OPENERS)

_OPENER = re.compile("|".join(map(re.escape, _OPENERS)))
_CLOSER = "|".join(map(re.escape, _CLOSERS))
_TRAILER = re.compile(rf"(?:{_CLOSER}|[\s,;\]])*")
_LEAD = re.compile(rf"(?:{_OPENER.pattern}|{_CLOSER}|[\s,;\[\]])*")


@dataclass
class Parts:
    text: str = ""
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)


class Markup:
    """A state machine. Each state consumes what it can of `_held`, and returns False when it needs more text.

    A call that is malformed, is cut short or names no offered tool comes out as plain text.
    """

    def __init__(self, tools: Collection[str], *, may_reason: bool, reasoning: bool = False) -> None:
        """`reasoning` is true if the prompt already ends in <think>."""
        self._tools = tools
        self._answer = self._lead if tools else self._text  # the first state after any reasoning
        self._state = self._reasoning if reasoning else self._start if may_reason else self._answer
        self._held = ""
        self._lead_read = 0  # how much of `_held` is known to be markers and punctuation
        self._after_call = False
        self._reader: CallReader  # of the call that starts at `_lead_read`

    def push(self, text: str, *, last: bool = False) -> Parts:
        parts = Parts()
        self._held += text
        while self._state(parts):
            pass
        if last and self._state == self._reasoning:
            parts.reasoning += self._take(len(self._held))
        elif last:
            self._release(parts, len(self._held))
        return parts

    def _start(self, parts: Parts) -> bool:
        start = self._held.lstrip()
        if start.startswith(THINK):
            self._held, self._state = start.removeprefix(THINK), self._reasoning
        elif THINK.startswith(start):
            return False
        else:
            self._state = self._answer
        return True

    def _reasoning(self, parts: Parts) -> bool:
        end = self._held.find(END_THINK)
        parts.reasoning += self._take(end if end >= 0 else start_of_partial(self._held, END_THINK))
        if end >= 0:
            self._held, self._state = self._held.removeprefix(END_THINK), self._gap
        return end >= 0

    def _gap(self, parts: Parts) -> bool:
        self._held = self._held.lstrip()
        if self._held:
            self._state = self._answer
        return bool(self._held)

    def _text(self, parts: Parts) -> bool:
        openers = _OPENERS if self._tools else ()
        if openers and (found := _OPENER.search(self._held)):
            parts.text += self._take(found.start())
            self._state = self._lead
            return True
        partial = (start_of_partial(self._held, opener) for opener in openers)
        parts.text += self._take(min(partial, default=len(self._held)))
        return False

    def _lead(self, parts: Parts) -> bool:
        """Skips markers and a list's punctuation, up to where a call may start."""
        end = match_end(_LEAD, self._held, self._lead_read)
        for prefix, reader in _READERS.items():
            if self._held.startswith(prefix, end):
                self._lead_read, self._reader, self._state = end, reader(), self._call
                return True
        # Wait if the rest could grow into a marker or a call. A final "[" may open a list or a marker.
        rests = (self._held[end:], self._held[max(0, end - 1) :])
        if any(marker.startswith(rest) for marker in (*_OPENERS, *_CLOSERS, *_READERS) for rest in rests):
            self._lead_read = end - 1 if self._held.endswith("[", 0, end) else end
            return False
        self._release(parts, end)
        return True

    def _call(self, parts: Parts) -> bool:
        end = self._reader.end_in(self._held, self._lead_read)
        if end is None:
            return False
        call = self._reader.parse(self._held[self._lead_read : end])
        if call and call.name in self._tools:
            parts.calls.append(call)
            self._take(end)
            self._after_call, self._state = True, self._lead
        else:
            self._release(parts, end)
        return True

    def _release(self, parts: Parts, count: int) -> None:
        """Emits held text that was not a call, without the punctuation that closed the previous call."""
        text = self._take(count)
        parts.text += text[match_end(_TRAILER, text) :] if self._after_call else text
        self._after_call, self._state = False, self._text

    def _take(self, count: int) -> str:
        taken, self._held = self._held[:count], self._held[count:]
        self._lead_read = 0
        return taken
