import asyncio

import grpc
import pytest
from google.rpc import error_details_pb2
from grpc_status import rpc_status

from paceline.v1 import generation_pb2 as pb
from paceline_services.errors import invalid_argument, unavailable
from tests.gateway.fake_verifier import FakeVerifier, gateway_over
from tests.services.eventually import eventually

HELLO = pb.GenerateRequest(prompt="hello")
STREAM_HELLO = pb.GenerateStreamRequest(prompt="hello")


async def failure(call):
    with pytest.raises(grpc.aio.AioRpcError) as raised:
        await call
    return raised.value


async def read_all(call):
    return [part async for part in call]


@pytest.mark.parametrize(
    ("unary", "stream"),
    [(pb.GenerateRequest, pb.GenerateStreamRequest), (pb.GenerateResponse, pb.GenerateStreamResponse)],
)
def test_the_unary_and_streaming_messages_have_the_same_fields(unary, stream):
    def fields(message):
        return [(f.name, f.number, f.type, f.message_type, f.is_repeated) for f in message.DESCRIPTOR.fields]

    assert fields(unary) == fields(stream)


async def test_a_whole_answer_is_the_sum_of_its_stream():
    async with gateway_over(FakeVerifier()) as stack:
        parts = await read_all(stack.stub.GenerateStream(STREAM_HELLO))
        whole = await stack.stub.Generate(HELLO)
    assert [part.choices[0].text for part in parts] == ["one", " two", " three"]
    assert list(whole.choices) == [
        pb.Choice(text="one two three", token_ids=[0, 1, 2], finish_reason=pb.FINISH_REASON_LENGTH)
    ]
    assert (whole.usage, whole.speculation) == (parts[-1].usage, parts[-1].speculation)
    assert {whole.model, *(part.model for part in parts)} == {"tiny"}


async def test_every_field_of_interleaved_choices_is_joined():
    def part(index, word, **fields):
        lists = {"logprobs": [{"token": word}], "tool_calls": [{"id": word}], "spans": [{"text": word}]}
        return pb.Choice(
            index=index, text=word, reasoning=word.upper(), token_ids=[ord(word)], **lists, **fields
        )

    words = [
        part(1, "a", prompt_logprobs=[{"token": "p"}]),
        part(0, "x", finish_reason=pb.FINISH_REASON_STOP),
        part(1, "b", finish_reason=pb.FINISH_REASON_TOOL_CALLS),
    ]
    async with gateway_over(FakeVerifier(words=words)) as stack:
        first, second = (await stack.stub.Generate(HELLO)).choices
    assert first == words[1]
    assert second == pb.Choice(
        index=1,
        text="ab",
        reasoning="AB",
        token_ids=[97, 98],
        finish_reason=pb.FINISH_REASON_TOOL_CALLS,
        prompt_logprobs=[{"token": "p"}],
        logprobs=[{"token": "a"}, {"token": "b"}],
        tool_calls=[{"id": "a"}, {"id": "b"}],
        spans=[{"text": "a"}, {"text": "b"}],
    )


async def test_only_a_request_without_a_seed_gets_a_random_one():
    fake = FakeVerifier()
    async with gateway_over(fake) as stack:
        for request in (HELLO, HELLO, pb.GenerateRequest(prompt="", sampling=pb.SamplingOptions(seed=0))):
            await stack.stub.Generate(request)
    assert [each.seed_is_random for each in fake.requests] == [True, True, False]
    first, second, given = (each.request.sampling for each in fake.requests)
    assert first.seed != second.seed
    assert given == pb.SamplingOptions(seed=0)


async def test_the_request_id_is_the_callers_or_a_new_one():
    fake = FakeVerifier()
    async with gateway_over(fake) as stack:
        call = stack.stub.Generate(HELLO, metadata=[("x-request-id", "abc")])
        assert (await call).id == (await call.initial_metadata())["x-request-id"] == "abc"
        stream = stack.stub.GenerateStream(STREAM_HELLO)
        assert {part.id for part in await read_all(stream)} == {fake.requests[1].request_id}
        assert (await stream.initial_metadata())["x-request-id"] == fake.requests[1].request_id
        error = await failure(stack.stub.Generate(HELLO, metadata=[("x-request-id", "a" * 129)]))
    assert fake.requests[0].request_id == "abc"
    assert "x-request-id must be at most 128" in error.details()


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


