"""From logits to tokens, for target and draft alike: the best of logits / T + noise, after the filters."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from paceline_engine import kernels
from paceline_engine.noise import gumbel

_GREEDY_BELOW = 1e-5
_HOTTEST = 1e30


@dataclass(frozen=True, slots=True)
class Sampling:
    temperature: float = 0.0
    top_k: int = 0  # 0 for no limit
    top_p: float = 1.0
    key: int = 0  # of the noise

    @property
    def greedy(self) -> bool:
        return self.temperature < _GREEDY_BELOW


def top_tokens(
    logits: NDArray[np.float32], how: Sampling, position: int, count: int = 1
) -> list[tuple[int, float]]:
    """The `count` best tokens for `position`, each with the softmax of the noisy scores.

    The first is an exact sample. The list is empty if the logits hold NaN or have no finite maximum.
    """
    if kernels.unavailable:
        return top_tokens_by_sorting(logits, how, position, count)
    temperature = 0.0 if how.greedy else min(how.temperature, _HOTTEST)
    return kernels.native.top_tokens(logits, temperature, how.top_k, how.top_p, how.key, position, count)


def top_tokens_by_sorting(
    logits: NDArray[np.float32], how: Sampling, position: int, count: int = 1
) -> list[tuple[int, float]]:
    """The plain form of `top_tokens`. Tokens tied at a filter's edge are all kept."""
    if not np.isfinite(logits.max()):
        return []
    scores = logits.astype(np.float64) - logits.max()
    if not how.greedy:
        scores /= how.temperature
        if how.top_k or how.top_p < 1:
            ordered = -np.sort(-scores)
            if 0 < how.top_k < len(ordered):
                ordered = ordered[ordered >= ordered[how.top_k - 1]]
            if how.top_p < 1:
                mass = np.cumsum(np.exp(ordered))
                ordered = ordered[: np.searchsorted(mass, how.top_p * mass[-1]) + 1]
            scores[scores < ordered[-1]] = -np.inf
        scores += gumbel(how.key, position, len(scores))
    weights = np.exp(scores - scores.max())
    best = np.argsort(-scores, kind="stable")[:count] if count > 1 else [scores.argmax()]
    return [(int(token), float(weights[token] / weights.sum())) for token in best if scores[token] > -np.inf]
