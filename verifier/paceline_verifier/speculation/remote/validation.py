"""Checks what a proposer sends. Nothing in a reply is trusted."""

import math
from collections.abc import Sequence

from paceline.internal.v1 import draft_pb2 as pb
from paceline_engine.cost import StepCost
from paceline_engine.tree import ROOT, Distribution, Tree
from paceline_services.protocol.drafts import MAX_DISTRIBUTION_TOKENS


class BadReply(Exception):
    pass


def read_tree(message: pb.DraftTree, vocabulary_size: int, max_nodes: int) -> Tree:
    count = len(message.tokens)
    if count > max_nodes:
        raise BadReply(f"{count} nodes, where at most {max_nodes} were asked for")
    if not count == len(message.parents) == len(message.probabilities):
        raise BadReply("tokens, parents and probabilities differ in number")
    tree = Tree(tuple(message.tokens), tuple(message.parents), tuple(message.probabilities))
    _check_tokens(tree.tokens, vocabulary_size)
    if not all(ROOT <= parent < node for node, parent in enumerate(tree.parents)):
        raise BadReply("a parent does not come before its child")
    if not all(0 <= probability <= 1 for probability in tree.probabilities):
        raise BadReply("a probability is not between 0 and 1")
    return tree


def shape_parents(branching: Sequence[int]) -> tuple[int, ...]:
    """The parents, breadth first, of the tree in which a node at depth d has branching[d] children."""
    parents: list[int] = []
    level = range(ROOT, 0)
    for children in branching:
        start = len(parents)
        parents += [parent for parent in level for _ in range(children)]
        level = range(start, len(parents))
    return tuple(parents)


def read_distributions(
    messages: Sequence[pb.Distribution], tree: Tree, branching: Sequence[int], vocabulary_size: int
) -> list[Distribution]:
    """What each node was drawn from. The shape, fixed before the draw, may only end early."""
    if tree.parents != shape_parents(branching)[: len(tree)]:
        raise BadReply("the tree does not have the shape that was asked for")
    if len(messages) != len(set(tree.parents)):
        raise BadReply("there is not one distribution for each parent")
    rows = []
    for message in messages:
        row = Distribution(tuple(message.tokens), tuple(message.weights))
        if not len(row.weights) == len(set(row.tokens)) == len(row.tokens) <= MAX_DISTRIBUTION_TOKENS:
            raise BadReply("a distribution has the wrong size, or repeats a token")
        _check_tokens(row.tokens, vocabulary_size)
        if not (
            all(weight > 0 for weight in row.weights) and math.isclose(sum(row.weights), 1, abs_tol=1e-3)
        ):
            raise BadReply("a distribution's weights are not positive with a sum of 1")
        rows.append(row)
    drawn_from = [rows[parent + 1] for parent in tree.parents]
    if not all(token in row.tokens for token, row in zip(tree.tokens, drawn_from, strict=True)):
        raise BadReply("a token is not in the distribution that it was drawn from")
    return drawn_from


def read_cost(message: pb.StepCost) -> StepCost:
    return StepCost(plausible_seconds(message.floor_seconds), plausible_seconds(message.row_seconds))


def plausible_seconds(seconds: float) -> float:
    return min(seconds, 60.0) if seconds > 1e-6 else 1e-6  # NaN too


def _check_tokens(tokens: Sequence[int], vocabulary_size: int) -> None:
    if not all(0 <= token < vocabulary_size for token in tokens):
        raise BadReply(f"a token id is outside 0 to {vocabulary_size - 1}")
