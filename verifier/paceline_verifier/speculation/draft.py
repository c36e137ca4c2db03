"""The guesses of several sources, merged into one tree with its best nodes first."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from paceline_engine.tree import ROOT, Distribution, Tree

_NEGLIGIBLE = 0.005


@dataclass(frozen=True)
class Guess:
    """One source's tree."""

    source: str
    tree: Tree
    chances: Sequence[float]  # of each node's acceptance, given its parent's
    drawn_from: Sequence[Distribution] = ()  # for each node, if the tree was drawn for rejection sampling
    secondary: bool = False  # discounted wherever a draft model also guesses, as that has read the same text


@dataclass(frozen=True, slots=True)
class Draft:
    """A node's value is the chance that its path is accepted. Values never rise, so a prefix is a tree."""

    tree: Tree = field(default_factory=Tree)
    values: tuple[float, ...] = ()
    sources: tuple[str, ...] = ()
    drawn_from: tuple[Distribution | None, ...] = ()

    def first(self, count: int) -> "Draft":
        count = min(count, len(self.tree))
        return Draft(
            self.tree.select(range(count)), self.values[:count], self.sources[:count], self.drawn_from[:count]
        )


def merge(guesses: Iterable[Guess], max_depth: int, *, keep_all: bool = False) -> Draft:
    """Equal paths become one node, except drawn ones: each draw must stay a trial of its own.

    Sources add their odds. One alone keeps its chances, agreement raises them, and a rival lowers them.
    """
    # The merged nodes, as parallel lists. Odds are against none of the parent's children being right.
    nodes: list[tuple[int, Distribution | None]] = []
    sources: list[str] = []
    odds: list[float] = []
    children: defaultdict[int, dict[object, int]] = defaultdict(dict)
    for guess in sorted(guesses, key=lambda guess: guess.secondary):
        unguessed = dict.fromkeys(guess.tree.parents, 1.0)
        for parent, chance in zip(guess.tree.parents, guess.chances, strict=True):
            unguessed[parent] -= chance
        merged = {ROOT: ROOT}
        for index, (token, parent) in enumerate(zip(guess.tree.tokens, guess.tree.parents, strict=True)):
            siblings, chance = children[merged[parent]], guess.chances[index]
            added = chance / max(unguessed[parent], _NEGLIGIBLE)
            if guess.secondary and siblings:
                added *= chance**3  # keeps nearly all of a long match, and nearly none of a short one
            row = guess.drawn_from[index] if guess.drawn_from else None
            merged[index] = node = siblings.setdefault((guess.source, index) if row else token, len(nodes))
            if node == len(nodes):
                nodes.append((token, row))
                sources.append(guess.source)
                odds.append(0.0)
            if added > odds[node]:
                sources[node] = guess.source
            odds[node] += added

    ranked = _best_first(children, odds, max_depth, -1.0 if keep_all else _NEGLIGIBLE)
    if not ranked:
        return Draft()
    order, parents, values, chances = zip(*ranked, strict=True)
    tokens, drawn_from = zip(*(nodes[node] for node in order), strict=True)
    return Draft(Tree(tokens, parents, chances), values, tuple(sources[node] for node in order), drawn_from)


def _best_first(
    children: defaultdict[int, dict[object, int]], odds: list[float], max_depth: int, least_value: float
) -> list[tuple[int, int, float, float]]:
    """Each node worth more than `least_value`, with its parent's rank, its value and its chance."""
    ranked: list[tuple[int, int, float, float]] = []
    frontier = [(-1.0, ROOT, ROOT, 0, 1.0)]
    while frontier:
        loss, parent, node, depth, chance = heapq.heappop(frontier)
        if node != ROOT:
            ranked.append((node, parent, -loss, chance))
        total = 1 + sum(odds[child] for child in children[node].values())
        for child in children[node].values():
            chance = odds[child] / total
            if depth < max_depth and -loss * chance > least_value:
                heapq.heappush(frontier, (loss * chance, len(ranked) - 1, child, depth + 1, chance))
    return ranked
