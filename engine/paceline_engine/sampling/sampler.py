"""From logits to tokens, for target and draft alike: the best of logits / T + noise, after the filters."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from paceline_engine import kernels
from paceline_engine.sampling.noise import gumbel
from paceline_engine.tree import Distribution

_GREEDY_BELOW = 1e-5
_HOTTEST = 1e30
_MOST_NATIVE_TOKENS = 64


class UnusableLogits(Exception):
    """They hold NaN, or have no finite maximum."""


@dataclass(frozen=True, slots=True)
class Sampling:
    temperature: float = 0.0
    top_k: int = 0  # 0 for no limit
    top_p: float = 1.0
    key: int = 0  # of the noise
    min_p: float = 0.0

    @property
    def greedy(self) -> bool:
        return self.temperature < _GREEDY_BELOW

    @property
    def effective_temperature(self) -> float:
        """What logits are divided by. Greedy sampling ranks them as they are."""
        return 1.0 if self.greedy else min(self.temperature, _HOTTEST)

    @property
    def min_p_gap(self) -> float:
        """How far below the largest logit min-p cuts."""
        return -self.effective_temperature * math.log(self.min_p) if self.min_p else math.inf

    @property
    def filters(self) -> bool:
        return not self.greedy and bool(self.top_k or self.top_p < 1 or self.min_p)


@dataclass(frozen=True, slots=True)
class Split:
    """A distribution, divided into some named tokens and all the others."""

    probabilities: NDArray[np.float64]  # of each named token, and last of the others together
    # Draws one of the others. It may use its argument, which draws an index with the given probabilities.
    draw_other: Callable[[Callable[[NDArray[np.float64]], int]], int]


def top_tokens(
    logits: NDArray[np.float32], how: Sampling, position: int, count: int = 1
) -> list[tuple[int, float]]:
    """The `count` best tokens for `position`, each with the softmax of the noisy scores.

    The first is an exact sample. The list is empty if the logits hold NaN or have no finite maximum.
    """
    if kernels.unavailable or count > _MOST_NATIVE_TOKENS:
        return top_tokens_by_sorting(logits, how, position, count)
    temperature = 0.0 if how.greedy else min(how.temperature, _HOTTEST)
    logits = _above_min_p(logits, how)
    return kernels.native.top_tokens(logits, temperature, how.top_k, how.top_p, how.key, position, count)


def top_tokens_by_sorting(
    logits: NDArray[np.float32], how: Sampling, position: int, count: int = 1
) -> list[tuple[int, float]]:
    """The plain form of `top_tokens`."""
    if not np.isfinite(logits.max()):
        return []
    scores = _filtered_scores(logits, how)
    if not how.greedy:
        scores += gumbel(how.key, position, len(scores))
    weights = _softmax(scores)
    best = np.argsort(-scores, kind="stable")[:count] if count > 1 else [scores.argmax()]
    return [(int(token), float(weights[token])) for token in best if scores[token] > -np.inf]


def distribution(logits: NDArray[np.float32], how: Sampling) -> NDArray[np.float64] | None:
    """The probability of each token under sampling that is not greedy; None if the logits are unusable."""
    return _softmax(_filtered_scores(logits, how)) if np.isfinite(logits.max()) else None


def sparse_distribution(logits: NDArray[np.float32], how: Sampling, limit: int) -> Distribution | None:
    """`distribution` over the `limit` likeliest tokens alone, in weights that a float32 holds exactly."""
    tokens = np.array([token for token, _ in top_tokens(logits, Sampling(), 0, limit)])
    return distribution_over(tokens, logits[tokens], how) if len(tokens) else None


def distribution_over(tokens: NDArray[np.int64], logits: NDArray[np.float32], how: Sampling) -> Distribution:
    """As if there were no other tokens. `logits` are theirs."""
    weights = _softmax(_filtered_scores(logits, how)).astype(np.float32)
    return Distribution(tuple(tokens[weights > 0].tolist()), tuple(weights[weights > 0].tolist()))


def _filtered_scores(logits: NDArray[np.float32], how: Sampling) -> NDArray[np.float64]:
    """Logits over temperature, and -inf where min-p, top-k and then top-p drop a token. Ties are kept."""
    scores: NDArray[np.float64] = _above_min_p(logits, how).astype(np.float64) - logits.max()
    if how.greedy:
        return scores
    scores /= how.effective_temperature
    if how.top_k or how.top_p < 1:
        ordered = -np.sort(-scores)
        if 0 < how.top_k < len(ordered):
            ordered = ordered[ordered >= ordered[how.top_k - 1]]
        if how.top_p < 1:
            mass = np.cumsum(np.exp(ordered))
            ordered = ordered[: np.searchsorted(mass, how.top_p * mass[-1]) + 1]
        scores[scores < ordered[-1]] = -np.inf
    return scores


def _above_min_p(logits: NDArray[np.float32], how: Sampling) -> NDArray[np.float32]:
    if how.greedy or not how.min_p:
        return logits
    least = logits.max() - np.float32(how.min_p_gap)
    return np.where(logits < least, np.float32(-np.inf), logits)


def _softmax(scores: NDArray[np.float64]) -> NDArray[np.float64]:
    weights: NDArray[np.float64] = np.exp(scores - scores.max())
    weights /= weights.sum()
    return weights
