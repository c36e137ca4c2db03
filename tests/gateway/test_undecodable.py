"""gRPC requests that are malformed, missing or too large to parse."""

import asyncio
import logging
import random

import grpc
import pytest
from google.protobuf.message import DecodeError

from paceline.v1 import generation_pb2 as pb
from paceline_gateway.access import byte_budget
from paceline_services.errors import RequestError, read_error
from paceline_services.network.transport import MAX_MESSAGE_BYTES, open_channel
from paceline_services.serving import request_parsing
from tests.gateway.fake_verifier import FakeVerifier, gateway_over, paused
from tests.gateway.grpc_client import HELLO, failure, read_all
from tests.services.eventually import eventually

SERVICE = "/paceline.v1.GenerationService/"
METHODS = [SERVICE + each.name for each in pb.DESCRIPTOR.services_by_name["GenerationService"].methods]
KEYLESS = [
    "/grpc.health.v1.Health/Check",
    "/grpc.health.v1.Health/Watch",
    "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
]
KEY = [("authorization", "Bearer k")]


async def refusal(stack, method, data, metadata=None):
    async with open_channel(stack.gateway.address) as channel:
        return await failure(read_all(channel.unary_stream(method)(data, metadata=metadata)))


def spoiled(request):
    return request.SerializeToString().replace(b"@@", b"\xc3\x28")


def errors(caplog):
    return [record for record in caplog.records if record.levelno >= logging.ERROR]


async def test_bytes_that_are_not_protobuf_are_an_invalid_argument_on_every_rpc(caplog):
    async with gateway_over(FakeVerifier(), api_keys=("k",)) as stack:
        for method in METHODS + KEYLESS:
            for data in (b"\xff", b"\x0a\x05a", b"\x00\x00", b'{"prompt": "x"}'):
                error = await refusal(stack, method, data, KEY)
                assert error.code() == grpc.StatusCode.INVALID_ARGUMENT, method
                assert "not a valid protobuf message" in error.details()
                assert "grpc-status-details-bin" in error.trailing_metadata()
        for method in METHODS:
            assert (await refusal(stack, method, b"\xff")).code() == grpc.StatusCode.UNAUTHENTICATED
    labels = {"method": "Generate", "model_name": "", "team": "", "code": "INVALID_ARGUMENT"}
    assert stack.gateway.registry.get_sample_value("paceline_gateway_requests_total", labels) == 4
    assert not errors(caplog)


async def test_invalid_utf_8_is_refused_with_its_field(caplog):
    chat = pb.Chat(messages=[pb.ChatMessage(content="fine"), pb.ChatMessage(content="ab@@")])
    stops = pb.SamplingOptions(stop=["@@"])
    async with gateway_over(FakeVerifier()) as stack:
        for method, request, field, byte in [
            ("Generate", pb.GenerateRequest(prompt="@@"), "prompt", 0),
            ("Generate", pb.GenerateRequest(prompt="x", sampling=stops), "sampling.stop[0]", 0),
            ("GenerateStream", pb.GenerateStreamRequest(chat=chat), "chat.messages[1].content", 2),
            ("Tokenize", pb.TokenizeRequest(model="@@"), "model", 0),
        ]:
            raw = await refusal(stack, SERVICE + method, spoiled(request))
            error = read_error(raw)
            assert (error.status, error.field) == (grpc.StatusCode.INVALID_ARGUMENT, field)
            assert error.message == f"{field} is not valid UTF-8 at byte {byte}"
            assert raw.trailing_metadata()["x-request-id"]
    assert not errors(caplog)


