"""Several proposers for one verifier, and several verifiers for one proposer."""

import asyncio

from paceline.v1 import generation_pb2 as pb
from tests.services.eventually import eventually
from tests.stack.gate import in_one_batch
from tests.stack.harness import (
    ADAPTIVE_POLICY,
    SMALL_DRAFT,
    fixed_drafting,
    gateway,
    metric,
    proposer,
    proposer_states,
    verifier,
)
from tests.stack.models import endless
from tests.stack.prompts import accepted, prompt_of, reference
from tests.stack.scripted import scripted

PROMPTS = [prompt_of(9, seed) for seed in range(8)]


def prompts_seen(fake):
    return {tuple(asked.context[:9]) for asked in fake.asked if not asked.is_probe}


async def test_sessions_spread_over_the_replicas_and_stay_there(tiny):
    async with (
        scripted() as one,
        scripted() as other,
        fixed_drafting(tiny(tokenizer=endless()), proposers=[one, other]) as stack,
    ):
        await in_one_batch(stack, [stack.generate(each) for each in PROMPTS])
    assert len(prompts_seen(one)) == len(prompts_seen(other)) == 4
    assert not prompts_seen(one) & prompts_seen(other)
    assert (
        sum(asked.request.HasField("open") and not asked.is_probe for asked in one.asked + other.asked) == 8
    )


async def test_new_sessions_avoid_a_replica_that_other_verifiers_keep_busy(tiny):
    async with scripted() as busy, scripted() as quiet:
        busy.foreign_sessions = 20
        async with fixed_drafting(tiny(tokenizer=endless()), proposers=[busy, quiet]) as stack:
            await stack.together(PROMPTS)
    assert (len(prompts_seen(busy)), len(prompts_seen(quiet))) == (0, 8)


async def test_a_replica_that_starts_later_takes_work(tiny, port):
    async with (
        scripted() as early,
        fixed_drafting(
            tiny(tokenizer=endless()), proposers=[early, f"127.0.0.1:{port}"], wait_for=None
        ) as stack,
    ):
        await eventually(lambda: pb.PROPOSER_STATE_READY in proposer_states(stack.verifier))
        await stack.together(PROMPTS)
        await eventually(lambda: not early.sessions)
        assert len(prompts_seen(early)) == 8
        async with scripted(port=port) as late:
            await eventually(lambda: stack.metric("spec_decode_proposers_ready") == 2)
            await in_one_batch(stack, [stack.generate(each) for each in PROMPTS])
        assert len(prompts_seen(late)) >= 4


async def test_one_proposer_drafts_for_two_verifiers_in_one_step(tiny):
    model = tiny(tokenizer=endless())
    async with (
        proposer(model, step_cost=SMALL_DRAFT) as shared,
        verifier(model, shared, served_model_name="one", **ADAPTIVE_POLICY) as one,
        verifier(model, shared, served_model_name="other", **ADAPTIVE_POLICY) as other,
        gateway(one, other) as stack,
    ):
        drafter, streams = shared.service.worker.drafters[model], []
        step = drafter.step

        async def counted(planned):
            if not streams:  # until the other verifier's request has come too
                await eventually(lambda: len(drafter.sessions) + len(shared.service.worker._changes) > 1)
            streams.append(len({scheduled.stream for scheduled in planned}))
            await step(planned)

        drafter.step = counted
        answers = await asyncio.gather(
            stack.generate(PROMPTS[0], model="one"), stack.generate(PROMPTS[1], model="other")
        )
        assert metric(shared, "proposer_verifiers") == 2
    assert [each.tokens for each in answers] == [reference(model, each) for each in PROMPTS[:2]]
    assert all(accepted([each]) for each in answers)
    assert max(streams) == 2
