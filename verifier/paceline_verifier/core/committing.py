"""The last part of a step: from each sequence's samples and draft to its new tokens."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from paceline_engine.batch import Span
from paceline_engine.grammar.masks import Grammar
from paceline_engine.grammar.protocol import CompilerBusy, GrammarError
from paceline_engine.sampling.logprobs import Logprob
from paceline_engine.sampling.sampler import UnusableLogits
from paceline_engine.sampling.samples import Samples
from paceline_engine.tree import ROOT
from paceline_verifier.core import acceptance
from paceline_verifier.failure import Cause
from paceline_verifier.metrics import VerifierMetrics
from paceline_verifier.sequence import Sequence
from paceline_verifier.speculation.draft import Draft
from paceline_verifier.speculation.speculator import Speculator

log = logging.getLogger(__name__)

# How long a step waits for grammars' masks. With one request, the wait delays only new arrivals.
_MASK_WAIT_ALONE = 0.25
# With several: a base, a share of the forward pass, and a little for each sequence with a grammar.
_MASK_WAIT, _MASK_WAIT_SHARE, _MASK_WAIT_EACH = 0.004, 0.25, 0.001


@dataclass(frozen=True)
class _Sampled:
    token: int
    logprob: Logprob | None
    grammar: Grammar


class Committer:
    """A token under a grammar is committed once the grammar's worker has said whether it ends the text.

    If that takes too long, the token is `pending`: the rest of its draft is dropped, and its sequence has
    nothing to run until the answer comes. So a slow grammar slows only its own request.
    """

    def __init__(self, speculator: Speculator, metrics: VerifierMetrics, wake: Callable[[], None]) -> None:
        """`wake` is called when a pending token can be committed."""
        self._speculator = speculator
        self._metrics = metrics
        self._wake = wake
        self.pending: dict[Sequence, _Sampled] = {}

    async def commit(
        self, outputs: Mapping[Sequence, tuple[Draft, Samples]], step_seconds: float, *, alone: bool
    ) -> dict[Sequence, list[int]]:
        """Returns the nodes that each sequence has accepted. `alone`: the verifier has only one request."""
        paths: dict[Sequence, list[int]] = {sequence: [] for sequence in outputs}
        constrained = [each for each in outputs if each.request.grammar]
        shared = _MASK_WAIT + _MASK_WAIT_SHARE * step_seconds + _MASK_WAIT_EACH * len(constrained)
        for sequence, output in outputs.items():
            if not sequence.request.grammar:
                await self._commit(sequence, *output, paths[sequence], deadline=0.0)
        deadline = time.monotonic() + (_MASK_WAIT_ALONE if alone else shared)
        if constrained:
            commits = (self._commit(each, *outputs[each], paths[each], deadline) for each in constrained)
            await asyncio.gather(*commits)
        return paths

    def commit_pending(self) -> None:
        """Between steps."""
        for sequence, sampled in list(self.pending.items()):
            if sequence.finish_reason or not sampled.grammar.busy:
                del self.pending[sequence]
                if not sequence.finish_reason:
                    with contained(sequence):
                        sequence.commit(sampled.token, "", sampled.logprob)
                        self._report(sequence, [sampled.token])

    async def _commit(
        self, sequence: Sequence, draft: Draft, samples: Samples, path: list[int], deadline: float
    ) -> None:
        """Fills `path`."""
        with contained(sequence):
            if not sequence.remaining:  # only the prompt was wanted
                self._metrics.count_tokens(sequence, 0)
                sequence.finish("length")
                return
            trunk = len(sequence.tokens)
            path += await self._accept(sequence, draft, samples, deadline)
            sequence.table.commit(sequence.tokens, path)
            if draft.tree:
                sequence.rounds += 1
                sequence.drafted_tokens += len(draft.tree)
                sequence.accepted_tokens += len(path)
                self._metrics.count_round(draft.sources, path)
                self._speculator.ledger.verified(sequence, draft.sources, path)
            if committed := sequence.tokens[trunk:]:
                self._report(sequence, committed)

    async def _accept(self, sequence: Sequence, draft: Draft, samples: Samples, deadline: float) -> list[int]:
        """Commits the round's tokens, and returns the nodes among them."""
        request, path = sequence.request, [ROOT]
        for token, node in acceptance.accept(request, samples, draft):
            if (forced := sequence.output.forced) and forced[0] != token:
                token, node = forced[0], None
            logprob = (
                None if request.logprobs is None else samples.logprob(1 + path[-1], token, request.logprobs)
            )
            if (grammar := request.grammar) and token not in request.end_tokens:
                grammar.push([token])
                fetching = grammar.fetch()
                await asyncio.wait([fetching], timeout=deadline - time.monotonic())
                if sequence.finish_reason:  # it was cancelled meanwhile
                    break
                if not fetching.done():
                    self.pending[sequence] = _Sampled(token, logprob, grammar)
                    fetching.add_done_callback(lambda _: self._wake())
                    break
            sequence.commit(token, "" if node is None else draft.sources[node], logprob)
            path += [] if node is None else [node]
            if sequence.finish_reason or node is None:
                break
        return path[1:]

    def _report(self, sequence: Sequence, committed: list[int]) -> None:
        self._speculator.committed(sequence, committed)
        self._metrics.count_tokens(sequence, len(committed))
        if sequence.output.neglected:
            problem = f"the client is more than {sequence.request.max_unread:,} tokens behind; read faster"
            sequence.fail(Cause.SLOW_READER, problem)


def score_prompt(sequence: Sequence, span: Span, samples: Samples) -> None:
    """Records the logprobs of the prompt's tokens that follow those of a prefill span."""
    prompt, alternatives = sequence.request.prompt, sequence.request.prompt_logprobs or 0
    first = len(sequence.prompt_logprobs)
    tokens = prompt[first : span.end + 1]
    sequence.prompt_logprobs += samples.prompt_logprobs(first - 1 - span.start, tokens, alternatives)


@contextmanager
def contained(sequence: Sequence) -> Iterator[None]:
    """An error in the block ends this sequence and no other."""
    try:
        yield
    except UnusableLogits:
        sequence.fail(Cause.INTERNAL, "the model's logits are not finite")
    except CompilerBusy as error:
        sequence.fail(Cause.OVERLOADED, str(error))
    except GrammarError as error:
        sequence.fail(Cause.GRAMMAR, f"cannot be followed further: {error}")
    except Exception:
        log.exception("request %s failed", sequence.request.id)
        sequence.fail(Cause.INTERNAL, "the verifier failed on this request")
