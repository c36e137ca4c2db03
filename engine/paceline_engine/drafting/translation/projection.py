"""The draft's tree as a tree of the target's tokens. Needs no model and no pages.

Each leaf of the draft's tree spells a text, and has a probability: its mass. The target's tokenizer turns the
text into a path, and a target node's mass is that of all the texts whose paths go through it. When a leaf
gets children, their mass moves to their own paths, which may end otherwise: "1" and "2" become "12".
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from paceline_engine.drafting import growth
from paceline_engine.drafting.growth import Limits, Node
from paceline_engine.drafting.translation.choosing import Chooser
from paceline_engine.drafting.translation.translator import Translator

# The part of its mass that a text keeps if the target would have joined its start to the last token.
_NOT_CANONICAL = 0.05
# The draft's later choices count if they are this likely. Noise can promote an unlikely one.
_LEAST_GREEDY, _LEAST_SAMPLED = 0.03, 0.01
_CHILDREN_KEPT = 4
# The chance that another step changes a leaf's last token: at least, and if it may go on, as "." to ".\n".
_LEAST_UNFINISHED, _GOES_ON = 0.05, 0.4
# A draft of this many steps a token spells out words, whose starts may be a few more tokens than the whole.
_SPELLING_STEPS, _EXTRA_TOKENS = 1.5, 4


@dataclass(eq=False)
class TargetNode(Node):
    position: int = 0  # of its children, in the sequence
    mass: float = 0.0
    below: "dict[int, TargetNode]" = field(default_factory=dict)  # `children` has the best of these
    leaves: dict[Node, float] = field(default_factory=dict)  # the draft's that end here, with their mass


@dataclass(frozen=True)
class _Text:
    """What a node of the draft's tree adds to the context."""

    data: bytes
    mass: float
    weight: float  # the part of the mass that counts
    path: list[TargetNode]  # from the root


class Projection:
    """Lasts for one request for a tree."""

    def __init__(
        self, translator: Translator, chooser: Chooser, limits: Limits, before: bytes, length: int, size: int
    ) -> None:
        """The context has `length` tokens, and ends with `before`. Guesses are below the id `size`."""
        self._translator = translator
        self._chooser = chooser
        self._limits = limits
        self._before = before
        self._size = size
        self._least = _LEAST_GREEDY if chooser.sampling.greedy else _LEAST_SAMPLED
        self._leaves: dict[Node, _Text] = {}
        self._changed: set[TargetNode] = set()
        self.root = TargetNode(0, position=length)

    def start(self, chain: Sequence[Node]) -> None:
        """`chain` is the draft's root and the held tokens under it, all run.

        The context may end inside one of the draft's tokens. So beside the last held token, the text may go
        on from any other choice of the draft's that covers the rest of the context (token healing).
        """
        pieces = self._translator.draft.pieces
        starts, rest = [(chain[-1], b"", 1.0)], b""
        scale = 1.0  # makes probabilities relative to that of the held tokens
        for parent, held in zip(chain[-2::-1], chain[:0:-1], strict=True):
            rest, scale = pieces[held.token] + rest, scale / max(held.probability, 1e-9)
            for other in parent.children or ():
                if other is not held and pieces[other.token].startswith(rest):
                    data = pieces[other.token][len(rest) :]
                    if self._translator.guess(self._before, data)[1]:
                        starts.append((other, data, other.probability * scale))
        total = sum(mass for _, _, mass in starts)
        for node, data, mass in starts:
            self._add(node, data, mass / total)

    def update(self) -> None:
        """Takes in the leaves that have been run."""
        grown = [leaf for leaf in self._leaves if leaf.children is not None]
        for node in grown:
            text = self._leaves.pop(node)
            del text.path[-1].leaves[node]
            likely = [
                child
                for rank, child in enumerate(node.children or ())
                if not rank or child.probability >= self._least
            ]
            self._move(text.path, -text.weight * text.mass * sum(child.probability for child in likely))
            for child in likely:
                data = text.data + self._translator.for_target(child.token)
                self._add(child, data, text.mass * child.probability)
                if child.children is not None and child in self._leaves:
                    grown.append(child)
        for changed in self._changed:
            self._rank(changed)
        self._changed.clear()

    def gains(self, top: Node) -> list[tuple[float, Node]]:
        """Like `growth.gains` for the tree under `top`, but the leaves are the draft's."""
        best = growth.best_nodes(top, self._limits)
        displaced = growth.displaced_value(best, self._limits)
        found, steps = [], self._translator.steps_per_token
        for ranked in (growth.Ranked(-1.0, 0, top), *best):
            node = ranked.node
            assert isinstance(node, TargetNode)
            deepest = ranked.depth == self._limits.max_depth
            leaves = self._leaves_in_word(node) if deepest and steps >= _SPELLING_STEPS else node.leaves
            if not leaves or node.mass <= 0:
                continue
            unfinished = _GOES_ON if ranked.depth and self._translator.may_go_on(node.token) else 0.0
            for leaf, mass in leaves.items():
                value = ranked.value * min(1.0, mass / node.mass)
                if deepest:  # a step can only correct the last token
                    gain = value * max(unfinished, 1 - 1 / steps, _LEAST_UNFINISHED)
                else:
                    gain = value * unfinished + growth.expected_excess(value, displaced)
                if gain > 0:
                    found.append((gain, leaf))
        return found

    def _leaves_in_word(self, node: TargetNode, depth: int = _EXTRA_TOKENS) -> dict[Node, float]:
        """The node's leaves, and those below it whose text has not come to a space since."""
        leaves = dict(node.leaves)
        for token, child in node.below.items():
            if depth and not self._translator.target_piece(token)[:1].isspace():
                leaves |= self._leaves_in_word(child, depth - 1)
        return leaves

    def _add(self, node: Node, data: bytes, mass: float) -> None:
        tokens, canonical = self._translator.guess(self._before, data)
        path = [self.root]
        for token in tokens:
            if token >= self._size:
                break
            parent = path[-1]
            if token not in parent.below:
                parent.below[token] = TargetNode(token, parent=parent, position=parent.position + 1)
            path.append(parent.below[token])
        weight = 1.0 if canonical else _NOT_CANONICAL
        self._move(path, weight * mass)
        if len(path) > len(tokens):
            self._leaves[node] = _Text(data, mass, weight, path)
            path[-1].leaves[node] = weight * mass

    def _move(self, path: Iterable[TargetNode], mass: float) -> None:
        for node in path:
            node.mass += mass
            self._changed.add(node)

    def _rank(self, node: TargetNode) -> None:
        shares = {
            token: child.mass / node.mass
            for token, child in node.below.items()
            if child.mass > 1e-6 * node.mass > 0  # less is what rounding left of a mass that has moved
        }
        ranked = self._chooser.ranked(shares, node.position)[: max(self._limits.max_children, _CHILDREN_KEPT)]
        for token, probability in ranked:
            node.below[token].probability = probability
        node.children = [node.below[token] for token, _ in ranked] or None
