"""One draft model and its sessions, without a socket."""

import functools
import random

import pytest
from prometheus_client import CollectorRegistry

from paceline.internal.v1 import draft_pb2 as pb
from paceline_engine.batch import Span
from paceline_engine.loading.checkpoint import Checkpoint
from paceline_engine.loading.loader import load_runner
from paceline_engine.sampling.sampler import Sampling, top_tokens
from paceline_engine.tree import ROOT
from paceline_proposer.drafter import Drafter
from paceline_proposer.handshake import Terms
from paceline_proposer.metrics import DraftMetrics, ProposerMetrics
from paceline_proposer.stream import Stream
from paceline_services.protocol.drafts import EMPTY_PREFIX_HASH, extend_hash
from paceline_verifier.speculation.remote.drawn import read_distributions
from paceline_verifier.speculation.remote.validation import read_tree
from tests.stack.harness import TINY_PAGE_BYTES, PinnedCost, engine
from tests.stack.prompts import VOCABULARY, prompt_of

LIMITS = {"max_depth": 4, "max_nodes": 12, "max_children": 3}


@functools.cache
def runner_of(model, pages):
    settings = engine(kv_cache_memory_bytes=pages * TINY_PAGE_BYTES)
    return load_runner(Checkpoint(model, settings), settings)


def drafter_of(model, pages=64, **changes):
    metrics = DraftMetrics(ProposerMetrics(CollectorRegistry()), "draft")
    return Drafter("draft", runner_of(model, pages), None, PinnedCost(8e-3, 1e-3), engine(**changes), metrics)


def connect(drafter, vocabulary=VOCABULARY):
    terms = Terms("target", vocabulary, {"draft": drafter}, [])
    return Stream(terms, ProposerMetrics(CollectorRegistry()), pytest.fail)


def ask(stream, session, tokens, known=0, *, options=None, limits=LIMITS, **fields):
    opening = None if known else {"draft": "draft", "top_p": 1} | (options or {})
    request = pb.TreeRequest(
        session=session, open=opening, known_length=known, tokens=tokens, limits=limits, **fields
    )
    stream.apply(pb.Work(requests=[request]))


async def work(drafter, steps=10_000):
    """The sessions of each step."""
    served = []
    while drafter.busy and len(served) < steps:
        if planned := drafter.plan():
            await drafter.step(planned)
            served.append(list(planned))
    return served


def paths_of(tree):
    paths = {ROOT: []}
    for node, (token, parent) in enumerate(zip(tree.tokens, tree.parents, strict=True)):
        paths[node] = [*paths[parent], token]
    return paths


@pytest.mark.parametrize("temperature", [0, 0.8])
async def test_whatever_was_committed_before_a_tree_is_what_a_fresh_reading_would_give(tiny, temperature):
    drafter, fresh = drafter_of(tiny(), max_num_batched_tokens=20), runner_of(tiny(), 16)
    stream, dice, how = connect(drafter), random.Random(0), Sampling(temperature, key=5)
    context, delta = [], prompt_of(25)
    for _ in range(60):
        ahead = {"verifying": {}, "seconds": 60} if dice.random() < 0.3 else None
        ask(stream, 1, delta, len(context), options={"temperature": temperature, "noise_key": 5}, ahead=ahead)
        context += delta
        # A request that is drafting ahead may be replaced at any step.
        await work(drafter, dice.randint(0, 4) if ahead else 10_000)
        reply = stream.outbox.pop(1, None)
        if reply is None:
            assert ahead
            delta = [dice.randrange(VOCABULARY)]
            continue
        assert (reply.prefix_length, reply.prefix_hash) == (
            len(context),
            extend_hash(EMPTY_PREFIX_HASH, context),
        )
        tree = read_tree(reply.tree, VOCABULARY, 256 if ahead else 12)
        paths = paths_of(tree)
        assert tree
        for parent in set(tree.parents):
            tokens = context + paths[parent]
            best = dict(
                top_tokens(fresh.run([Span(tokens, 0, range(16))]).logits[0].numpy(), how, len(tokens), 4)
            )
            for node in (node for node, above in enumerate(tree.parents) if above == parent):
                assert tree.probabilities[node] == pytest.approx(best[tree.tokens[node]], abs=1e-4)
        delta = dice.choice(list(paths.values())) + dice.choices(range(VOCABULARY), k=dice.randint(0, 1))
    stream.close()
    assert (drafter.sessions, drafter.allocator.used) == ({}, 0)


async def test_a_drawn_tree_has_the_shape_asked_for_and_is_drawn_anew_each_time(tiny):
    drafter, trees = drafter_of(tiny()), set()
    stream = connect(drafter)
    for known in (0, 9, 9, 9):
        ask(
            stream,
            1,
            prompt_of(9)[known:],
            known,
            options={"temperature": 2},
            limits={"branching": [2, 2, 1]},
        )
        await work(drafter)
        reply = stream.outbox.pop(1)
        trees.add(tree := read_tree(reply.tree, VOCABULARY, 10))
        assert len(read_distributions(reply.distributions, tree, [2, 2, 1], VOCABULARY)) == 10
    assert len(trees) == 4