async def test_a_request_that_is_missing_late_or_too_large_is_refused_and_frees_its_place(
    monkeypatch, caplog
):
    async with (
        gateway_over(FakeVerifier(), max_open_requests=1) as stack,
        open_channel(stack.gateway.address) as channel,
    ):
        generate = channel.stream_unary(SERVICE + "Generate")
        assert "without a request" in (await failure(generate(iter([])))).details()
        with monkeypatch.context() as patch:
            patch.setattr(request_parsing, "_MESSAGE_SECONDS", 0.05)
            assert "did not arrive" in (await failure(generate())).details()
        error = await refusal(stack, SERVICE + "Tokenize", bytes(MAX_MESSAGE_BYTES + 1))
        assert error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        await asyncio.sleep(0.05)
        assert await stack.stub.Generate(HELLO)
    assert not errors(caplog)


async def test_a_flood_of_empty_parts_is_refused_before_it_is_decoded():
    one = pb.GenerateRequest(chat=pb.Chat(messages=[pb.ChatMessage()] * 1000)).SerializeToString()
    async with gateway_over(FakeVerifier()) as stack:
        error = await refusal(stack, SERVICE + "Generate", one * 1000)  # protobuf merges the copies
    assert (error.code(), error.details()) == (
        grpc.StatusCode.INVALID_ARGUMENT,
        "the request has more than 262,144 fields and list items",
    )


async def test_a_flood_of_ids_is_refused_before_it_is_decoded():
    one = pb.GenerateRequest(tokens=pb.TokenIds(ids=[1] * 1000)).SerializeToString()
    with pytest.raises(RequestError, match="more than 6,291,456 token ids"):
        await request_parsing.decode(one * 6300, pb.GenerateRequest)


async def test_large_requests_count_against_the_tenants_budget(monkeypatch):
    monkeypatch.setattr(byte_budget, "_UNCHARGED_BYTES", 1000)
    monkeypatch.setattr(byte_budget, "TENANT_REQUEST_BYTES", 5000)
    fake, large = paused(), pb.GenerateRequest(prompt="a" * 5000)
    async with gateway_over(fake) as stack:
        first = stack.stub.Generate(large)
        await eventually(lambda: fake.open_calls == 1)
        error = read_error(await failure(stack.stub.Generate(large)))
        fake.resume.set()
        assert (await first).choices == (await stack.stub.Generate(large)).choices
    assert (error.status, error.retry_after) == (grpc.StatusCode.RESOURCE_EXHAUSTED, 1)


async def test_the_longest_chat_and_a_long_list_of_ids_are_decoded():
    call = pb.ToolCall(id="a", name="f", arguments="{}")
    message = pb.ChatMessage(role="assistant", content="é" * 20, tool_calls=[call])
    for request in (
        pb.GenerateRequest(chat=pb.Chat(messages=[message] * 16384)),
        pb.GenerateRequest(tokens=pb.TokenIds(ids=range(1 << 19))),
    ):
        assert await request_parsing.decode(request.SerializeToString(), pb.GenerateRequest) == request


async def test_the_check_of_large_requests_refuses_just_what_protobuf_refuses(monkeypatch):
    sampling = pb.SamplingOptions(
        temperature=0.5, seed=7, stop=["é"], logit_bias={3: 1.0}, stop_token_ids=[9]
    )
    chat = pb.Chat(messages=[pb.ChatMessage(role="user", content="héllo")])
    valid = pb.GenerateRequest(model="m", chat=chat, sampling=sampling).SerializeToString()
    monkeypatch.setattr(request_parsing, "_UNCHECKED_BYTES", 0)  # so that it counts as large
    rng, accepted = random.Random(0), 0
    for _ in range(2000):
        data = bytearray(valid)
        data[rng.randrange(len(data))] = rng.randrange(256)
        try:
            expected = pb.GenerateRequest.FromString(bytes(data))
        except DecodeError:
            with pytest.raises(RequestError):
                await request_parsing.decode(bytes(data), pb.GenerateRequest)
        else:
            decoded = await request_parsing.decode(bytes(data), pb.GenerateRequest)
            assert decoded.SerializeToString() == expected.SerializeToString()
            accepted += 1
    assert 200 < accepted < 1800
