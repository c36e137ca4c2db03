"""What a client reads of one sequence: its tokens as text, reasoning and tool calls."""

import hashlib
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from paceline_verifier.logprobs import Logprob
from paceline_verifier.markup import Call, Markup
from paceline_verifier.request import Request
from paceline_verifier.text import Detokenizer, StopScanner

_UNREAD_SECONDS = 10.0


@dataclass
class News:
    """What has come since the last read."""

    tokens: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    spans: list[tuple[str, str]] = field(default_factory=list)  # text, and the source of its token
    reasoning: str = ""
    calls: dict[str, Call] = field(default_factory=dict)  # by id


class Answer:
    def __init__(self, request: Request, decode: Callable[[list[int]], str]) -> None:
        self._request = request
        self._detokenizer = Detokenizer(decode, request.prompt)
        self._stops = StopScanner(request.stop)
        self._markup = Markup(
            request.tools, may_reason=request.may_reason, reasoning=request.reasoning_is_open
        )
        self._news = News(spans=[(request.echo, "")] if request.echo else [])
        self._tokens = 0
        self._unread_since = 0.0
        self.calls = 0
        self.stopped = False  # by a stop string, or by the only call that is allowed

    def push(self, token: int, source: str, logprob: Logprob | None, *, last: bool) -> None:
        request, news = self._request, self._news
        self._tokens += 1
        text = "" if token in request.end_tokens else self._detokenizer.push(token)
        if last:
            text += self._detokenizer.rest()
        if self._tokens >= request.penalties.min_tokens:
            text = self._stops.push(text)
            self.stopped = self._stops.stopped
        parts = self._markup.push(text + self._stops.held if last else text, last=last or self.stopped)
        if not news.tokens:
            self._unread_since = time.monotonic()
        news.tokens.append(token)
        news.logprobs += [logprob] if logprob else []
        news.spans += [(parts.text, source)] if parts.text else []
        news.reasoning += parts.reasoning
        for call in parts.calls if request.parallel_calls else parts.calls[:1]:
            news.calls[self._call_id()] = call
            self.calls += 1
            self.stopped |= not request.parallel_calls

    @property
    def unread(self) -> bool:
        return bool(self._news.tokens)

    @property
    def neglected(self) -> bool:
        """Whether more has piled up than a reader may leave, and not just for a moment."""
        too_much = len(self._news.tokens) > self._request.max_unread
        return too_much and time.monotonic() - self._unread_since > _UNREAD_SECONDS

    def read(self) -> News:
        """A slow reader just gets more at a time."""
        news, self._news = self._news, News()
        return news

    def _call_id(self) -> str:
        """The same on every verifier. Mistral's templates insist on nine letters or digits."""
        return hashlib.sha256(f"{self._request.sampling.key} {self.calls}".encode()).hexdigest()[:9]
