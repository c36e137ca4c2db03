"""What a request does to logits before sampling. Target and draft share it, so that they agree more often."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from paceline_engine.grammar.protocol import GrammarError

if TYPE_CHECKING:  # it needs psutil, and sampling does not
    from paceline_engine.grammar.masks import Grammar

NOTHING_ALLOWED = "it allows no token that this model has"  # of a grammar
_NO_IDS = np.zeros(0, np.int64)


@dataclass(frozen=True)
class Penalties:
    """SamplingOptions in generation.proto describes these."""

    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    min_tokens: int = 0

    @property
    def on_repeats(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)

    @property
    def change_logits(self) -> bool:
        """Whether they shift any logit. min_tokens only rules tokens out."""
        return self.on_repeats or bool(self.logit_bias)


class LogitsProcessors:
    """For one output. Ids beyond the logits are ignored, as a draft may lack some of the target's."""

    def __init__(
        self,
        penalties: Penalties,
        prompt: Sequence[int],
        end_tokens: Collection[int],
        grammar: "Grammar | None" = None,
    ) -> None:
        self.penalties = penalties
        self.grammar = grammar
        # Each once, and only if the repetition penalty needs them.
        self.prompt_tokens = np.unique(_ids(prompt if penalties.repetition_penalty != 1 else ()))
        self._ends = _ids(end_tokens)
        self._biased = _ids(penalties.logit_bias)
        self._biases = np.array(list(penalties.logit_bias.values()), dtype=np.float32)
        self.output: list[int] = []
        self._idle = penalties == Penalties() and grammar is None

    def push(self, token: int) -> None:
        """The caller advances the grammar itself, because it must also wait for the grammar's masks."""
        self.output.append(token)

    def allowed(self, path: Sequence[int], size: int) -> NDArray[np.bool_] | None:
        """Which ids below `size` the grammar allows after `path`, if there is one. Raises GrammarError."""
        if not self.grammar:
            return None
        allowed, whole = self.grammar.allowed(path)
        allowed = allowed[:size]
        allowed[self._ends[self._ends < len(allowed)]] |= whole
        return allowed

    def banned(self, path: Sequence[int], size: int) -> NDArray[np.int64]:
        """The ids that min_tokens rules out after `path`, unless nothing else is allowed."""
        too_short = len(self.output) + len(path) < self.penalties.min_tokens
        return self._ends[self._ends < size] if too_short else _NO_IDS

    def apply(self, logits: NDArray[np.float32], path: Sequence[int] = ()) -> NDArray[np.float32]:
        """What to sample from after the output and then `path`. Changes nothing. Raises GrammarError."""
        if self._idle:
            return logits
        size, logits = len(logits), logits.copy()
        logits[self._biased[self._biased < size]] += self._biases[self._biased < size]
        if self.penalties.on_repeats:
            self._penalise(logits, _ids([*self.output, *path]))
        if (allowed := self.allowed(path, size)) is not None:
            logits[~allowed] = -np.inf
            if logits.max() == -np.inf:
                raise GrammarError(NOTHING_ALLOWED)
        if len(ends := self.banned(path, size)):
            ending, logits[ends] = logits[ends], -np.inf
            if logits.max() == -np.inf:  # nothing else is allowed
                logits[ends] = ending
        return logits

    def _penalise(self, logits: NDArray[np.float32], output: NDArray[np.int64]) -> None:
        how = self.penalties
        written, counts = np.unique(output[output < len(logits)], return_counts=True)
        if (factor := how.repetition_penalty) != 1:
            seen = np.union1d(self.prompt_tokens[self.prompt_tokens < len(logits)], written)
            logits[seen] = np.where(logits[seen] > 0, logits[seen] / factor, logits[seen] * factor)
        logits[written] -= how.presence_penalty + how.frequency_penalty * counts


def _ids(tokens: Collection[int]) -> NDArray[np.int64]:
    return np.fromiter(tokens, np.int64, len(tokens))
