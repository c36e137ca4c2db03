"""Trees of draft tokens. A chain is a tree, and no draft is an empty tree."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

ROOT = -1  # the parent of a node that follows the last committed token
MAX_TREE_NODES = 256  # verifiers and proposers of every release must agree on this


@dataclass(frozen=True, slots=True)
class Tree:
    """Parents come before their children. A probability is that of the node, given its parent."""

    tokens: tuple[int, ...] = ()
    parents: tuple[int, ...] = ()
    probabilities: tuple[float, ...] = ()

    @staticmethod
    def chain(tokens: Sequence[int], probabilities: Sequence[float]) -> "Tree":
        return Tree(tuple(tokens), tuple(range(ROOT, len(tokens) - 1)), tuple(probabilities))

    def __len__(self) -> int:
        return len(self.tokens)

    def paths(self) -> list[tuple[int, ...]]:
        """The tokens from the root to each row of a step: the root's own empty path, then every node's."""
        paths: list[tuple[int, ...]] = [()]
        for token, parent in zip(self.tokens, self.parents, strict=True):
            paths.append((*paths[1 + parent], token))
        return paths

    def child(self, parent: int, token: int) -> int | None:
        for node in range(parent + 1, len(self.tokens)):
            if self.parents[node] == parent and self.tokens[node] == token:
                return node
        return None

    def walk(self, tokens: Iterable[int]) -> list[int]:
        """The nodes along `tokens` from the root, as far as the tree has them."""
        path: list[int] = []
        for token in tokens:
            node = self.child(path[-1] if path else ROOT, token)
            if node is None:
                break
            path.append(node)
        return path

    def select(self, nodes: Iterable[int], root: int = ROOT) -> "Tree":
        """The tree of those `nodes`, given parents first, that they connect to `root`."""
        renumbered = {root: ROOT}
        kept: list[int] = []
        for node in nodes:
            if self.parents[node] in renumbered:
                renumbered[node] = len(kept)
                kept.append(node)
        return Tree(
            tuple(self.tokens[node] for node in kept),
            tuple(renumbered[self.parents[node]] for node in kept),
            tuple(self.probabilities[node] for node in kept),
        )

    def after(self, tokens: Sequence[int]) -> "Tree":
        """What is left of the tree once `tokens` are committed: nothing, if they leave it."""
        if not tokens:
            return self
        path = self.walk(tokens)
        if len(path) < len(tokens):
            return Tree()
        return self.select(range(path[-1] + 1, len(self)), root=path[-1])


@dataclass(frozen=True, slots=True)
class Distribution:
    """A sparse distribution over tokens. The weights are used divided by their sum."""

    tokens: tuple[int, ...]
    weights: tuple[float, ...]


def depths(parents: Sequence[int]) -> list[int]:
    """Each node's depth; a child of the root has depth 1."""
    found: list[int] = []
    for parent in parents:
        found.append(1 if parent == ROOT else found[parent] + 1)
    return found
