"""What a session makes of replies that come late, early or twice."""

import pytest
from prometheus_client import CollectorRegistry

from paceline.internal.v1 import draft_pb2 as pb
from paceline_engine.cost import StepCost
from paceline_engine.drafting.growth import Limits
from paceline_engine.drafting.rejection import shaped
from paceline_engine.sampling.processors import Penalties
from paceline_services.protocol.drafts import EMPTY_PREFIX_HASH, extend_hash
from paceline_verifier.metrics import VerifierMetrics
from paceline_verifier.speculation.remote.drawn import DrawnSession
from paceline_verifier.speculation.remote.handshake import Target
from paceline_verifier.speculation.remote.link import ProposerLink
from paceline_verifier.speculation.remote.opening import Opening
from paceline_verifier.speculation.remote.session import Session
from tests.verifier.sequences import sequence_of

PROMPT = [1, 2, 3]
CHAIN = {"tokens": [4, 5, 6], "parents": [-1, 0, 1], "probabilities": [1, 1, 1]}
LIMITS = Limits(max_depth=3, max_nodes=3, max_children=1)
TARGET = Target("target", None, 10, None, ())


class Unconnected(ProposerLink):
    def open(self, listener):
        self.deliver = listener
        return super().open(listener)


class Conversation:
    def __init__(self, **options):
        self._registry = CollectorRegistry()
        metrics = VerifierMetrics(self._registry, "target")
        self._link, self._sequence = Unconnected("", TARGET, 1.0, metrics), sequence_of(PROMPT, **options)
        self._link.costs = {"draft": StepCost(0.01, 0.001)}
        self.overhead = lambda: self._link.health.overhead
        kind = DrawnSession if options.get("rejection") else Session
        self.session = kind(self._link, "draft", self._sequence, Opening(PROMPT, Penalties(), ()))

    def commit(self, tokens):
        self._sequence.tokens += tokens
        self.session.follow(tokens)

    def reply(self, prefix=PROMPT, **fields):
        named = {"prefix_length": len(prefix), "prefix_hash": extend_hash(EMPTY_PREFIX_HASH, prefix)}
        self._link.deliver(pb.TreeReply(outcome=pb.TREE_OUTCOME_OK, tree=CHAIN, **named, **fields))

    def counted(self, outcome):
        labels = {"model_name": "target", "outcome": outcome}
        return self._registry.get_sample_value("paceline_spec_decode_replies_total", labels)


@pytest.mark.parametrize(("meanwhile", "left"), [([4], (5, 6)), ([4, 5, 6], ()), ([9], ()), ([4, 9], ())])
async def test_a_late_tree_is_kept_as_far_as_it_agrees_with_what_was_committed(meanwhile, left):
    talk = Conversation()
    talk.session.ask(LIMITS)
    talk.session.question.late = True
    talk.commit(meanwhile)
    talk.reply()
    assert (talk.session.tree.tokens, talk.counted("late")) == (left, 1)


async def test_a_tree_made_ahead_is_rooted_at_the_outcome_that_it_guessed():
    talk = Conversation()
    talk.session.ask_ahead(LIMITS, talk.session.tree, 1)
    talk.reply(ahead=True)
    talk.commit([4])
    assert (talk.session.tree.tokens, talk.session.tree.parents) == ((5, 6), (-1, 0))


async def test_an_old_reply_does_not_answer_a_new_question():
    talk = Conversation()
    talk.session.ask(LIMITS)
    talk.reply()
    talk.commit([9])
    talk.session.ask(LIMITS)
    talk.reply()
    assert talk.session.question
    assert (talk.session.tree.tokens, talk.counted("stale")) == ((), 1)


async def test_a_reply_for_other_tokens_of_the_same_length_ends_the_session():
    talk = Conversation()
    talk.session.ask(LIMITS)
    talk.reply([1, 2, 9])
    assert (talk.session.ended, talk.session.tree.tokens, talk.counted("invalid")) == (True, (), 1)


@pytest.mark.parametrize("late", [False, True])
async def test_a_drawn_tree_holds_only_for_the_round_that_asked_for_it(late):
    talk = Conversation(rejection=True)
    talk.session.ask(shaped(LIMITS, 3, 1))
    talk.session.question.late = late
    talk.reply(distributions=[{"tokens": [token], "weights": [1]} for token in CHAIN["tokens"]])
    assert len(talk.session.tree) == len(talk.session.drawn_from) == (0 if late else 3)
    talk.commit([4])
    assert (talk.session.tree.tokens, talk.session.drawn_from) == ((), ())


async def test_compute_time_beyond_the_reported_costs_counts_as_overhead():
    talk = Conversation()
    for _ in range(3):
        talk.session.ask(LIMITS)
        talk.session.question.sent_at -= 10
        talk.reply(compute_seconds=10)
    assert talk.overhead() > 9.9
