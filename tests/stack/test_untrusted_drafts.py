"""A proposer that lies, stalls or dies costs speed and nothing else."""

import asyncio
import math
from contextlib import AsyncExitStack

import pytest

from paceline.internal.v1 import draft_pb2
from paceline.v1 import generation_pb2 as pb
from tests.services.eventually import eventually
from tests.stack.gate import holding, in_one_batch
from tests.stack.harness import SMALL_DRAFT, drafting, fixed_drafting, proposer, proposer_states
from tests.stack.models import endless
from tests.stack.prompts import VOCABULARY, accepted, prompt_of, reference
from tests.stack.scripted import knowing, scripted, when_awaited

PROMPT, NEIGHBOUR = prompt_of(13), prompt_of(21)

LIES = {
    "an id of the vocabulary size": lambda asked: asked.reply([VOCABULARY]),
    "the id -1": lambda asked: asked.reply([-1]),
    "a parent cycle": lambda asked: asked.reply([1, 2], parents=[1, 0]),
    "too many nodes": lambda asked: asked.reply([1] * 300),
    "NaN": lambda asked: asked.reply([1], probabilities=[math.nan]),
    "lists of unequal length": lambda asked: asked.reply([1, 2], parents=[-1]),
    "another prefix": lambda asked: asked.reply([1], prefix_hash=1),
    "no outcome": lambda asked: asked.reply([1], outcome=draft_pb2.TREE_OUTCOME_UNSPECIFIED),
}


@pytest.fixture
def model(tiny):
    return tiny(tokenizer=endless())


@pytest.fixture
def truth(model):
    return when_awaited(knowing(*(prompt + reference(model, prompt) for prompt in (PROMPT, NEIGHBOUR))))


async def drafting_resumes(stack, model):
    async with asyncio.timeout(60):
        while True:
            answer = await stack.generate(PROMPT)
            assert answer.tokens == reference(model, PROMPT)
            if accepted([answer]):
                return


async def test_bad_drafts_are_counted_and_harm_neither_their_request_nor_its_neighbour(model, truth):
    async with scripted() as fake, fixed_drafting(model, proposers=[fake]) as stack:
        for name, lie in LIES.items():
            fake.script = truth
            await drafting_resumes(stack, model)
            lies = [lie]  # told once, so that the proposer is not set aside
            fake.script = when_awaited(
                lambda asked, lies=lies: (lies.pop() if lies and asked.context[:13] == PROMPT else truth)(
                    asked
                )
            )
            before = stack.metric("spec_decode_replies_total", outcome="invalid")
            answers = await in_one_batch(stack, [stack.generate(PROMPT), stack.generate(NEIGHBOUR)])
            assert [each.tokens for each in answers] == [
                reference(model, PROMPT),
                reference(model, NEIGHBOUR),
            ], name
            assert answers[1].speculation.accepted_tokens == 18, name
            assert stack.metric("spec_decode_replies_total", outcome="invalid") == before + 1, name


async def test_a_proposer_that_always_lies_is_set_aside_until_it_mends(model, truth):
    async with (
        scripted(LIES["NaN"], step_seconds=SMALL_DRAFT.floor) as fake,
        drafting(model, proposers=[fake]) as stack,
    ):
        assert (await stack.generate(PROMPT)).tokens == reference(model, PROMPT)
        assert stack.metric("spec_decode_replies_total", outcome="invalid") >= 2
        assert stack.metric("spec_decode_num_draft_tokens_total") == 0
        fake.script = truth
        await drafting_resumes(stack, model)


async def test_a_reply_sent_twice_is_used_once(model, truth):
    async with (
        scripted(when_awaited(lambda asked: [truth(asked)] * 2)) as fake,
        fixed_drafting(model, proposers=[fake]) as stack,
    ):
        answer = await stack.generate(PROMPT)
        assert answer.tokens == reference(model, PROMPT)
        assert answer.speculation == pb.SpeculationStats(rounds=5, drafted_tokens=18, accepted_tokens=18)
        assert stack.metric("spec_decode_replies_total", outcome="stale")
        assert stack.metric("spec_decode_replies_total", outcome="invalid") == 0


async def test_a_proposer_that_replies_late_is_not_waited_for_and_used_again_once_it_is_quick(model, truth):
    may_reply = asyncio.Event()

    async def held_back(asked):
        await may_reply.wait()
        return truth(asked)

    async with (
        scripted(held_back, step_seconds=SMALL_DRAFT.floor) as fake,
        drafting(model, proposers=[fake], max_draft_wait=0.2) as stack,
    ):
        with holding(stack, lambda spans: spans[0].start == len(PROMPT) + 5) as gate:
            answer = asyncio.create_task(stack.generate(PROMPT))
            await gate.reached()
            assert stack.metric("spec_decode_missed_deadlines_total")
            may_reply.set()
        assert (await answer).tokens == reference(model, PROMPT)
        await drafting_resumes(stack, model)


