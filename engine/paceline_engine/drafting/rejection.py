"""Rejection sampling, in SpecInfer's multi-step form: the tree's shape, its draws, and their acceptance.

It is exact only if the shape is fixed before anything is drawn, each child is drawn independently from the
distribution that it names, and no draw is reordered, merged with another or used in a second round.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from paceline_engine.drafting import growth
from paceline_engine.drafting.calibration import second_chance
from paceline_engine.drafting.goals import Goal
from paceline_engine.drafting.growth import Limits, Node
from paceline_engine.sampling.sampler import UnusableLogits
from paceline_engine.sampling.samples import Samples
from paceline_engine.tree import MAX_TREE_NODES, ROOT, Distribution, Tree

MAX_DISTRIBUTION_TOKENS = 64  # verifiers and proposers of every release must agree on this


class Dice(Protocol):
    """The source of randomness. Tests replace it, to enumerate every outcome."""

    def flip(self, probability: float) -> bool: ...

    def pick(self, probabilities: NDArray[np.float64]) -> int: ...


class RandomDice:
    def __init__(self) -> None:
        self._random = np.random.default_rng()

    def flip(self, probability: float) -> bool:
        return self._random.random() < probability

    def pick(self, probabilities: NDArray[np.float64]) -> int:
        return int(self._random.choice(len(probabilities), p=probabilities))


_DICE = RandomDice()


def shaped(limits: Limits, depth: int, width: int) -> Limits:
    """The limits of a tree of `width` chains."""
    branching = (width, *[1] * (depth - 1))
    return replace(limits, branching=branching, max_nodes=len(shape_parents(branching)))


def shape_parents(branching: Sequence[int]) -> tuple[int, ...]:
    """The parents, breadth first, of the tree in which a node at depth d has branching[d] children."""
    parents: list[int] = []
    level = range(ROOT, 0)
    for children in branching:
        start = len(parents)
        parents += [parent for parent in level for _ in range(children)]
        level = range(start, len(parents))
    return tuple(parents)


def chances(tree: Tree, acceptance: float) -> list[float]:
    """Each node's chance, from the shape alone. Ranking draws by their tokens would bias the output."""
    return [
        acceptance if tree.parents.index(parent) == node else second_chance(acceptance)
        for node, parent in enumerate(tree.parents)
    ]


class DrawnGoal(Goal):
    """The proposer's side: a tree of exactly the shape `limits.branching`."""

    reuses_nodes = False

    def leaves(self, root: Node, width: int) -> list[Node]:
        leaves = [node for node in growth.breadth_first(root) if node.children is None]
        return [leaf for leaf in leaves if leaf.depth < len(self.limits.branching)]

    def branch(self, node: Node, samples: Samples, row: int) -> None:
        found = samples.sparse_distribution(row, MAX_DISTRIBUTION_TOKENS)
        node.drawn_from, node.children = found, []
        if found:
            weights = np.array(found.weights) / sum(found.weights)
            draws = [_DICE.pick(weights) for _ in range(self.limits.branching[node.depth])]
            node.children = [Node(found.tokens[draw], found.weights[draw], node) for draw in draws]

    def proposal(self, root: Node) -> tuple[Tree, list[Distribution]]:
        nodes = growth.breadth_first(root)[:MAX_TREE_NODES]
        return growth.as_tree(nodes), [node.drawn_from for node in (root, *nodes) if node.drawn_from]


def accept(
    samples: Samples, tree: Tree, drawn_from: Sequence[Distribution | None], dice: Dice = _DICE
) -> Iterator[tuple[int, int | None]]:
    """The verifier's side. Yields each token with its node, which is None for the last."""
    node = ROOT
    while True:
        # A child that was not drawn, such as a lookup's, counts as proposed with probability 1.
        children = {
            child: drawn_from[child] or Distribution((tree.tokens[child],), (1.0,))
            for child, parent in enumerate(tree.parents)
            if parent == node
        }
        # Rejections only rescale the tokens that no child could have been, so those count as one outcome.
        named = sorted({token for row in children.values() for token in row.tokens})
        places = {token: place for place, token in enumerate(named)}
        if (target := samples.split(1 + node, named)) is None:
            raise UnusableLogits
        residual = target.probabilities
        for child, row in children.items():
            token, weights = tree.tokens[child], np.array(row.weights)
            proposed = np.zeros_like(residual)
            proposed[[places[each] for each in row.tokens]] = weights / weights.sum()
            if dice.flip(min(1.0, residual[places[token]] / proposed[places[token]])):
                break
            residual = np.maximum(residual - proposed, 0)
            if not residual.any():  # the two agreed, and only rounding rejected the token
                break
            residual /= residual.sum()
        else:
            place = dice.pick(residual)
            yield named[place] if place < len(named) else target.draw_other(dice.pick), None
            return
        node = child
        yield token, node
