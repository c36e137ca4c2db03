"""Turns one sequence's tokens into text, reasoning and tool calls, and buffers them for the client."""

import hashlib
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from paceline_services.protocol.limits import tokens_in_slice
from paceline_verifier.outputs.logprobs import Logprob
from paceline_verifier.outputs.markup import Markup
from paceline_verifier.outputs.text import Detokenizer, StopScanner
from paceline_verifier.outputs.tool_calls import Call
from paceline_verifier.request import Request

_UNREAD_SECONDS = 10.0


@dataclass
class OutputDelta:
    """A run of new tokens, with the text, logprobs and tool calls that they produced."""

    tokens: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    spans: list[tuple[str, str]] = field(default_factory=list)  # text, and the source of its token
    reasoning: str = ""
    calls: dict[str, Call] = field(default_factory=dict)  # by id
    since: float = field(default_factory=time.monotonic)


class OutputProcessor:
    def __init__(self, request: Request, decode: Callable[[list[int]], str]) -> None:
        self._request = request
        self._detokenizer = Detokenizer(decode, request.prompt)
        self._stops = StopScanner(request.stop)
        self._markup = Markup(
            request.tools, may_reason=request.may_reason, reasoning=request.reasoning_is_open
        )
        self._echo = [(request.echo, "")] if request.echo else []
        # Oldest first. Each is small enough to serialise without blocking the event loop.
        self._unread: deque[OutputDelta] = deque()
        self._slice_tokens = tokens_in_slice(request.logprobs or 0)
        self._tokens = self._read_tokens = 0
        self.calls = 0
        self.stopped = False  # by a stop string, or by the first call when parallel calls are off

    def push(self, token: int, source: str, logprob: Logprob | None, *, last: bool) -> None:
        if not self._unread or len(self._unread[-1].tokens) >= self._slice_tokens:
            self._unread.append(OutputDelta())
        request, delta = self._request, self._unread[-1]
        self._tokens += 1
        text = "" if token in request.end_tokens else self._detokenizer.push(token)
        if last:
            text += self._detokenizer.rest()
        if self._tokens >= request.penalties.min_tokens:
            text = self._stops.push(text)
            self.stopped = self._stops.stopped
        parts = self._markup.push(text + self._stops.held if last else text, last=last or self.stopped)
        delta.tokens.append(token)
        delta.logprobs += [logprob] if logprob else []
        delta.spans += [(parts.text, source)] if parts.text else []
        delta.reasoning += parts.reasoning
        for call in parts.calls if request.parallel_calls else parts.calls[:1]:
            delta.calls[self._call_id()] = call
            self.calls += 1
            self.stopped |= not request.parallel_calls

    @property
    def unread(self) -> bool:
        return bool(self._unread)

    @property
    def neglected(self) -> bool:
        """Whether the client reads too slowly: the backlog is over its limit, and its oldest part stale."""
        too_much = self._tokens - self._read_tokens > self._request.max_unread
        return too_much and time.monotonic() - self._unread[0].since > _UNREAD_SECONDS

    def read_slice(self) -> OutputDelta:
        """The oldest unread delta. Tokens that arrive between reads share one, up to a size limit."""
        delta = self._unread.popleft() if self._unread else OutputDelta()
        delta.spans[:0], self._echo = self._echo, []
        self._read_tokens += len(delta.tokens)
        return delta

    def read(self) -> OutputDelta:
        """All unread deltas, merged into one."""
        delta = self.read_slice()
        while self._unread:
            more = self.read_slice()
            delta.tokens += more.tokens
            delta.logprobs += more.logprobs
            delta.spans += more.spans
            delta.reasoning += more.reasoning
            delta.calls |= more.calls
        return delta

    def _call_id(self) -> str:
        """Deterministic, so that failover keeps it. Mistral's templates require nine letters or digits."""
        return hashlib.sha256(f"{self._request.sampling.key} {self.calls}".encode()).hexdigest()[:9]
