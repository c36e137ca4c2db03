"""What a request does to logits before sampling. Target and draft share it, so that they agree more often."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from paceline_engine.grammar.masks import Grammar
from paceline_engine.grammar.protocol import GrammarError


@dataclass(frozen=True)
class Penalties:
    """SamplingOptions in generation.proto describes these."""

    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    min_tokens: int = 0


class LogitsProcessors:
    """For one output. Ids beyond the logits are ignored, as a draft may lack some of the target's."""

    def __init__(
        self,
        penalties: Penalties,
        prompt: Sequence[int],
        end_tokens: Collection[int],
        grammar: Grammar | None = None,
    ) -> None:
        self._penalties = penalties
        self.grammar = grammar
        self._prompt = np.unique(_ids(prompt if penalties.repetition_penalty != 1 else ()))
        self._ends = _ids(end_tokens)
        self._biased = _ids(penalties.logit_bias)
        self._biases = np.array(list(penalties.logit_bias.values()), dtype=np.float32)
        self._output: list[int] = []
        self._idle = penalties == Penalties() and grammar is None

    @property
    def output_length(self) -> int:
        return len(self._output)

    def push(self, token: int) -> None:
        """The caller advances the grammar itself, because it must also wait for the grammar's masks."""
        self._output.append(token)

    def apply(self, logits: NDArray[np.float32], path: Sequence[int] = ()) -> NDArray[np.float32]:
        """What to sample from after the output and then `path`. Changes nothing. Raises GrammarError."""
        if self._idle:
            return logits
        how, size, logits = self._penalties, len(logits), logits.copy()
        logits[self._biased[self._biased < size]] += self._biases[self._biased < size]
        if how.repetition_penalty != 1 or how.presence_penalty or how.frequency_penalty:
            self._penalise(logits, _ids([*self._output, *path]))
        ends = self._ends[self._ends < size]
        if self.grammar:
            allowed, whole = self.grammar.allowed(path)
            allowed[ends] |= whole
            logits[~allowed[:size]] = -np.inf
            if logits.max() == -np.inf:
                raise GrammarError("it allows no token that this model has")
        if len(self._output) + len(path) < how.min_tokens:
            ending, logits[ends] = logits[ends], -np.inf
            if logits.max() == -np.inf:  # nothing else is allowed
                logits[ends] = ending
        return logits

    def _penalise(self, logits: NDArray[np.float32], output: NDArray[np.int64]) -> None:
        how = self._penalties
        written, counts = np.unique(output[output < len(logits)], return_counts=True)
        if (factor := how.repetition_penalty) != 1:
            seen = np.union1d(self._prompt[self._prompt < len(logits)], written)
            logits[seen] = np.where(logits[seen] > 0, logits[seen] / factor, logits[seen] * factor)
        logits[written] -= how.presence_penalty + how.frequency_penalty * counts


def _ids(tokens: Collection[int]) -> NDArray[np.int64]:
    return np.fromiter(tokens, np.int64, len(tokens))
