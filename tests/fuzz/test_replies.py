"""Whatever a proposer sends, a session keeps a sound tree or none."""

import math

from paceline.internal.v1 import draft_pb2 as pb
from paceline_engine.drafting.calibration import Calibration
from paceline_engine.drafting.growth import Limits
from paceline_services.protocol.drafts import EMPTY_PREFIX_HASH, extend_hash
from paceline_verifier.speculation.draft import merge
from tests.fuzz.mutation import CASES, fuzz, mutate_message
from tests.verifier.speculation.test_session import PROMPT, Conversation

TREE = {"tokens": [4, 5, 6, 7], "parents": [-1, -1, 0, 1], "probabilities": [0.5, 0.25, 1, 1]}
ROW = {"tokens": [4, 5, 6, 7], "weights": [0.25] * 4}


async def test_draft_replies():
    def attempt(dice):
        rejection = dice.random() < 0.5
        talk = Conversation(rejection=rejection)
        talk.session.ask(
            Limits(max_depth=2, max_nodes=5, max_children=2, branching=[2, 1] if rejection else [])
        )
        for _ in range(2):
            reply = pb.TreeReply(
                outcome=pb.TREE_OUTCOME_OK,
                prefix_length=len(PROMPT),
                prefix_hash=extend_hash(EMPTY_PREFIX_HASH, PROMPT),
                tree=TREE,
                distributions=[ROW] * 3 * rejection,
                compute_seconds=0.001,
            )
            for _ in range(dice.randint(1, 2)):
                mutate_message(dice, dice.choice([reply, reply.tree]))
            talk.session.link.deliver(reply)

            guess = talk.session.guess(Calibration())
            tree, rows = guess.tree, guess.drawn_from
            assert all(0 <= token < 10 for token in tree.tokens)
            assert all(-1 <= parent < node for node, parent in enumerate(tree.parents))
            assert len(rows) == (len(tree) if rejection else 0)
            assert all(math.isclose(sum(row.weights), 1, abs_tol=1e-3) for row in rows)
            assert 0 <= talk.overhead() < math.inf
            draft = merge([guess], 4, keep_all=True)
            assert all(0 <= value <= 1 for value in draft.values)
            if talk.session.ended:
                break
            talk.commit(dice.choice([[], [4], [5, 7], [9]]))
        return "refused" if talk.counted("invalid") else "taken"

    outcomes = fuzz(attempt)
    assert min(outcomes["refused"], outcomes["taken"]) > CASES / 50
