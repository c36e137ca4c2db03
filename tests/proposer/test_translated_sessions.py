"""A draft with another tokenizer and its sessions, without a socket."""

import asyncio
import random
from unittest.mock import patch

import pytest
from prometheus_client import CollectorRegistry

from paceline.internal.v1 import draft_pb2 as pb
from paceline_engine.drafting.translation.byte_tokenizer import ByteTokenizer
from paceline_engine.drafting.translation.translator import Translator
from paceline_engine.tree import MAX_TREE_NODES, Tree
from paceline_proposer.handshake import Terms
from paceline_proposer.metrics import ProposerMetrics
from paceline_proposer.stream import Stream
from paceline_proposer.worker import Worker
from paceline_services.serving.lifecycle import Lifecycle
from paceline_verifier.speculation.remote.validation import read_tree
from tests.engine.drafting.translation.test_translation import bytes_of, random_text
from tests.hybrids import HYBRIDS
from tests.proposer.test_drafter import ask, drafter_of, work
from tests.tiny import save_tiny
from tests.trained_tokenizers import TEXT, ids_of, trained

SIZE = len(trained("llama3"))
CHAIN = {"max_depth": 2, "max_nodes": 2, "max_children": 1}


def connect(drafter, later=lambda change: change()):
    translators = {"draft": Translator(bytes_of("llama3"), bytes_of("gpt2"))}
    terms = Terms("target", SIZE, {"draft": drafter}, [], translators)
    return Stream(terms, ProposerMetrics(CollectorRegistry()), later)


async def test_a_session_that_grew_in_rounds_guesses_what_a_fresh_one_does(tiny):
    drafter, rng = drafter_of(tiny(tokenizer=trained("gpt2"))), random.Random(0)
    stream, tokens, known = connect(drafter), ids_of("llama3", random_text(rng, parts=10)), 0
    while (length := known + rng.randint(1, 5)) < len(tokens):
        ask(stream, 1, tokens[known:length], known, limits=CHAIN)
        ask(stream, 2, tokens[:length], limits=CHAIN)
        await work(drafter)
        old, fresh = (read_tree(stream.outbox.pop(number).tree, SIZE, 2) for number in (1, 2))
        assert old.tokens[0] == fresh.tokens[0]
        known = length
    stream.close()
    assert drafter.allocator.usage == 0


async def test_a_round_takes_no_more_work_in_a_long_context(tiny):
    drafter = drafter_of(tiny(tokenizer=trained("gpt2"), max_position_embeddings=2048))
    stream, tokens = connect(drafter), ids_of("llama3", " " + TEXT * 14)
    known = len(tokens) - 16
    assert known > 700
    ask(stream, 1, tokens[:known], options={"prompt_length": known}, limits=CHAIN)
    await work(drafter)
    with (
        patch.object(ByteTokenizer, "encode", autospec=True, side_effect=ByteTokenizer.encode) as encode,
        patch.object(drafter.runner, "step", wraps=drafter.runner.step) as step,
    ):
        for start in range(known, len(tokens), 2):
            ask(stream, 1, tokens[start : start + 2], start, limits=CHAIN)
            await work(drafter)
            assert stream.outbox.pop(1).tree.tokens
    assert max(len(call.args[1]) for call in encode.call_args_list) < 100
    assert max(len(call.args[0][0].tokens) for call in step.call_args_list) < 24


@pytest.fixture
def small_slices(monkeypatch):
    monkeypatch.setattr("paceline_engine.drafting.translation.reader._SLICE_BYTES", 40)


async def test_other_sessions_are_served_while_a_long_prompt_is_translated(tiny, small_slices):
    drafter, later = drafter_of(tiny(tokenizer=trained("gpt2"))), []
    stream, tokens = connect(drafter, later.append), ids_of("llama3", " " + TEXT * 2)
    with patch.object(ByteTokenizer, "encode", autospec=True, side_effect=ByteTokenizer.encode) as encode:
        for session in (1, 2):
            ask(stream, session, tokens[:-1], options={"prompt_length": len(tokens) - 1}, limits=CHAIN)
        ask(stream, 1, tokens[-1:], len(tokens) - 1, limits=CHAIN)
        ask(stream, 3, tokens[:3], options={"prompt_length": 3}, limits=CHAIN)
        await work(drafter)
        assert list(stream.outbox) == [3]
        while later:
            assert len(later) == 1  # one slice a step, however many prompts wait
            later.pop()()
    assert max(len(call.args[1]) for call in encode.call_args_list) < 120
    ask(stream, 4, tokens, limits=CHAIN)
    await work(drafter)
    assert [stream.outbox[each].prefix_length for each in (1, 2)] == [len(tokens), len(tokens) - 1]
    assert stream.outbox[1].tree.tokens == stream.outbox[4].tree.tokens