async def test_no_guess_is_outside_the_targets_vocabulary(tiny):
    drafter = drafter_of(tiny())
    ask(stream := connect(drafter, vocabulary=10), 1, prompt_of(9))
    await work(drafter)
    assert max(stream.outbox[1].tree.tokens) < 10


async def test_a_verifier_with_many_sessions_cannot_keep_another_out_of_the_steps(tiny):
    drafter = drafter_of(tiny(), max_num_seqs=2)
    greedy, modest = connect(drafter), connect(drafter)
    for session in range(20):
        ask(greedy, session, prompt_of(2, session))
    ask(modest, 0, prompt_of(2))
    while not modest.outbox:
        (sessions,) = await work(drafter, 1)
        assert modest.outbox or modest in {scheduled.stream for scheduled in sessions}
    await work(drafter)
    assert [reply.outcome for reply in greedy.outbox.values()] == [pb.TREE_OUTCOME_OK] * 20


async def test_a_verifier_that_holds_every_page_gives_some_up_to_another(tiny):
    drafter = drafter_of(tiny(), pages=4)
    greedy, modest = connect(drafter), connect(drafter)
    for session in range(4):
        ask(greedy, session, prompt_of(9, session))
    await work(drafter)
    assert drafter.allocator.free == 0
    greedy.outbox.clear()
    ask(modest, 0, prompt_of(10))
    await work(drafter)
    assert modest.outbox[0].tree.tokens
    assert [reply.outcome for reply in greedy.outbox.values()] == [pb.TREE_OUTCOME_DECLINED]


async def test_drafting_ahead_cannot_starve_while_another_verifier_keeps_asking(tiny):
    drafter = drafter_of(tiny())
    waiting, ahead = connect(drafter), connect(drafter)
    ask(ahead, 0, prompt_of(30), ahead={"seconds": 60})
    for session in range(60):
        ask(waiting, session, prompt_of(2, session))
        await work(drafter, 1)
    assert ahead.outbox


async def test_a_session_that_is_unknown_or_at_another_length_must_be_opened_again(tiny):
    stream = connect(drafter := drafter_of(tiny()))
    ask(stream, 1, prompt_of(9))
    ask(stream, 1, [1], known=8)
    ask(stream, 2, [1], known=9)
    assert [reply.outcome for reply in stream.outbox.values()] == [pb.TREE_OUTCOME_UNKNOWN_SESSION] * 2
    assert not drafter.sessions


@pytest.mark.parametrize(
    "flaw",
    [
        {"options": {"draft": "other"}},
        {"options": {"temperature": float("nan")}},
        {"options": {"top_p": 0}},
        {"limits": {"branching": [16, 16, 16]}},
        {"limits": {"branching": [0]}},
        {"ahead": {"verifying": {"tokens": [1]}}},
    ],
    ids=str,
)
async def test_a_senseless_request_is_declined_and_its_neighbour_served(tiny, flaw):
    stream = connect(drafter := drafter_of(tiny()))
    ask(stream, 1, prompt_of(9), **flaw)
    ask(stream, 2, prompt_of(9))
    await work(drafter)
    assert [stream.outbox[each].outcome for each in (1, 2)] == [pb.TREE_OUTCOME_DECLINED, pb.TREE_OUTCOME_OK]


async def test_a_failed_step_drops_its_sessions_and_their_pages(tiny, monkeypatch):
    stream = connect(drafter := drafter_of(tiny()))
    monkeypatch.setattr(drafter.runner, "run", lambda spans, moves: 1 / 0)
    ask(stream, 1, prompt_of(9))
    await work(drafter)
    assert (stream.outbox[1].outcome, drafter.allocator.used) == (pb.TREE_OUTCOME_DECLINED, 0)


async def test_where_text_repeats_a_step_grows_several_levels_of_the_same_tree(tiny):
    options = {"penalties": {"logit_bias": {7: 100, 8: 100}}}  # so the draft goes round in short loops
    limits = {"max_depth": 12, "max_nodes": 12, "max_children": 1}
    trees, steps = [], []
    for per_row in (8e-3, 1e-3):  # no row to spare, and several
        drafter = drafter_of(tiny())
        drafter.cost.per_row = per_row
        stream = connect(drafter)
        ask(stream, 1, [7, 7, 7, 8, 8, 8, 7, 8], options=options, limits=limits)
        steps.append(len(await work(drafter)))
        trees.append(stream.outbox[1].tree)
    assert len(trees[0].tokens) == 12
    assert trees[0] == trees[1]
    assert steps[0] == 12
    assert steps[1] <= 9