async def test_an_invalid_request_never_reaches_a_verifier():
    fake = FakeVerifier()
    async with gateway_over(fake) as stack:
        request = pb.GenerateStreamRequest(prompt="x", sampling=pb.SamplingOptions(temperature=float("nan")))
        error = await failure(read_all(stack.stub.GenerateStream(request)))
    assert error.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert not fake.requests


async def test_a_verifiers_refusal_passes_through_with_its_details_and_no_retry():
    refusal = invalid_argument("prompt", "has 200 tokens; the limit is 128")
    fakes = [FakeVerifier(error=refusal), FakeVerifier(error=refusal)]
    async with gateway_over(*fakes) as stack:
        call = stack.stub.Generate(HELLO)
        error = await failure(call)
        status = await rpc_status.aio.from_call(call)
    assert (error.code(), error.details()) == (refusal.status, refusal.message)
    bad_request = error_details_pb2.BadRequest()
    assert any(detail.Unpack(bad_request) for detail in status.details)
    assert bad_request.field_violations[0].field == "prompt"
    assert sum(len(fake.requests) for fake in fakes) == 1


async def test_a_verifiers_long_message_is_clipped_once():
    async with gateway_over(FakeVerifier(error=invalid_argument("prompt", "삼" * 5000))) as stack:
        error = await failure(stack.stub.Generate(HELLO))
    assert error.details() == "prompt " + "삼" * 330 + "..."


async def test_a_verifier_that_died_unnoticed_costs_no_request():
    async with gateway_over(FakeVerifier(), FakeVerifier(running_requests=1), poll_interval=600) as stack:
        await stack.stops[0]()
        assert len(await read_all(stack.stub.GenerateStream(STREAM_HELLO))) == 3
        assert (await stack.stub.Tokenize(pb.TokenizeRequest(prompt="ab"))).token_ids == [97, 98]
        # Only the first found it out.
        assert (
            stack.gateway.registry.get_sample_value("paceline_gateway_retries_total", {"model_name": "tiny"})
            == 1
        )


async def test_losing_a_verifier_that_cannot_resume_restarts_a_unary_call_and_ends_a_stream():
    failing = FakeVerifier(error=unavailable("going"), fail_after=1)
    spare = FakeVerifier(running_requests=1)
    async with gateway_over(failing, spare) as stack:
        assert (await stack.stub.Generate(HELLO)).choices[0].text == "one two three"
        assert failing.requests == spare.requests
        stream = stack.stub.GenerateStream(STREAM_HELLO)
        assert (await stream.read()).choices[0].text == "one"
        assert (await failure(stream.read())).code() == grpc.StatusCode.UNAVAILABLE
    assert len(spare.requests) == 1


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


@pytest.mark.parametrize("streamed", [False, True])
async def test_cancelling_a_call_frees_the_request_on_the_verifier(streamed):
    fake = FakeVerifier()
    fake.pause_after = 1
    async with gateway_over(fake) as stack:
        call = stack.stub.GenerateStream(STREAM_HELLO) if streamed else stack.stub.Generate(HELLO)
        await eventually(lambda: fake.open_calls == 1)
        call.cancel()
        await eventually(lambda: fake.open_calls == 0)
        assert stack.gateway.registry.get_sample_value("paceline_gateway_open_requests") == 0


async def test_the_deadline_reaches_the_verifier():
    fake = FakeVerifier()
    async with gateway_over(fake) as stack:
        await stack.stub.Generate(HELLO)
        await stack.stub.Generate(HELLO, timeout=1000)
    assert fake.deadlines == [None, pytest.approx(1000, rel=0.1)]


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


async def test_a_client_cannot_create_label_values():
    async with gateway_over(FakeVerifier()) as stack:
        await stack.stub.Generate(HELLO)
        await failure(stack.stub.Generate(pb.GenerateRequest(model="invented", prompt="x")))
    counts = {
        (sample.labels["model_name"], sample.labels["code"]): sample.value
        for metric in stack.gateway.registry.collect()
        for sample in metric.samples
        if sample.name == "paceline_gateway_requests_total"
    }
    assert counts == {("tiny", "OK"): 1, ("", "NOT_FOUND"): 1}


async def test_requests_with_one_long_prefix_go_to_one_verifier():
    fakes = FakeVerifier(), FakeVerifier()
    async with gateway_over(*fakes) as stack:
        for ending in "abc":
            await stack.stub.Generate(pb.GenerateRequest(prompt="shared " * 50 + ending))
            await read_all(
                stack.stub.GenerateStream(pb.GenerateStreamRequest(prompt="shared " * 50 + ending))
            )
    assert sorted(len(fake.requests) for fake in fakes) == [0, 6]
