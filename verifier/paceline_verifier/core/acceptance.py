"""The two rules that turn a verified tree into tokens. Under either, the tokens are the target's own."""

from collections.abc import Callable, Iterator
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from paceline_engine.sampling.sampler import Sampling, distribution, top_tokens
from paceline_engine.tree import ROOT
from paceline_verifier.speculation.draft import Draft

# Each yields (token, node) one token at a time; the node is None for the last, which is not in the tree.
# logits[0] follows the committed tokens, and logits[1 + node] follows that node.
# `steer` is called on a row only once the tokens before it have been yielded, and so committed.
Steer = Callable[[NDArray[np.float32]], NDArray[np.float32]]


class UnusableLogits(Exception):
    pass


class Dice(Protocol):
    def flip(self, probability: float) -> bool: ...

    def pick(self, probabilities: NDArray[np.float64]) -> int: ...


class RandomDice:
    def __init__(self) -> None:
        self._random = np.random.default_rng()

    def flip(self, probability: float) -> bool:
        return self._random.random() < probability

    def pick(self, probabilities: NDArray[np.float64]) -> int:
        return int(self._random.choice(len(probabilities), p=probabilities))


def coupled(
    logits: NDArray[np.float32], draft: Draft, how: Sampling, position: int, steer: Steer = np.asarray
) -> Iterator[tuple[int, int | None]]:
    """Samples as plain decoding would, and goes on while the tree has guessed the result."""
    node: int | None = ROOT
    while node is not None:
        best = top_tokens(steer(logits[1 + node]), how, position)
        if not best:
            raise UnusableLogits
        token = best[0][0]
        node = draft.tree.child(node, token)
        position += 1
        yield token, node


def rejection(
    logits: NDArray[np.float32], draft: Draft, how: Sampling, dice: Dice, steer: Steer = np.asarray
) -> Iterator[tuple[int, int | None]]:
    """SpecInfer's multi-step rule. Exact only if each child was drawn from the distribution it names."""
    node = ROOT
    while True:
        residual = distribution(steer(logits[1 + node]), how)
        if residual is None:
            raise UnusableLogits
        for child in (child for child, parent in enumerate(draft.tree.parents) if parent == node):
            token, row = draft.tree.tokens[child], draft.drawn_from[child]
            # A child that was not drawn, such as a lookup's, was certain.
            tokens, weights = (list(row.tokens), np.array(row.weights)) if row else ([token], np.ones(1))
            proposed = weights / weights.sum()
            if dice.flip(min(1.0, residual[token] / proposed[tokens.index(token)])):
                break
            residual[tokens] = np.maximum(residual[tokens] - proposed, 0)
            if not residual.any():  # the two agreed, and only rounding rejected the token
                break
            residual /= residual.sum()
        else:
            yield dice.pick(residual), None
            return
        node = child
        yield token, node
