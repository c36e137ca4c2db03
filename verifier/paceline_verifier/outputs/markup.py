"""Takes reasoning and tool calls out of a chat's text as it grows, however the text is cut."""

import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from paceline_verifier.outputs.text import start_of_partial

THINK, END_THINK = "<think>", "</think>"
CALL, END_CALL = "<tool_call>", "</tool_call>"
RESULT, END_RESULT = "<tool_response>", "</tool_response>"
# As Hermes and Qwen, Granite, Mistral and Llama 3 write them. Llama 3 also starts an answer with bare JSON.
_OPENERS = (CALL, "<|tool_call|>", "[TOOL_CALLS]", "<|python_tag|>")
MARKERS = (THINK, END_THINK, END_CALL, *_OPENERS)

_OPENER = re.compile("|".join(map(re.escape, _OPENERS)))
_TRAILER = re.compile(rf"(?:[\s,;\]]|{END_CALL})*")
_LEAD = re.compile(rf"(?:{_OPENER.pattern}|{END_CALL}|[\s,;\[\]])*")
_BETWEEN_MEMBERS = re.compile(r"[\s{}:,]*")


@dataclass(frozen=True)
class Call:
    name: str
    arguments: str  # a JSON object, as the model wrote it


@dataclass
class Parts:
    text: str = ""
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)


class Markup:
    """Each state takes what it can from `_held`, and returns whether the next state should go on.

    What only looks like a call, because it is broken, cut short or names no tool, comes out as text.
    """

    def __init__(self, tools: Collection[str], *, may_reason: bool, reasoning: bool = False) -> None:
        """`reasoning` says that the prompt has opened the reasoning already."""
        self._tools = tools
        self._state = self._reasoning if reasoning else self._start if may_reason else self._answer
        self._held = ""
        self._lead_read = 0  # how much of `_held` is known to be markers and punctuation
        self._after_call = False
        self._object = _ObjectScanner(0)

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

    def _answer(self, parts: Parts) -> bool:
        self._state = self._lead if self._tools else self._text
        return True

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
        """Where a call may start: markers, a list's punctuation, and then an object."""
        end = _end_of(_LEAD, self._held, self._lead_read)
        if self._held.startswith("{", end):
            self._object, self._state = _ObjectScanner(end), self._call
            return True
        # A "[" may be a list's, or the start of a marker.
        rests = (self._held[end:], self._held[max(0, end - 1) :])
        if any(marker.startswith(rest) for marker in (*_OPENERS, END_CALL) for rest in rests):
            self._lead_read = end - 1 if self._held.endswith("[", 0, end) else end
            return False
        self._release(parts, end)
        return True

    def _call(self, parts: Parts) -> bool:
        end = self._object.end_in(self._held)
        if end is None:
            return False
        call = _read_call(self._held[self._object.start : end])
        if call and call.name in self._tools:
            parts.calls.append(call)
            self._take(end)
            self._after_call, self._state = True, self._lead
        else:
            self._release(parts, end)
        return True

    def _release(self, parts: Parts, count: int) -> None:
        """What was held is text after all, except for the punctuation that closed the call before it."""
        text = self._take(count)
        parts.text += text[_end_of(_TRAILER, text) :] if self._after_call else text
        self._after_call, self._state = False, self._text

    def _take(self, count: int) -> str:
        taken, self._held = self._held[:count], self._held[count:]
        self._lead_read = 0
        return taken


class _ObjectScanner:
    """Finds where the braces that open at `start` close, reading each character of a growing text once."""

    def __init__(self, start: int) -> None:
        self.start = self._at = start
        self._depth = 0
        self._in_string = False

    def end_in(self, text: str) -> int | None:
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


def _read_call(text: str) -> Call | None:
    try:
        fields = json.loads(text, parse_constant=_refuse, parse_int=str.encode)
        written = dict(_members(text))
    except (ValueError, RecursionError):
        return None
    key = "arguments" if "arguments" in fields else "parameters"
    if key not in fields and fields.keys() - {"name", "id", "type"}:
        return None  # other data, which a call without arguments would lose
    if isinstance(fields.get("name"), str) and isinstance(fields.get(key, {}), dict):
        return Call(fields["name"], written.get(key, "{}"))
    return None


def _members(text: str) -> Iterator[tuple[str, str]]:
    """A valid object's keys and the text of their values. Parsing and printing would round its numbers."""
    decoder, at = json.JSONDecoder(parse_int=str), 0
    while (at := _end_of(_BETWEEN_MEMBERS, text, at)) < len(text):
        key, at = decoder.raw_decode(text, at)
        start = text.index(":", at) + 1
        start += len(text[start:]) - len(text[start:].lstrip())
        _, at = decoder.raw_decode(text, start)
        yield key, text[start:at]


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON")


def _end_of(pattern: re.Pattern[str], text: str, start: int = 0) -> int:
    found = pattern.match(text, start)
    return found.end() if found else start
