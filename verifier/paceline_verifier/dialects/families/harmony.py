"""gpt-oss. Its answer is a run of messages, whose headers name a channel and perhaps a function."""

import re
from dataclasses import dataclass

from paceline_verifier.dialects.answer import AnswerReader
from paceline_verifier.dialects.calls import CallOutput, JsonArguments, NamedCall
from paceline_verifier.dialects.dialect import Dialect, Reasoning
from paceline_verifier.dialects.scanner import Reading, Scanner

_START, _CHANNEL, _CONSTRAIN, _MESSAGE, _END = (
    f"<|{name}|>" for name in ("start", "channel", "constrain", "message", "end")
)
_ANALYSIS = Reasoning(f"{_CHANNEL}analysis{_MESSAGE}", _END, sequel=f"{_START}assistant")
_RECIPIENT = re.compile(r"to=functions\.([A-Za-z0-9_.-]+)")


@dataclass(frozen=True)
class _Addressed:
    """A call whose header has been read."""

    name: str

    def read(self, scanner: Scanner, call: CallOutput) -> Reading[None]:
        yield from JsonArguments().read(scanner, call.begin(self.name), call.write)


class _Messages(AnswerReader):
    def _read(self) -> Reading[None]:
        if self.reasoning:
            yield from self._reason(_ANALYSIS)
        elif self._expected.continues:
            yield from self._text_until((_END,))
        header: list[str] = []
        while (yield from self._scanner.until((_MESSAGE,), header.append)):
            yield from self._scanner.take(_MESSAGE)
            yield from self._message("".join(header))
            header.clear()
        # A header that was cut short says nothing. Any other text is from a model that ignores the format.
        if not (rest := "".join(header)).startswith((_START, _CHANNEL, _END, " to=")):
            self._say(rest)

    def _message(self, header: str) -> Reading[None]:
        scanner, recipient = self._scanner, _RECIPIENT.search(header)
        if recipient and recipient[1] in self._expected.tools:
            start = scanner.at
            end = yield from self._call([_Addressed(recipient[1])])
            self._say(scanner.text[start if end is None else end : scanner.at])
        elif f"{_CHANNEL}analysis" in header:
            return (yield from self._reason(_ANALYSIS))
        yield from self._text_until((_END,))
        yield from scanner.take(_END)


DIALECTS = [
    Dialect(
        names=("openai",),
        opener=f"{_CHANNEL}commentary",
        call=NamedCall(" to=functions.", f" {_CONSTRAIN}json{_MESSAGE}"),
        signature="to=functions.",
        special_tokens=(_START, _CHANNEL, _CONSTRAIN, _MESSAGE, _END),
        text_header=f"{_CHANNEL}final{_MESSAGE}",
        reasoning=_ANALYSIS,
        reader=_Messages,
    )
]
