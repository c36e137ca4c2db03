"""How the target would choose among a few of its tokens, given the draft's probabilities for them."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from paceline_engine.sampling.noise import gumbel_of
from paceline_engine.sampling.sampler import Sampling

_LEAST = 1e-30


@dataclass(frozen=True)
class Chooser:
    """Applies the options that go by the target's ids, which the draft's own sampler cannot."""

    sampling: Sampling
    logit_bias: Mapping[int, float]
    end_tokens: Collection[int]
    first_end: int  # the first position at which min_tokens allows one of them

    def ranked(self, probabilities: Mapping[int, float], position: int) -> list[tuple[int, float]]:
        """Like `top_tokens`. What the probabilities lack of 1 belongs to tokens that are not listed."""
        how = self.sampling
        logits = {
            token: math.log(max(probability, _LEAST)) + self.logit_bias.get(token, 0.0)
            for token, probability in probabilities.items()
            if position >= self.first_end or token not in self.end_tokens
        }
        if not logits:
            return []
        # The unlisted tokens are taken to be each as likely as the least likely one that is listed.
        unlisted = max(1 - sum(probabilities.values()), _LEAST)
        each = max(min(unlisted, *probabilities.values()), _LEAST)
        rest = math.log(unlisted / each) + math.log(each) / how.effective_temperature
        scores = {token: logit / how.effective_temperature for token, logit in logits.items()}
        if how.filters:
            scores, rest = self._filtered(scores, rest)
        if not how.greedy:
            noise = gumbel_of(how.key, position, np.fromiter(scores, np.uint32, len(scores))).tolist()
            scores = {token: score + more for (token, score), more in zip(scores.items(), noise, strict=True)}
        return sorted(_softmax(scores, rest).items(), key=lambda entry: -entry[1])

    def _filtered(self, scores: dict[int, float], rest: float) -> tuple[dict[int, float], float]:
        how, kept, mass = self.sampling, dict[int, float](), 0.0
        shares = sorted(_softmax(scores, rest).items(), key=lambda entry: -entry[1])
        for token, share in shares:
            if share < how.min_p * shares[0][1]:
                return kept, -math.inf
            kept[token], mass = scores[token], mass + share
            if mass >= how.top_p or len(kept) == how.top_k:
                return kept, -math.inf
        return kept, rest


def _softmax(scores: Mapping[int, float], rest: float) -> dict[int, float]:
    top = max(rest, *scores.values())
    weights = {token: math.exp(score - top) for token, score in scores.items()}
    total = sum(weights.values()) + math.exp(rest - top)
    return {token: weight / total for token, weight in weights.items()}
