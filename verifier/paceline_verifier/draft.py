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
    chance: float
    source: str
    drawn_from: Distribution | None = None
    children: "dict[object, _Node]" = field(default_factory=dict)


def merge(guesses: Iterable[Guess], max_depth: int, *, keep_all: bool = False) -> Draft:
    """Equal paths become one, except drawn ones: each draw must stay a trial of its own."""
    root = _Node(0, 1.0, "")
    for guess in guesses:
        merged: list[_Node] = []
        for index, (token, parent) in enumerate(zip(guess.tree.tokens, guess.tree.parents, strict=True)):
            siblings = (root if parent == ROOT else merged[parent]).children
            chance, row = guess.chances[index], guess.drawn_from[index] if guess.drawn_from else None
            node = siblings.setdefault(
                (guess.source, index) if row else token, _Node(token, 0.0, guess.source, row)
            )
            if chance > node.chance:
                node.source = guess.source
            node.chance += (1 - node.chance) * chance  # sources that agree count as separate evidence
            merged.append(node)

    rows: list[tuple[_Node, int, float]] = []
    frontier: list[tuple[float, int, int, int, _Node]] = []

    def offer(parent: _Node, index: int, value: float, depth: int) -> None:
        # At most one child is accepted, so together they cannot be likelier than their parent.
        value /= max(1.0, sum(child.chance for child in parent.children.values()))
        for place, child in enumerate(parent.children.values()):
            if depth <= max_depth and (keep_all or value * child.chance > _NEGLIGIBLE):
                heapq.heappush(frontier, (-value * child.chance, index, place, depth, child))

    offer(root, ROOT, 1.0, 1)
    while frontier:
        loss, parent, _, depth, node = heapq.heappop(frontier)
        rows.append((node, parent, -loss))
        offer(node, len(rows) - 1, -loss, depth + 1)
    if not rows:
        return Draft()
    nodes, parents, values = zip(*rows, strict=True)
    tree = Tree(tuple(node.token for node in nodes), parents, tuple(node.chance for node in nodes))
    return Draft(tree, values, tuple(node.source for node in nodes), tuple(node.drawn_from for node in nodes))
