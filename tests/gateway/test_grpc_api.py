import logging

import grpc
import pytest
from google.rpc import error_details_pb2
from grpc_status import rpc_status

from paceline.v1 import generation_pb2 as pb
from paceline_services.errors import invalid_argument
from tests.gateway.fake_verifier import FakeVerifier, gateway_over, paused
from tests.gateway.grpc_client import HELLO, STREAM_HELLO, failure, read_all
from tests.services.eventually import eventually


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


async def test_a_tokenization_and_a_failure_give_back_the_id_that_the_log_has(caplog):
    caplog.set_level(logging.INFO, "paceline.requests")
    async with gateway_over(FakeVerifier()) as stack:
        headers = await stack.stub.Tokenize(pb.TokenizeRequest(prompt="x")).initial_metadata()
        error = await failure(stack.stub.Generate(pb.GenerateRequest()))
    logged = [each.fields["request_id"] for each in caplog.records if each.name == "paceline.requests"]
    assert logged == [headers["x-request-id"], error.trailing_metadata()["x-request-id"]]


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_fault_of_the_gateway_is_logged_and_not_shown(streamed, monkeypatch, caplog):
    monkeypatch.setattr("paceline_gateway.service.prefix_key", lambda request: {}["secret"])
    async with gateway_over(FakeVerifier()) as stack:
        stub = stack.stub
        error = await failure(
            read_all(stub.GenerateStream(STREAM_HELLO)) if streamed else stub.Generate(HELLO)
        )
    assert error.code() == grpc.StatusCode.INTERNAL
    assert "secret" in caplog.text
    assert "secret" not in error.details()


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


@pytest.mark.parametrize("streamed", [False, True])
async def test_cancelling_a_call_frees_the_request_on_the_verifier(streamed):
    fake = paused()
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
