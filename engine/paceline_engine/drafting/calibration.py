"""From a draft's own probability for a token to the chance that the target accepts it."""

from bisect import bisect
from collections.abc import Sequence
from itertools import pairwise

from paceline_engine.tree import ROOT, Tree

# Nodes are classed by whether they are their parent's first child, and by probability.
_FIRST_EDGES = (0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.96)
_LATER_EDGES = (0.02, 0.05, 0.1, 0.15, 0.2, 0.3)
_PRIORS = tuple(
    (low + high) / 2
    for edges in ((0, *_FIRST_EDGES, 1), (0, *_LATER_EDGES, 0.5))
    for low, high in pairwise(edges)
)
CLASSES = len(_PRIORS)

_PRIOR_WEIGHT = 6  # in observations
_PRIOR_RATE, _PRIOR_RATE_WEIGHT = 0.7, 40  # the acceptance assumed of an untried source's first guesses
_CLASS_MEMORY = 0.995  # per position: a few hundred tokens
_RECENT_MEMORY = 0.95  # a few dozen


def node_class(probability: float, first: bool) -> int:
    return (
        bisect(_FIRST_EDGES, probability)
        if first
        else len(_FIRST_EDGES) + 1 + bisect(_LATER_EDGES, probability)
    )


def second_chance(acceptance: float) -> float:
    """How often a second guess is right. When the first is wrong, it succeeds about 2/3 as often."""
    return (1 - acceptance) * acceptance * 2 / 3


class Calibration:
    """Learns one source's acceptance from the committed tokens, whether its nodes were verified or not.

    Each class has a long memory. One factor with a short memory scales them all, so that a source that
    turns useless, or useful again, is noticed within a few tokens.
    """

    def __init__(self) -> None:
        self._hits = [0.0] * CLASSES
        self._trials = [0.0] * CLASSES
        self._recent_hits = self._recent_expected = 0.0
        self._first_hits, self._first_trials = _PRIOR_RATE * 4, 4.0  # a weak prior, soon outweighed
        self.table: Sequence[float] = _PRIORS

    @property
    def first_child_rate(self) -> float:
        """How often, lately, a first guess was right."""
        return self._first_hits / self._first_trials

    @property
    def lasting_rate(self) -> float:
        """The same over a few hundred tokens, which evens out easy and hard passages."""
        first = slice(len(_FIRST_EDGES) + 1)
        return (sum(self._hits[first]) + _PRIOR_RATE * _PRIOR_RATE_WEIGHT) / (
            sum(self._trials[first]) + _PRIOR_RATE_WEIGHT
        )

    def chances(self, tree: Tree) -> list[float]:
        """Each node's chance of acceptance, given its parent's."""
        return [self.table[kind] for kind in _classes(tree)]

    def observe(self, tree: Tree, committed: Sequence[int]) -> None:
        classes = _classes(tree)
        for parent, token in zip([ROOT, *tree.walk(committed)], committed, strict=False):
            children = [node for node, above in enumerate(tree.parents) if above == parent]
            if not children:
                break
            self._fade(_CLASS_MEMORY, _RECENT_MEMORY)
            self._first_trials += 1
            self._first_hits += tree.tokens[children[0]] == token
            self._recent_hits += tree.tokens[children[0]] == token
            self._recent_expected += self._class_rate(classes[children[0]])
            for node in children:
                self._trials[classes[node]] += 1
                self._hits[classes[node]] += tree.tokens[node] == token
        self._tabulate()

    def observe_nothing(self) -> None:
        """Counts a miss for a source that was asked and gave no guess."""
        self._fade(1, _RECENT_MEMORY)
        self._first_trials += 1

    def age(self) -> None:
        """Forgets most of what was learned; called when it may be out of date."""
        self._fade(0.25, min(1.0, 3 / self._first_trials))
        self._tabulate()

    def _class_rate(self, kind: int) -> float:
        return (self._hits[kind] + _PRIORS[kind] * _PRIOR_WEIGHT) / (self._trials[kind] + _PRIOR_WEIGHT)

    def _fade(self, classes: float, recent: float) -> None:
        self._hits = [hits * classes for hits in self._hits]
        self._trials = [trials * classes for trials in self._trials]
        self._recent_hits *= recent
        self._recent_expected *= recent
        self._first_hits *= recent
        self._first_trials *= recent

    def _tabulate(self) -> None:
        # Never above 1: a run of hits says little about the classes that were not part of it.
        factor = min(1.0, (self._recent_hits + 4) / (self._recent_expected + 3))
        self.table = tuple(self._class_rate(kind) * factor for kind in range(CLASSES))


def _classes(tree: Tree) -> list[int]:
    seen: set[int] = set()
    classes = []
    for parent, probability in zip(tree.parents, tree.probabilities, strict=True):
        classes.append(node_class(probability, parent not in seen))
        seen.add(parent)
    return classes
