"""How likely the model found a token, before any temperature, penalty or mask."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from paceline_engine.sampling.sampler import Sampling, UnusableLogits, top_tokens

_LEAST = -9999.0  # stands for minus infinity, which JSON lacks


@dataclass(frozen=True, slots=True)
class Logprob:
    token: int
    value: float | None  # None for a prompt's first token
    alternatives: tuple["Logprob", ...] = ()


def logprob_of(token: int, logits: NDArray[np.float32], alternatives: int) -> Logprob:
    """Raises UnusableLogits."""
    most = float(logits.max())
    if not math.isfinite(most):
        raise UnusableLogits
    total = most + float(np.log(np.exp(logits - np.float32(most)).sum(dtype=np.float64)))
    best = top_tokens(logits, Sampling(), 0, alternatives) if alternatives else []
    others = [(other, float(logits[other])) for other, _ in best]
    return logprob_from(token, float(logits[token]), others, total)


def logprob_from(
    token: int, logit: float, alternatives: Iterable[tuple[int, float]], total: float
) -> Logprob:
    """`alternatives` are tokens with their logits, and `total` is the row's log-sum-exp."""
    others = tuple(Logprob(other, max(_LEAST, value - total)) for other, value in alternatives)
    return Logprob(token, max(_LEAST, logit - total), others)
