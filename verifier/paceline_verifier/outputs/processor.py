"""Turns one sequence's tokens into text, reasoning and tool calls, and buffers them for the client."""

import hashlib
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from paceline_engine.sampling.logprobs import Logprob
from paceline_services.protocol.slices import tokens_in_slice
from paceline_verifier.dialects.answer import Call, PartialCall, Piece, Text, Thought
from paceline_verifier.outputs.markup import reader_for
from paceline_verifier.outputs.text import Detokenizer, StopScanner
from paceline_verifier.request import Request

_UNREAD_SECONDS = 10.0


@dataclass
class OpenCall:
    """The arguments of a call that has not ended, from `offset` on."""

    id: str
    name: str
    offset: int
    arguments: str = ""


@dataclass
class OutputDelta:
    """A run of new tokens, with the text, logprobs and tool calls that they produced."""

    tokens: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    spans: list[tuple[str, str]] = field(default_factory=list)  # text, and the source of its token
    reasoning: str = ""
    calls: dict[str, Call] = field(default_factory=dict)  # by id
    partial: OpenCall | None = None
    since: float = field(default_factory=time.monotonic)


class OutputProcessor:
    def __init__(self, request: Request, decode: Callable[[list[int]], str]) -> None:
        self._request = request
        self._detokenizer = Detokenizer(decode, request.prompt)
        self._stops = StopScanner(request.stop)
        self._reader = reader_for(request.answer)
        self._first_space = request.drops_first_space
        self._echo = [(request.echo, "")] if request.echo else []
        # Oldest first. Each is small enough to serialise without blocking the event loop.
        self._unread: deque[OutputDelta] = deque()
        self._slice_tokens = tokens_in_slice(request.logprobs or 0)
        self._tokens = self._read_tokens = 0
        self.calls = self.reasoning_tokens = self._call_length = 0
        self._closed = False  # the closer has been forced, though a stop string may still hold it back
        self.forced: tuple[int, ...] = ()  # the next tokens, whatever the model would choose
        self.stopped = False  # by a stop string, or by the first call when parallel calls are off
        self._keep_to_budget()

    def push(self, token: int, source: str, logprob: Logprob | None, *, last: bool) -> None:
        if not self._unread or len(self._unread[-1].tokens) >= self._slice_tokens:
            self._unread.append(OutputDelta())
        request = self._request
        self._tokens += 1
        self.reasoning_tokens += bool(self._reader.reasoning)
        text = "" if token in request.end_tokens else self._detokenizer.push(token)
        if last:
            text += self._detokenizer.rest()
        if self._first_space and text:
            text, self._first_space = text.removeprefix(" "), False
        if self._tokens >= request.penalties.min_tokens:
            text = self._stops.push(text)
            self.stopped = self._stops.stopped
        for piece in self._reader.push(text + self._stops.held if last else text, last=last or self.stopped):
            self._add(piece, source, last)
        self._unread[-1].tokens.append(token)
        self._unread[-1].logprobs += [logprob] if logprob else []
        self._keep_to_budget()

    def _add(self, piece: Piece, source: str, last: bool) -> None:
        delta, request = self._unread[-1], self._request
        if request.answer.streams_calls and _must_follow(piece, delta):
            self._unread.append(delta := OutputDelta())
        if isinstance(piece, Text):
            delta.spans.append((piece.text, source))
        elif isinstance(piece, Thought):
            delta.reasoning += piece.text
        elif self.calls and not request.parallel_calls:
            return
        elif isinstance(piece, PartialCall):
            delta.partial = delta.partial or OpenCall(self._call_id(), piece.name, self._call_length)
            delta.partial.arguments += piece.arguments
            self._call_length += len(piece.arguments)
        else:
            delta.calls[self._call_id()], delta.partial, self._call_length = piece, None, 0
            self.calls += 1
            # A call that the length limit has cut short is not why the answer ends.
            self.stopped |= not request.parallel_calls and (piece.whole or not last)

    def _keep_to_budget(self) -> None:
        """Once the reasoning has used up its tokens, those of its closer come next."""
        request, reasoning = self._request, self._reader.reasoning
        spent = request.thinking_budget is not None and self.reasoning_tokens >= request.thinking_budget
        self.forced = self.forced[1:] if reasoning else ()
        self._closed &= bool(reasoning)
        # A grammar allows no closer in the middle of a character.
        if (
            reasoning
            and spent
            and not (self._closed or (request.grammar and self._detokenizer.inside_character))
        ):
            self.forced, self._closed = request.reasoning_ends[reasoning.closer], True

    @property
    def stop_string(self) -> str:
        return self._stops.found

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


def _must_follow(piece: Piece, delta: OutputDelta) -> bool:
    """Whether it needs a later delta: within one, clients take reasoning first, then text, and then calls."""
    has_calls = bool(delta.calls or delta.partial)
    return (
        has_calls
        if isinstance(piece, Text)
        else isinstance(piece, Thought) and (has_calls or bool(delta.spans))
    )
