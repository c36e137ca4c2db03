"""What the gateway knows of its verifiers, and which one a request reaches."""

import asyncio

import grpc

from paceline.v1 import generation_pb2 as pb
from tests.gateway.fake_verifier import FakeVerifier, gateway_over
from tests.gateway.grpc_client import HELLO, STREAM_HELLO, failure, read_all
from tests.services.eventually import eventually


async def test_requests_reach_the_verifier_of_their_model():
    small, large = FakeVerifier("small", words=["s"]), FakeVerifier("large", words=["l"])
    async with gateway_over(small, large) as stack:
        for model in ("small", "large"):
            answer = await stack.stub.Generate(pb.GenerateRequest(model=model, prompt="x"))
            assert answer.choices[0].text == model[0]
        error = await failure(stack.stub.Generate(pb.GenerateRequest(model="é" * 50_000, prompt="x")))
    assert error.code() == grpc.StatusCode.NOT_FOUND
    assert "large, small" in error.details()


async def test_concurrent_streams_spread_before_any_poll_shows_the_load():
    fakes = [FakeVerifier(), FakeVerifier(), FakeVerifier(running_requests=9)]
    for fake in fakes:
        fake.pause_after = 1
    async with gateway_over(*fakes, poll_interval=600) as stack:
        calls = [stack.stub.GenerateStream(STREAM_HELLO) for _ in range(6)]
        await asyncio.gather(*(call.read() for call in calls))
        assert [fake.open_calls for fake in fakes] == [3, 3, 0]
        for call in calls:
            call.cancel()


async def test_requests_with_one_long_prefix_go_to_one_verifier():
    fakes = FakeVerifier(), FakeVerifier()
    async with gateway_over(*fakes) as stack:
        for ending in "abc":
            await stack.stub.Generate(pb.GenerateRequest(prompt="shared " * 50 + ending))
            await read_all(
                stack.stub.GenerateStream(pb.GenerateStreamRequest(prompt="shared " * 50 + ending))
            )
    assert sorted(len(fake.requests) for fake in fakes) == [0, 6]


async def test_the_gateway_is_ready_only_while_a_verifier_is():
    fake = FakeVerifier(ready=False, detail="loading")
    async with gateway_over(fake) as stack:
        assert not stack.gateway.lifecycle.ready
        assert (await failure(stack.stub.Generate(HELLO))).code() == grpc.StatusCode.UNAVAILABLE
        fake.status.ready = True
        await stack.gateway.wait_ready()
        await stack.stops[0]()
        await eventually(lambda: not stack.gateway.lifecycle.ready)
        assert (await failure(stack.stub.Generate(HELLO))).code() == grpc.StatusCode.UNAVAILABLE
        (status,) = (await stack.stub.GetStatus(pb.GetStatusRequest())).verifiers
    assert (status.model, status.ready) == ("tiny", False)
    assert status.detail.startswith("unreachable")


async def test_a_stream_outlives_its_verifier_leaving_dns():
    leaving = FakeVerifier("leaving")
    leaving.pause_after = 1
    async with gateway_over(leaving) as behind, gateway_over(FakeVerifier()) as stack:
        fleet = stack.gateway.service.fleet
        following = asyncio.create_task(fleet.follow(behind.addresses[0]))
        await eventually(lambda: sum(status.ready for status in fleet.statuses()) == 2)
        stream = stack.stub.GenerateStream(pb.GenerateStreamRequest(model="leaving", prompt="x"))
        await eventually(lambda: leaving.open_calls == 1)
        following.cancel()
        await eventually(lambda: len(fleet.statuses()) == 1)
        leaving.resume.set()
        assert len(await read_all(stream)) == 3
        await asyncio.wait([following])


async def test_status_is_fresh_and_models_are_listed_with_their_least_context():
    fakes = [
        FakeVerifier(has_chat_template=True),
        FakeVerifier(has_chat_template=True, max_model_len=64),
        FakeVerifier("loading", ready=False),
    ]
    async with gateway_over(*fakes, poll_interval=600) as stack:
        fakes[0].status.kv_pages_used = 7
        verifiers = (await stack.stub.GetStatus(pb.GetStatusRequest())).verifiers
        models = (await stack.stub.ListModels(pb.ListModelsRequest())).models
    assert {each.address: each.kv_pages_used for each in verifiers} == dict(
        zip(stack.addresses, [7, 0, 0], strict=True)
    )
    assert list(models) == [pb.Model(id="tiny", max_model_len=64, has_chat_template=True)]
