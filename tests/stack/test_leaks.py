"""Whatever ends a request, its pages and sessions come back."""

import asyncio
from contextlib import AsyncExitStack

import grpc
import pytest

from paceline_services.network.transport import open_channel
from tests.gateway.http_client import COMPLETIONS, client_for
from tests.services.eventually import eventually
from tests.stack.gate import holding, open_requests
from tests.stack.harness import (
    ADAPTIVE_POLICY,
    SMALL_DRAFT,
    Client,
    drafting,
    engine,
    failure,
    gateway,
    metric,
    proposer,
    verifier,
)
from tests.stack.models import endless
from tests.stack.prompts import prompt_of, reference
from tests.stack.scripted import scripted


def held_by(running):
    return metric(running, "proposer_sessions") + metric(running, "proposer_kv_cache_usage_perc")


def start_streams(stack, count, seed):
    return [stack.stream(prompt_of(40 + index, seed), max_tokens=400) for index in range(count)]


async def read_all(call):
    return [part async for part in call]


async def drop(stack, calls):
    """Returns once the verifier knows."""
    for call in calls:
        call.cancel()
    scheduler = stack.verifier.service.api.loaded.decoder.scheduler
    await eventually(lambda: all(each.finish_reason for each in (*scheduler.running, *scheduler.waiting)))


async def test_streams_dropped_while_queued_in_prefill_or_verifying_leave_nothing(tiny):
    model, small = tiny(tokenizer=endless()), engine(max_num_seqs=8, max_num_batched_tokens=48)
    moments = [
        lambda spans: not spans[-1].outputs,
        lambda spans: any(span.parents for span in spans),
        lambda spans: sum(bool(span.parents) for span in spans) >= 4,
        lambda spans: len(spans) == 8,
    ]
    async with drafting(model, tiny(noise=0.01), engine=small, speculate_ahead="on") as stack:
        for seed, moment in enumerate(moments):
            with holding(stack, moment) as gate:
                calls = start_streams(stack, 50, seed)
                await gate.reached()
                await eventually(lambda: open_requests(stack) == 50)
                await drop(stack, calls)
            await eventually(lambda: open_requests(stack) == 0 and held_by(stack.proposer) == 0)
            assert (await stack.status())[0].kv_pages_used == 0
        assert stack.metric("request_success_total", finished_reason="abort") == 200
        assert (await stack.generate(prompt_of(40))).tokens == reference(model, prompt_of(40))
        await eventually(lambda: held_by(stack.proposer) == 0)


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("api", ["grpc", "http"])
async def test_a_client_that_disconnects_frees_its_request_when_the_running_step_ends(tiny, api, stream):
    prompt, options = prompt_of(9), {"max_tokens": 400, "n": 2}

    async def call(stack):
        """On a connection of its own, which closes when this is cancelled."""
        if api == "http":
            async with client_for(stack.gateway.service.http_url) as http:
                await http.post(COMPLETIONS, json={"prompt": prompt, "stream": stream, **options})
        else:
            async with open_channel(stack.gateway.address) as channel:
                client = Client(channel)
                await (
                    read_all(client.stream(prompt, **options))
                    if stream
                    else client.generate(prompt, **options)
                )

    async with drafting(tiny(tokenizer=endless()), tiny(noise=0.01)) as stack:
        with holding(stack, lambda spans: spans[0].start > 20) as gate:
            calling = asyncio.create_task(call(stack))
            await gate.reached()
            steps, tokens = stack.metric("step_seconds_count"), stack.metric("generation_tokens_total")
            await drop(stack, [calling])
        await eventually(lambda: open_requests(stack) == 0 and held_by(stack.proposer) == 0)
        assert stack.metric("step_seconds_count") == steps + 1
        assert stack.metric("generation_tokens_total") == tokens
        assert stack.metric("request_success_total", finished_reason="abort") == 2
        assert (await stack.status())[0].kv_pages_used == 0


async def test_streams_dropped_while_a_draft_is_awaited_leave_nothing(tiny):
    may_reply = asyncio.Event()

    async def held_back(asked):
        await may_reply.wait()
        return asked.reply([1, 2])

    async with (
        scripted(held_back, step_seconds=SMALL_DRAFT.floor) as fake,
        drafting(tiny(tokenizer=endless()), proposers=[fake]) as stack,
    ):
        calls = start_streams(stack, 8, 0)
        await eventually(lambda: fake.sessions and open_requests(stack) == 8)
        await drop(stack, calls)
        may_reply.set()
        await eventually(lambda: not fake.sessions and not open_requests(stack))
        assert (await stack.status())[0].kv_pages_used == 0


async def test_a_verifier_that_goes_away_leaves_nothing_on_its_proposer(tiny):
    async with proposer(tiny(), step_cost=SMALL_DRAFT) as drafts, AsyncExitStack() as doomed:
        target = await doomed.enter_async_context(
            verifier(tiny(tokenizer=endless()), drafts, **ADAPTIVE_POLICY)
        )
        async with gateway(target) as stack:
            with holding(stack, lambda spans: spans[0].parents) as gate:
                calls = start_streams(stack, 4, 0)
                await gate.reached()
                assert held_by(drafts)
                await doomed.aclose()
            await eventually(lambda: held_by(drafts) == metric(drafts, "proposer_verifiers") == 0)
            for call in calls:
                assert (await failure(read_all(call))).code() == grpc.StatusCode.UNAVAILABLE
