"""A request in progress. Every token, drafted or not, goes through `commit`."""

import asyncio
import time
from collections.abc import Callable
from typing import Literal

from paceline_engine.pages import PageTable
from paceline_services.errors import RequestError
from paceline_verifier.request import Request
from paceline_verifier.text import Detokenizer, StopScanner


class Sequence:
    def __init__(self, request: Request, table: PageTable, decode: Callable[[list[int]], str]) -> None:
        self.request = request
        self.table = table
        self.tokens = list(request.prompt)
        self.arrival = self.last_token_at = time.monotonic()
        self.cached_tokens: int | None = None  # set when it first runs
        self.rounds = self.drafted_tokens = self.accepted_tokens = 0
        self.finish_reason: Literal["stop", "length", "abort", "error"] | None = None
        self.error: RequestError | None = None
        self.changed = asyncio.Event()
        self._detokenizer = Detokenizer(decode, request.prompt)
        self._stops = StopScanner(request.stop)
        self._unread_text = ""
        self._read_tokens = len(self.tokens)

    @property
    def produced(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def remaining(self) -> int:
        return self.request.max_tokens - self.produced

    @property
    def uncached(self) -> int:
        return len(self.tokens) - self.table.cached

    @property
    def max_depth(self) -> int:
        """A round adds one token beyond its accepted drafts."""
        return min(self.request.max_depth, self.remaining - 1)

    def commit(self, token: int) -> None:
        self.tokens.append(token)
        at_eos = token in self.request.eos
        text = "" if at_eos else self._detokenizer.push(token)
        if at_eos or not self.remaining:
            text += self._detokenizer.rest()
        self._unread_text += self._stops.push(text)
        if at_eos or self._stops.stopped or not self.remaining:
            self._unread_text += self._stops.held
            self.finish_reason = "stop" if at_eos or self._stops.stopped else "length"
        self.changed.set()

    def fail(self, error: RequestError) -> None:
        if not self.finish_reason:
            self.finish_reason, self.error = "error", error
            self.changed.set()

    def read(self) -> tuple[list[int], str]:
        """The tokens and text since the last read. A slow reader just gets more at a time."""
        news = self.tokens[self._read_tokens :], self._unread_text
        self._read_tokens, self._unread_text = len(self.tokens), ""
        self.changed.clear()
        return news
