"""A step's logits as tokens. Verifier and proposer read a step only through `Samples`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from paceline_engine.grammar.protocol import GrammarError
from paceline_engine.sampling.logprobs import Logprob, logprob_of
from paceline_engine.sampling.processors import LogitsProcessors
from paceline_engine.sampling.sampler import Sampling, Split, distribution, sparse_distribution, top_tokens
from paceline_engine.tree import Distribution


@dataclass(frozen=True, slots=True)
class SampleRequest:
    """How to sample the last len(paths) rows of a span's logits. It is known before the step runs."""

    sampling: Sampling
    processors: LogitsProcessors
    length: int  # of the sequence
    paths: Sequence[Sequence[int]]  # for each row, the draft tokens between the sequence's end and that row
    count: int = 1  # how many tokens a row
    vocabulary_size: int | None = None  # only ids below this are chosen
    optional_grammar: bool = False  # a row without a usable mask is sampled freely, instead of failing
    # What will be read, so that a device can prepare just that.
    tokens_only: bool = False  # the probabilities that `top` gives are ignored, and may be wrong
    logprobs: int | None = None  # how many alternatives `logprob` will be asked for


class Samples(ABC):
    """One span's rows of a step. A grammar's mask is needed only when its row is read."""

    def __init__(self, request: SampleRequest) -> None:
        self.request = request
        self._output_length = len(request.processors.output)

    @abstractmethod
    def top(self, row: int) -> list[tuple[int, float]]:
        """See `top_tokens`. Raises GrammarError."""

    @abstractmethod
    def sparse_distribution(self, row: int, limit: int) -> Distribution | None:
        """See `sparse_distribution` in sampler.py. Raises GrammarError."""

    @abstractmethod
    def split(self, row: int, tokens: Sequence[int]) -> Split | None:
        """The row's `distribution`, with these distinct tokens named. Raises GrammarError."""

    @abstractmethod
    def logprob(self, row: int, token: int, alternatives: int) -> Logprob:
        """Raises UnusableLogits."""

    @abstractmethod
    def prompt_logprobs(self, start: int, tokens: Sequence[int], alternatives: int) -> list[Logprob]:
        """Of the tokens after the span's token `start`, in a span that has logits for all its tokens."""

    def _position(self, row: int) -> int:
        return self.request.length + len(self.request.paths[row])

    def _uncommitted(self, row: int) -> Sequence[int]:
        """The row's path, less its start if that has been committed to the output since the step."""
        return self.request.paths[row][len(self.request.processors.output) - self._output_length :]


class HostSamples(Samples):
    """Each row is sampled when it is read: a verifier reads only the accepted path."""

    def __init__(self, logits: NDArray[np.float32], request: SampleRequest) -> None:
        super().__init__(request)
        self._logits = logits
        self._first = len(logits) - len(request.paths)

    def top(self, row: int) -> list[tuple[int, float]]:
        return top_tokens(self.processed(row), self.request.sampling, self._position(row), self.request.count)

    def sparse_distribution(self, row: int, limit: int) -> Distribution | None:
        return sparse_distribution(self.processed(row), self.request.sampling, limit)

    def split(self, row: int, tokens: Sequence[int]) -> Split | None:
        others = distribution(self.processed(row), self.request.sampling)
        if others is None:
            return None
        named = others[list(tokens)]
        others[list(tokens)] = 0
        rest = others.sum()
        return Split(np.append(named, rest), lambda pick: pick(others / rest))

    def logprob(self, row: int, token: int, alternatives: int) -> Logprob:
        return logprob_of(token, self._logits[self._first + row], alternatives)

    def prompt_logprobs(self, start: int, tokens: Sequence[int], alternatives: int) -> list[Logprob]:
        return [logprob_of(token, self._logits[at], alternatives) for at, token in enumerate(tokens, start)]

    def processed(self, row: int) -> NDArray[np.float32]:
        """The row's logits after penalties and grammar. Raises GrammarError."""
        request = self.request
        logits = self._logits[self._first + row, : request.vocabulary_size]
        try:
            return request.processors.apply(logits, self._uncommitted(row))
        except GrammarError:
            if request.optional_grammar:
                return logits
            raise
