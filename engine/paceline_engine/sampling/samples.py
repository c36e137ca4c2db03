"""A step's logits as tokens. Verifier and proposer read a step only through `Samples`."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from paceline_engine.grammar.protocol import GrammarError
from paceline_engine.sampling.logprobs import Logprob, logprob_of
from paceline_engine.sampling.processors import LogitsProcessors
from paceline_engine.sampling.sampler import Sampling, top_tokens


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


class Samples:
    """One span's rows, sampled on the host when they are read: a verifier reads only the accepted path."""

    def __init__(self, logits: NDArray[np.float32], request: SampleRequest) -> None:
        self.request = request
        self._logits = logits
        self._first = len(logits) - len(request.paths)
        self._output_length = request.processors.output_length

    def top(self, row: int) -> list[tuple[int, float]]:
        """See `top_tokens`. Raises GrammarError."""
        request = self.request
        position = request.length + len(request.paths[row])
        return top_tokens(self.processed(row), request.sampling, position, request.count)

    def processed(self, row: int) -> NDArray[np.float32]:
        """The row's logits after penalties and grammar. Raises GrammarError."""
        request, processors = self.request, self.request.processors
        logits = self._logits[self._first + row, : request.vocabulary_size]
        # The start of the path may have been committed since the step, and is then part of the output.
        committed = processors.output_length - self._output_length
        try:
            return processors.apply(logits, request.paths[row][committed:])
        except GrammarError:
            if request.optional_grammar:
                return logits
            raise

    def logprob(self, row: int, token: int, alternatives: int) -> Logprob:
        """Raises UnusableLogits."""
        return logprob_of(token, self._logits[self._first + row], alternatives)

    def prompt_logprob(self, index: int, token: int, alternatives: int) -> Logprob:
        """Of the token after the span's token `index`, in a span that has logits for all its tokens."""
        return logprob_of(token, self._logits[index], alternatives)
