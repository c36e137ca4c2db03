"""One choice of a request in progress. Every token, drafted or not, goes through `commit`."""

import asyncio
import time
from typing import Literal

from paceline_engine.cache.pages import PageTable
from paceline_engine.drafting.ngram import NgramMatcher
from paceline_engine.sampling.logprobs import Logprob
from paceline_engine.sampling.processors import LogitsProcessors
from paceline_verifier.failure import Cause, Failure
from paceline_verifier.outputs.processor import OutputProcessor
from paceline_verifier.request import Request

FinishReason = Literal["stop", "length", "tool_calls", "abort", "error"]


class Sequence:
    def __init__(
        self,
        request: Request,
        table: PageTable,
        output: OutputProcessor,
        leader: "Sequence | None" = None,
    ) -> None:
        """`leader` is the request's first choice, which prefills the prompt for the others."""
        self.request = request
        self.tenant = request.tenant
        self.table = table
        self.leader = leader
        self.tokens = list(request.prompt)
        self.processors = LogitsProcessors(
            request.penalties, request.prompt, request.end_tokens, request.grammar
        )
        self.output = output
        self.lookup: NgramMatcher | None = None  # set by prompt lookup, so that other sources can defer to it
        self.prompt_logprobs = [Logprob(self.tokens[0], None)]
        self.arrival = self.last_token_at = time.monotonic()
        self.cached_tokens: int | None = None  # set when it first runs
        self.started = False  # whether a step has had it
        self.preempted_at = 0  # the most tokens that it had computed when it lost its pages
        self.suspected_until = 0  # it runs alone up to this many tokens, because a step that had it failed
        self.rounds = self.drafted_tokens = self.accepted_tokens = 0
        self.finish_reason: FinishReason | None = None
        self.failure: Failure | None = None
        self.changed: asyncio.Event = leader.changed if leader else asyncio.Event()
        # Cleared while the gateway believes that the request is queued. It does not blame those for a crash.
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
    def decoding(self) -> bool:
        return bool(self.produced) and self.uncached == 1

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

    def commit(self, token: int, source: str = "", logprob: Logprob | None = None) -> None:
        """`source` drafted the token, if any did.

        A grammar must have fetched its state after the token, unless that is an end token.
        """
        self.tokens.append(token)
        self.processors.push(token)
        grammar = self.request.grammar
        ended = token in self.request.end_tokens or bool(grammar and grammar.ends_after(self.produced))
        self.output.push(token, source, logprob, last=ended or not self.remaining)
        if ended or self.output.stopped:
            self.finish("tool_calls" if self.output.calls else "stop")
        elif not self.remaining:
            self.finish("length")
        self.changed.set()

    def finish(self, reason: FinishReason, failure: Failure | None = None) -> None:
        if not self.finish_reason:
            self.finish_reason, self.failure = reason, failure
            self.changed.set()

    def fail(self, cause: Cause, message: str) -> None:
        self.finish("error", Failure(cause, message))
