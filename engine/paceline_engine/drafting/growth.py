"""A draft model's growing tree, and which of its leaves to grow next. Needs no model and no pages."""

import heapq
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from paceline_engine.drafting.calibration import node_class
from paceline_engine.tree import ROOT, Distribution, Tree

# What a leaf's best child is assumed to be worth before the draft has run it: one of these, equally likely.
_TYPICAL_CHANCES = (0.45, 0.75, 0.98)
_OUTCOMES_AHEAD = 12
_LEAST_VALUE_AHEAD = 0.01


@dataclass(frozen=True, kw_only=True)
class Limits:
    """TreeLimits in draft.proto describes these. There, `marginal_value` is `dear_value`."""

    max_depth: int
    max_nodes: int
    max_children: int
    min_value: float = 0.0
    min_gain: float = 0.0
    calibration: Sequence[float] = ()
    branching: Sequence[int] = ()
    cheap_nodes: int = 0
    marginal_value: float = 0.0

    def least_value(self, nodes: int) -> float:
        """What a node must be worth to join a tree of `nodes`."""
        if nodes >= self.max_nodes:
            return float("inf")
        return self.min_value if nodes < self.cheap_nodes else max(self.min_value, self.marginal_value)

    def chance(self, probability: float, first: bool) -> float:
        return self.calibration[node_class(probability, first)] if self.calibration else probability


@dataclass(eq=False)
class Node:
    token: int
    probability: float = 1.0
    parent: "Node | None" = None
    # None until the node has been run through the draft; best first after that.
    children: "list[Node] | None" = None
    drawn_from: Distribution | None = None  # the children's, under rejection sampling

    @property
    def depth(self) -> int:
        return self.parent.depth + 1 if self.parent else 0

    @property
    def path(self) -> tuple[int, ...]:
        return (*self.parent.path, self.token) if self.parent else ()

    def child(self, token: int) -> "Node | None":
        return next((child for child in self.children or () if child.token == token), None)

    def join(self) -> bool:
        """For a node run before its parent had children: replaces the child that has its token, if any."""
        siblings = self.parent.children or [] if self.parent else []
        if self in siblings:
            return True
        for place, sibling in enumerate(siblings):
            if sibling.token == self.token:
                siblings[place], self.probability = self, sibling.probability
                return True
        return False


@dataclass(order=True)
class Ranked:
    loss: float  # minus the value, so that the best sorts first
    depth: int
    node: Node = field(compare=False)

    @property
    def value(self) -> float:
        return -self.loss


def best_nodes(root: Node, limits: Limits) -> list[Ranked]:
    """The most valuable nodes under `root` that fit the limits, best first, which is also parents first."""
    frontier, best = list(_ranked_children(Ranked(-1.0, 0, root), limits)), list[Ranked]()
    heapq.heapify(frontier)
    while frontier and frontier[0].value >= limits.least_value(len(best)):
        best.append(heapq.heappop(frontier))
        for child in _ranked_children(best[-1], limits):
            heapq.heappush(frontier, child)
    return best


def _ranked_children(parent: Ranked, limits: Limits) -> Iterator[Ranked]:
    if parent.depth < limits.max_depth:
        for index, child in enumerate((parent.node.children or ())[: limits.max_children]):
            yield Ranked(parent.loss * limits.chance(child.probability, index == 0), parent.depth + 1, child)


def gains(root: Node, limits: Limits) -> list[tuple[float, Node]]:
    """The leaves whose best child would probably enter the tree, each with the value that would add."""
    best = best_nodes(root, limits)
    displaced = displaced_value(best, limits)
    return [
        (gain, ranked.node)
        for ranked in best
        if ranked.node.children is None
        and ranked.depth < limits.max_depth
        and (gain := expected_excess(ranked.value, displaced)) > 0
    ]


def displaced_value(best: Sequence[Ranked], limits: Limits) -> float:
    """A new node must be worth an extra row, or more than the worst node, which it would displace."""
    return min(limits.least_value(len(best)), best[-1].value) if best else 0.0


def expected_excess(value: float, bar: float) -> float:
    """By how much a leaf's best child is expected to exceed the value `bar`."""
    return sum(max(0.0, value * chance - bar) for chance in _TYPICAL_CHANCES) / len(_TYPICAL_CHANCES)


def leaves_to_grow(root: Node, limits: Limits, width: int) -> list[Node]:
    """Up to `width` leaves for the next draft step, or none if that step would not pay."""
    chosen = heapq.nlargest(width, gains(root, limits), key=lambda entry: entry[0])
    return [node for _, node in chosen] if sum(gain for gain, _ in chosen) >= limits.min_gain else []


def likely_outcomes(root: Node, verifying: Tree, limits: Limits) -> list[tuple[float, Node]]:
    """Where the verification of a tree will probably end, with the chance of each.

    It ends on the first token that is not in the tree. A node of the tree that has not been run through the
    draft stands for all the outcomes below it.
    """
    outcomes = []
    pending = [(1.0, root, ROOT)]
    while pending:
        value, node, index = pending.pop()
        if node.children is None:
            outcomes.append((value, node))
        for rank, child in enumerate(node.children or ()):
            chance = value * limits.chance(child.probability, rank == 0)
            if (verified := verifying.child(index, child.token)) is None:
                outcomes.append((chance, child))
            else:
                pending.append((chance, child, verified))
    return heapq.nlargest(_OUTCOMES_AHEAD, outcomes, key=lambda entry: entry[0])


def leaves_to_grow_ahead(root: Node, verifying: Tree, limits: Limits, width: int) -> list[Node]:
    """The leaves that add the most to the next round's tree, weighed by the chance of their outcome."""

    def below(outcome: Node) -> list[tuple[float, Node]]:
        return [(1.0, outcome)] if outcome.children is None else gains(outcome, limits)

    candidates = gains_ahead(root, verifying, limits, below)
    return [node for _, node in heapq.nlargest(width, candidates, key=lambda entry: entry[0])]


def gains_ahead(
    root: Node, verifying: Tree, limits: Limits, below: Callable[[Node], list[tuple[float, Node]]]
) -> list[tuple[float, Node]]:
    """The gains `below` each likely outcome, times its chance."""
    return [
        (chance * gain, node)
        for chance, outcome in likely_outcomes(root, verifying, limits)
        for gain, node in below(outcome)
        if chance * gain >= _LEAST_VALUE_AHEAD
    ]


def breadth_first(root: Node) -> list[Node]:
    nodes = list(root.children or ())
    for node in nodes:
        nodes += node.children or ()
    return nodes


def parent_indices(nodes: Sequence[Node]) -> list[int]:
    """For nodes listed parents first: each one's parent as an index, or ROOT if that is not listed."""
    index: dict[Node | None, int] = {node: place for place, node in enumerate(nodes)}
    return [index.get(node.parent, ROOT) for node in nodes]


def as_tree(nodes: Iterable[Node]) -> Tree:
    listed = list(nodes)
    return Tree(
        tuple(node.token for node in listed),
        tuple(parent_indices(listed)),
        tuple(node.probability for node in listed),
    )
