"""The guesses of several sources, merged into one tree with its best nodes first."""

import heapq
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
    # True for a lookup. A draft model has read the same text, so beside one it adds little unless it is sure.
    yields: bool = False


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


@dataclass(eq=False)
class _Node:
    token: int
    source: str
    drawn_from: Distribution | None = None
    odds: float = 0.0  # against none of its siblings or itself being right
    children: "dict[object, _Node]" = field(default_factory=dict)


def merge(guesses: Iterable[Guess], max_depth: int, *, keep_all: bool = False) -> Draft:
    """Equal paths become one, except drawn ones: each draw must stay a trial of its own."""
    root = _Node(0, "")
    for guess in sorted(guesses, key=lambda guess: guess.yields):
        _graft(guess, root)

    rows: list[tuple[_Node, int, float]] = []
    frontier: list[tuple[float, int, int, int, _Node]] = []

    def offer(parent: _Node, index: int, value: float, depth: int) -> None:
        value /= 1 + sum(child.odds for child in parent.children.values())
        for place, child in enumerate(parent.children.values()):
            if depth <= max_depth and (keep_all or value * child.odds > _NEGLIGIBLE):
                heapq.heappush(frontier, (-value * child.odds, index, place, depth, child))

    offer(root, ROOT, 1.0, 1)
    while frontier:
        loss, parent, _, depth, node = heapq.heappop(frontier)
        rows.append((node, parent, -loss))
        offer(node, len(rows) - 1, -loss, depth + 1)
    if not rows:
        return Draft()
    nodes, parents, values = zip(*rows, strict=True)
    chances = (value / (1.0 if parent == ROOT else values[parent] or 1.0) for _, parent, value in rows)
    tree = Tree(tuple(node.token for node in nodes), parents, tuple(chances))
    return Draft(tree, values, tuple(node.source for node in nodes), tuple(node.drawn_from for node in nodes))


def _graft(guess: Guess, root: _Node) -> None:
    """Sources add their odds: one alone keeps its chances, agreement raises them, and a rival lowers them."""
    unguessed = dict.fromkeys(guess.tree.parents, 1.0)
    for parent, chance in zip(guess.tree.parents, guess.chances, strict=True):
        unguessed[parent] -= chance
    grafted: list[_Node] = []
    for index, (token, parent) in enumerate(zip(guess.tree.tokens, guess.tree.parents, strict=True)):
        siblings = (root if parent == ROOT else grafted[parent]).children
        row = guess.drawn_from[index] if guess.drawn_from else None
        odds = guess.chances[index] / max(unguessed[parent], _NEGLIGIBLE)
        if guess.yields and siblings:
            odds *= guess.chances[index] ** 3  # nearly all of a long match, and nearly none of a short one
        node = siblings.setdefault((guess.source, index) if row else token, _Node(token, guess.source, row))
        if odds > node.odds:
            node.source = guess.source
        node.odds += odds
        grafted.append(node)
