"""Checks what a proposer sends. Nothing in a reply is trusted."""

from collections.abc import Sequence

from paceline.internal.v1 import draft_pb2 as pb
from paceline_engine.cost import StepCost
from paceline_engine.tree import ROOT, Tree


class BadReply(Exception):
    pass


def read_tree(message: pb.DraftTree, vocabulary_size: int, max_nodes: int) -> Tree:
    count = len(message.tokens)
    if count > max_nodes:
        raise BadReply(f"{count} nodes, where at most {max_nodes} were asked for")
    if not count == len(message.parents) == len(message.probabilities):
        raise BadReply("tokens, parents and probabilities differ in number")
    tree = Tree(tuple(message.tokens), tuple(message.parents), tuple(message.probabilities))
    check_tokens(tree.tokens, vocabulary_size)
    if not all(ROOT <= parent < node for node, parent in enumerate(tree.parents)):
        raise BadReply("a parent does not come before its child")
    if not all(0 <= probability <= 1 for probability in tree.probabilities):
        raise BadReply("a probability is not between 0 and 1")
    return tree


def read_cost(message: pb.StepCost) -> StepCost:
    if not message.HasField("terms"):
        return StepCost(plausible_seconds(message.floor_seconds), plausible_seconds(message.row_seconds))
    return StepCost(
        plausible_seconds(message.terms.weights_seconds),
        plausible_seconds(message.terms.row_seconds),
        plausible_seconds(message.terms.cached_token_seconds, least=0.0),
        plausible_seconds(message.terms.attended_token_seconds, least=0.0),
    )


def plausible_seconds(seconds: float, least: float = 1e-6) -> float:
    return min(seconds, 60.0) if seconds > least else least  # also for NaN


def check_tokens(tokens: Sequence[int], vocabulary_size: int) -> None:
    if not all(0 <= token < vocabulary_size for token in tokens):
        raise BadReply(f"a token id is outside 0 to {vocabulary_size - 1}")
