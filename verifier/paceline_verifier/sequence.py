"""One choice of a request in progress. Every token, drafted or not, goes through `commit`."""

import asyncio
import time
from collections.abc import Callable
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from paceline_engine.cache.pages import PageTable
from paceline_engine.sampling.processors import LogitsProcessors
from paceline_services.errors import RequestError
from paceline_verifier.outputs.logprobs import Logprob, logprob_of
from paceline_verifier.outputs.processor import OutputProcessor
from paceline_verifier.request import Request

FinishReason = Literal["stop", "length", "tool_calls", "abort", "error"]


class Sequence:
    def __init__(
        self,
        request: Request,
        table: PageTable,
        decode: Callable[[list[int]], str],
        leader: "Sequence | None" = None,
    ) -> None:
        """`leader` is the request's first choice, which reads the prompt for the others."""
        self.request = request
        self.tenant = request.tenant
        self.table = table
        self.leader = leader
        self.tokens = list(request.prompt)
        self.processors = LogitsProcessors(
            request.penalties, request.prompt, request.end_tokens, request.grammar
        )
        self.answer = OutputProcessor(request, decode)
        self.prompt_logprobs = [Logprob(self.tokens[0], None)]
        self.arrival = self.last_token_at = time.monotonic()
        self.cached_tokens: int | None = None  # set when it first runs
        self.started = False  # whether a step has had it
        self.preempted_at = 0  # the most tokens that it had computed when it lost its pages
        self.rounds = self.drafted_tokens = self.accepted_tokens = 0
        self.finish_reason: FinishReason | None = None
        self.error: RequestError | None = None
        self.changed: asyncio.Event = leader.changed if leader else asyncio.Event()
        # Clear while the gateway believes the request to be queued, and so not to blame for a crash.
        self.announced: asyncio.Event = leader.announced if leader else asyncio.Event()
        self.announced.set()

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
        return max(0, min(self.request.max_depth, self.remaining - 1))

    @property
    def scoring(self) -> bool:
        """Whether the logits of more of the prompt's tokens are needed."""
        return self.request.prompt_logprobs is not None and len(self.prompt_logprobs) < len(
            self.request.prompt
        )

    def reuse_prefix(self) -> None:
        self.table.reuse(self.tokens[: len(self.prompt_logprobs)] if self.scoring else self.tokens)

    def score(self, start: int, logits: NDArray[np.float32]) -> None:
        """`logits` follow the prompt's tokens from `start` on."""
        done, alternatives = len(self.prompt_logprobs), self.request.prompt_logprobs or 0
        rows = zip(self.request.prompt[done:], logits[done - 1 - start :], strict=False)
        self.prompt_logprobs += [logprob_of(token, row, alternatives) for token, row in rows]

    def commit(self, token: int, source: str = "", logits: NDArray[np.float32] | None = None) -> None:
        """`source` drafted the token, if any did. `logits` are those that the model gave for its place.

        A grammar must have fetched its state after the token, unless that is an end token.
        """
        self.tokens.append(token)
        self.processors.push(token)
        grammar, wanted = self.request.grammar, self.request.logprobs
        ended = token in self.request.end_tokens or bool(grammar and grammar.ends_after(self.produced))
        logprob = None if wanted is None or logits is None else logprob_of(token, logits, wanted)
        self.answer.push(token, source, logprob, last=ended or not self.remaining)
        if ended or self.answer.stopped:
            self.finish("tool_calls" if self.answer.calls else "stop")
        elif not self.remaining:
            self.finish("length")
        self.changed.set()

    def finish(self, reason: FinishReason, error: RequestError | None = None) -> None:
        if not self.finish_reason:
            self.finish_reason, self.error = reason, error
            self.changed.set()

    def fail(self, error: RequestError) -> None:
        self.finish("error", error)
