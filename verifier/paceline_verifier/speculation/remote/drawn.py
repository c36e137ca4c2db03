"""A session under rejection sampling, whose trees come with the distributions that they were drawn from."""

import math
from collections.abc import Sequence

from paceline.internal.v1 import draft_pb2 as pb
from paceline_engine.drafting import rejection
from paceline_engine.drafting.calibration import Calibration
from paceline_engine.drafting.growth import Limits
from paceline_engine.tree import Distribution, Tree
from paceline_verifier.speculation.draft import Guess
from paceline_verifier.speculation.remote.session import Question, Session
from paceline_verifier.speculation.remote.validation import BadReply, check_tokens
from paceline_verifier.speculation.snapshot import Order


class DrawnSession(Session):
    """A draw is valid only in the round that asked for it, so no tree is made ahead, used late or kept."""

    works_ahead = False
    drawn_from: Sequence[Distribution] = ()

    def limits_of(self, order: Order) -> Limits:
        return rejection.shaped(order.limits, *order.shape)

    def guess(self, calibration: Calibration) -> Guess:
        chances = rejection.chances(self.tree, calibration.first_child_rate)
        return Guess(self._draft, self.tree, chances, self.drawn_from)

    def follow(self, committed: list[int]) -> None:
        self.tree, self.drawn_from = Tree(), ()

    def _keep(self, reply: pb.TreeReply, tree: Tree, question: Question | None, since: list[int]) -> None:
        if question:
            size = self.link.target.vocabulary_size
            rows = read_distributions(reply.distributions, tree, question.limits.branching, size)
            self.tree, self.drawn_from = (Tree(), ()) if question.late or since else (tree, rows)


def read_distributions(
    messages: Sequence[pb.Distribution], tree: Tree, branching: Sequence[int], vocabulary_size: int
) -> list[Distribution]:
    """What each node was drawn from. The shape, fixed before the draw, may only end early."""
    if tree.parents != rejection.shape_parents(branching)[: len(tree)]:
        raise BadReply("the tree does not have the shape that was asked for")
    if len(messages) != len(set(tree.parents)):
        raise BadReply("there is not one distribution for each parent")
    rows = []
    for message in messages:
        row = Distribution(tuple(message.tokens), tuple(message.weights))
        if (
            not len(row.weights)
            == len(set(row.tokens))
            == len(row.tokens)
            <= rejection.MAX_DISTRIBUTION_TOKENS
        ):
            raise BadReply("a distribution has the wrong size, or repeats a token")
        check_tokens(row.tokens, vocabulary_size)
        if not (
            all(weight > 0 for weight in row.weights) and math.isclose(sum(row.weights), 1, abs_tol=1e-3)
        ):
            raise BadReply("a distribution's weights are not positive with a sum of 1")
        rows.append(row)
    drawn_from = [rows[parent + 1] for parent in tree.parents]
    if not all(token in row.tokens for token, row in zip(tree.tokens, drawn_from, strict=True)):
        raise BadReply("a token is not in the distribution that it was drawn from")
    return drawn_from
