"""From the places where a sequence's ending came before to a tree of what may follow it."""

import heapq
from collections.abc import Sequence
from itertools import count

from paceline_engine.tree import ROOT, Tree
from paceline_verifier.speculation.history.segment import Match

_LEAST_VALUE = 0.08  # of a path's probability
_NODES_PER_LEVEL = 2  # on average

_Voter = tuple[float, int, list[int]]  # a match's weight, length and continuation


def vote(matches: Sequence[Match], depth: int) -> Tree:
    """The likeliest nodes first. `matches` are longest first.

    A token's probability is its share of the matches that came this way, in which longer ones weigh more.
    Some share is held back for a token never seen here: much after a short match, little after a long one.
    """
    nodes: list[tuple[int, int, float]] = []
    frontier: list[tuple[float, int, int, int, int, float, list[_Voter]]] = []
    arrival = count()

    def expand(node: int, level: int, value: float, voters: list[_Voter]) -> None:
        groups: dict[int, list[_Voter]] = {}
        weights: dict[int, float] = {}
        for voter in voters:
            if level < len(voter[2]):
                token = voter[2][level]
                groups.setdefault(token, []).append(voter)
                weights[token] = weights.get(token, 0.0) + voter[0]
        heaviest, longest, _ = voters[0]
        total = sum(weights.values()) + heaviest * _novelty(longest + level)
        for token, group in groups.items():
            probability = weights[token] / total
            if (worth := value * probability) >= _LEAST_VALUE:
                heapq.heappush(frontier, (-worth, next(arrival), token, node, level + 1, probability, group))

    if matches:
        expand(ROOT, 0, 1.0, [(float(length**3), length, tokens) for length, tokens in matches])
    while frontier and len(nodes) < _NODES_PER_LEVEL * depth:
        loss, _, token, parent, level, probability, voters = heapq.heappop(frontier)
        nodes.append((token, parent, probability))
        if level < depth:
            expand(len(nodes) - 1, level, -loss, voters)
    return Tree(*zip(*nodes, strict=True))


def _novelty(length: int) -> float:
    """The odds against a single match of this length continuing. Calibration corrects them."""
    return 6 / float(length**1.4)