@pytest.mark.parametrize("whole_stream", [False, True])
async def test_a_session_that_is_closed_during_translation_never_opens(tiny, small_slices, whole_stream):
    drafter, later = drafter_of(tiny(tokenizer=trained("gpt2"))), []
    stream, tokens = connect(drafter, later.append), ids_of("llama3", " " + TEXT)
    ask(stream, 1, tokens, options={"prompt_length": len(tokens)})
    if whole_stream:
        stream.close()
    else:
        stream.apply(pb.Work(closed_sessions=[1]))
    later.pop()()
    assert (later, drafter.sessions, stream.outbox) == ([], {}, {})


async def test_an_idle_worker_frees_the_event_loop_between_the_slices_of_a_prompt(tiny, small_slices):
    worker, tokens = Worker(Lifecycle(), 60), ids_of("llama3", " " + TEXT * 2)
    drafter = worker.drafters["draft"] = drafter_of(tiny(tokenizer=trained("gpt2")))
    stream, turns = connect(drafter, worker.between_steps), 0
    ask(stream, 1, tokens, options={"prompt_length": len(tokens)}, limits=CHAIN)
    running = asyncio.create_task(worker.run())
    while not drafter.sessions and turns < 1000:
        await asyncio.sleep(0)
        turns += 1
    await asyncio.wait_for(stream.has_replies.wait(), 30)
    running.cancel()
    assert 4 < turns < 1000


async def test_a_prompt_of_long_tokens_is_read_only_as_far_as_the_draft_could_hold(tiny):
    drafter = drafter_of(tiny(tokenizer=trained("gpt2")))
    tokens = [trained("llama3").convert_tokens_to_ids("<|start_header_id|>")] * 5000
    with patch.object(ByteTokenizer, "encode", autospec=True, side_effect=ByteTokenizer.encode) as encode:
        ask(stream := connect(drafter), 1, tokens, options={"prompt_length": len(tokens)})
    assert max(len(call.args[1]) for call in encode.call_args_list) <= 8 * drafter.runner.max_model_len
    await work(drafter)
    assert stream.outbox[1].prefix_length == len(tokens)
    assert read_tree(stream.outbox[1].tree, SIZE, 12)


@pytest.mark.parametrize(
    "tokens", [[SIZE + 5], [trained("llama3").convert_tokens_to_ids("<|begin_of_text|>")]]
)
async def test_a_context_that_spells_nothing_gets_a_tree(tiny, tokens):
    drafter = drafter_of(tiny(tokenizer=trained("gpt2")))
    ask(stream := connect(drafter), 1, tokens)
    await work(drafter)
    assert read_tree(stream.outbox[1].tree, SIZE, 12)


@pytest.mark.parametrize("family", ["llama", "lfm2"])
async def test_any_tokens_options_and_limits_get_a_valid_tree(tmp_path, family):
    config = {"max_position_embeddings": 64} | HYBRIDS.get(family, {})
    drafter = drafter_of(save_tiny(tmp_path, tokenizer=trained("gpt2"), **config))
    stream, rng = connect(drafter), random.Random(family)
    for session in range(8):
        bias = {rng.randrange(SIZE): rng.choice([-1e38, -3, 9, 1e38]) for _ in range(rng.choice([0, 40]))}
        options = {
            "temperature": rng.choice([0, 1e-5, 0.7, 1e300]),
            "top_k": rng.choice([0, 1]),
            "top_p": rng.choice([1, 0.1]),
            "prompt_length": rng.randrange(5),
            "end_tokens": [3, SIZE + 9],
            "penalties": {"logit_bias": bias, "min_tokens": 20},
        }
        known, tree = 0, Tree()
        for _ in range(5):
            tokens = [*rng.choice(tree.paths()), *rng.choices(range(SIZE), k=rng.choice([1, 1, 1, 60]))]
            limits = {name: rng.choice([0, 1, 3, 6]) for name in CHAIN}
            ahead = {"seconds": 0.005} if rng.random() < 0.3 else None
            fields = {"limits": limits, "ahead": ahead, "max_catch_up": rng.choice([0, 0, 5])}
            ask(stream, session, tokens, known, options=options, **fields)
            await work(drafter)
            reply, known = stream.outbox.pop(session), known + len(tokens)
            assert (reply.outcome, reply.prefix_length) == (pb.TREE_OUTCOME_OK, known)
            tree = read_tree(reply.tree, SIZE, MAX_TREE_NODES if ahead else max(1, limits["max_nodes"]))
        stream.close()
    assert drafter.allocator.usage == 0


async def test_a_request_for_draws_is_declined(tiny):
    drafter = drafter_of(tiny(tokenizer=trained("gpt2")))
    ask(stream := connect(drafter), 1, [5, 6], limits={"branching": [2, 1]})
    assert stream.outbox[1].outcome == pb.TREE_OUTCOME_DECLINED
    assert not drafter.sessions