async def test_a_proposer_that_never_replies_is_given_up_and_used_again_once_it_does(model, truth):
    async with (
        scripted(lambda asked: None, step_seconds=SMALL_DRAFT.floor) as fake,
        drafting(model, proposers=[fake], max_draft_wait=0.2) as stack,
    ):
        for _ in range(4):
            assert (await stack.generate(PROMPT)).tokens == reference(model, PROMPT)
        assert 1 <= stack.metric("spec_decode_missed_deadlines_total") <= 2
        fake.script = truth
        await drafting_resumes(stack, model)


async def test_a_forgotten_session_is_opened_again_with_the_whole_context(model, truth):
    def forgetful(asked):
        in_second_round = len(asked.context) == len(PROMPT) + 6 and asked.request.known_length
        return (
            asked.reply(outcome=draft_pb2.TREE_OUTCOME_UNKNOWN_SESSION) if in_second_round else truth(asked)
        )

    async with scripted(forgetful) as fake, fixed_drafting(model, proposers=[fake]) as stack:
        answer = await stack.generate(PROMPT)
    assert answer.tokens == reference(model, PROMPT)
    _, reopening = (asked.request for asked in fake.asked if asked.request.HasField("open"))
    assert list(reopening.tokens[: len(PROMPT) + 6]) == PROMPT + answer.tokens[:6]
    assert accepted([answer]) > 4


async def test_a_crash_during_a_round_changes_no_token_and_the_stream_is_opened_again(model, truth):
    def crash_once(asked):
        if fake.streams == 1 and len(asked.context) == len(PROMPT) + 6:
            raise RuntimeError("out of memory")
        return truth(asked)

    async with scripted(crash_once) as fake, fixed_drafting(model, proposers=[fake]) as stack:
        assert (await stack.generate(PROMPT)).tokens == reference(model, PROMPT)
        await drafting_resumes(stack, model)
        assert fake.streams == 2


async def test_a_request_drafts_on_with_a_proposer_that_restarts_in_its_middle(model, truth, port):
    async with AsyncExitStack() as first, AsyncExitStack() as later:
        fake = await first.enter_async_context(scripted(truth, name=model, port=port))
        stack = await later.enter_async_context(fixed_drafting(model, proposers=[fake], speculative_width=1))
        with holding(stack, lambda spans: spans[0].parents) as gate:
            answer = asyncio.create_task(stack.generate(PROMPT))
            await gate.reached()
            await first.aclose()
            await eventually(lambda: proposer_states(stack.verifier) == [pb.PROPOSER_STATE_UNREACHABLE])
            await later.enter_async_context(proposer(model, port=port))
            await eventually(lambda: proposer_states(stack.verifier) == [pb.PROPOSER_STATE_READY])
        assert (await answer).tokens == reference(model, PROMPT)
        assert accepted([await answer]) == 18


async def test_the_metrics_of_drafts_that_are_half_right_say_so(model):
    text = PROMPT + reference(model, PROMPT, 34)

    def half_right(asked):
        tokens = asked.continuation(text)
        return asked.reply(
            [*tokens[:2], *((token + 1) % VOCABULARY for token in tokens[2:])] if len(tokens) == 4 else []
        )

    async with scripted(when_awaited(half_right)) as fake, fixed_drafting(model, proposers=[fake]) as stack:
        idle = [sample for family in stack.verifier.registry.collect() for sample in family.samples]
        assert not any(math.isnan(sample.value) for sample in idle)
        assert stack.metric("generation_tokens_total") == stack.metric("request_success_total") == 0

        answer = await stack.generate(PROMPT, max_tokens=34)
        await eventually(lambda: stack.metric("request_success_total", finished_reason="length") == 1)
        assert answer.speculation == pb.SpeculationStats(rounds=10, drafted_tokens=40, accepted_tokens=20)
        expected = {
            "spec_decode_num_drafts_total": 10,
            "spec_decode_num_draft_tokens_total": 40,
            "spec_decode_num_accepted_tokens_total": 20,
            "prompt_tokens_total": 13,
            "generation_tokens_total": 34,
            "time_to_first_token_seconds_count": 1,
            "inter_token_latency_seconds_count": 33,
            "e2e_request_latency_seconds_count": 1,
            "num_requests_running": 0,
            "kv_cache_usage_perc": 0,
        }
        assert {name: stack.metric(name) for name in expected} == expected
        by_depth = [
            stack.metric("spec_decode_num_accepted_tokens_per_pos_total", position=each) for each in "012"
        ]
        assert by_depth == [10, 10, 0]
