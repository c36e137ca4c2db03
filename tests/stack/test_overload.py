"""A verifier with more work than places, and with readers that fall behind."""

import asyncio

import grpc

from paceline.internal.v1 import verifier_pb2, verifier_pb2_grpc
from paceline.v1 import generation_pb2 as pb
from paceline_services.errors import read_error
from paceline_services.network.transport import open_channel
from paceline_verifier.api.response_stream import Responses
from paceline_verifier.inputs import admission
from paceline_verifier.outputs import processor
from tests.services.eventually import eventually
from tests.stack.gate import holding, open_requests
from tests.stack.harness import engine, failure, request, serve
from tests.stack.prompts import prompt_of, reference

PROMPT = prompt_of(13)


def direct(channel, **fields):
    call = verifier_pb2.GenerateRequest(request=request(PROMPT, pb.GenerateStreamRequest), **fields)
    return verifier_pb2_grpc.VerifierServiceStub(channel).Generate(call)


async def test_a_full_queue_refuses_new_requests_and_has_places_for_moved_ones(tiny):
    async with (
        serve(tiny(), engine=engine(max_num_seqs=1), max_waiting_requests=1) as stack,
        open_channel(stack.verifier.address) as channel,
    ):
        with holding(stack):
            calls = asyncio.gather(stack.generate(PROMPT), stack.generate(PROMPT))
            await eventually(lambda: open_requests(stack) == 2)
            error = read_error(await failure(stack.generate(PROMPT)))
            assert (error.status, error.retry_after) == (grpc.StatusCode.RESOURCE_EXHAUSTED, 1)
            assert "--max-waiting-requests" in error.message
            moved = [direct(channel, moved=True) for _ in range(2)]
            await eventually(lambda: open_requests(stack) == 4)
            assert await direct(channel, moved=True).code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        assert [each.tokens for each in await calls] == [reference(tiny(), PROMPT)] * 2
        for call in moved:
            assert [reply async for reply in call][-1].response.usage.completion_tokens
        assert len((await stack.stub.Generate(request(PROMPT, n=5))).choices) == 5  # alone, any request fits


async def test_a_queued_request_has_heartbeats_and_says_so_when_it_leaves_the_queue(tiny):
    async with (
        serve(tiny(), engine=engine(max_num_seqs=1)) as stack,
        open_channel(stack.verifier.address) as channel,
    ):
        with holding(stack) as gate:
            first = stack.stub.Generate(request(PROMPT))
            await gate.reached()
            call = direct(channel, heartbeat_seconds=0.01)
            while not (reply := await call.read()).HasField("admitted"):
                assert not reply.queued
            assert [reply.queued, (await call.read()).queued, (await call.read()).queued] == [True] * 3
        while (reply := await call.read()).queued:
            pass
        assert not reply.HasField("response")
        await first


async def test_a_drain_hands_back_a_request_that_is_still_being_admitted(tiny):
    async with serve(tiny()) as stack, open_channel(stack.verifier.address) as channel:
        stack.verifier.service.api.loaded.grammars.compiler.compile = lambda *_: asyncio.Future()
        asked = request(PROMPT, pb.GenerateStreamRequest, structured_output={"regex": "a"})
        call = verifier_pb2_grpc.VerifierServiceStub(channel).Generate(
            verifier_pb2.GenerateRequest(request=asked, heartbeat_seconds=600)
        )
        await call.read()
        await stack.verifier.lifecycle.drain(0)
        error = read_error(await failure(call.read()))
    assert (error.status, error.retry_after) == (grpc.StatusCode.UNAVAILABLE, 1)  # so it is no suspect


async def test_an_answer_that_nobody_reads_does_not_pile_up(tiny, monkeypatch):
    monkeypatch.setattr(admission, "_UNREAD_ENTRIES", 30)
    monkeypatch.setattr(processor, "_UNREAD_SECONDS", 0)
    reading, wait = asyncio.Event(), Responses._wait

    async def blocked(responses, changed):
        await reading.wait()
        return await wait(responses, changed)

    async with serve(tiny()) as stack:
        monkeypatch.setattr(Responses, "_wait", blocked)
        call = stack.stub.Generate(
            request(PROMPT, max_tokens=400, ignore_eos=True, logprobs=2, speculation=False)
        )
        await eventually(lambda: stack.metric("request_success_total", finished_reason="error"))
        assert stack.metric("generation_tokens_total") == 11
        reading.set()
        error = await failure(call)
    assert error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert "more than 10 tokens behind" in error.details()
