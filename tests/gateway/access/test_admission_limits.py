"""Too many requests, and clients that do not read."""

import asyncio
import json

import grpc

from paceline.v1 import generation_pb2_grpc
from paceline_gateway.http_api.body import parsing
from paceline_services.errors import read_error
from tests.gateway.fake_verifier import FakeVerifier, gateway_over, paused
from tests.gateway.grpc_client import HELLO, STREAM_HELLO, failure, read_all
from tests.gateway.http_client import COMPLETIONS, error_of, http_over
from tests.services.eventually import eventually

FLOOD = ["x" * (1 << 18)] * 400  # more than all the buffers on the way


def gauge(stack, name):
    return stack.gateway.registry.get_sample_value(f"paceline_gateway_{name}")


async def post(stack, body, length=None):
    reader, writer = await asyncio.open_connection("127.0.0.1", stack.gateway.service.http_port)
    head = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length or len(body)}"
    writer.write(f"{head}\r\n\r\n{body}".encode())
    return reader, writer


async def test_a_full_gateway_refuses_with_a_hint_and_stays_healthy():
    fake = paused()
    async with http_over(fake, max_open_requests=2) as stack:
        calls = [stack.stub.Generate(HELLO) for _ in range(2)]
        await eventually(lambda: fake.open_calls == 2)
        error = read_error(await failure(stack.stub.Generate(HELLO)))
        assert (error.status, error.retry_after) == (grpc.StatusCode.RESOURCE_EXHAUSTED, 1)
        response = await stack.http.post(COMPLETIONS, json={"prompt": "x"})
        assert "--max-open-requests" in error_of(response, 429)["message"]
        assert (await stack.http.get("/health")).status_code == 200
        fake.resume.set()
        await asyncio.gather(*calls)
        assert await stack.stub.Generate(HELLO)


async def test_a_grpc_client_that_stops_reading_loses_its_request_and_holds_up_no_other():
    async with (
        gateway_over(flooding := FakeVerifier(words=FLOOD), send_timeout=0.3) as stack,
        grpc.aio.insecure_channel(stack.gateway.address, [("grpc.enable_http_proxy", 0)]) as channel,
    ):
        stub = generation_pb2_grpc.GenerationServiceStub(channel)
        stalled = stub.GenerateStream(STREAM_HELLO)
        await stalled.initial_metadata()
        flooding.words = ["short"] * len(FLOOD)
        assert await stub.Generate(HELLO)
        await eventually(lambda: gauge(stack, "slow_readers_total") and not flooding.open_calls)
        assert gauge(stack, "open_requests") == 0
        error = await failure(read_all(stalled))
    assert error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert "--send-timeout" in error.details()


async def test_an_http_client_that_stops_reading_loses_its_request():
    async with gateway_over(flooding := FakeVerifier(words=FLOOD), send_timeout=0.1) as stack:
        reader, writer = await post(stack, json.dumps({"prompt": "x", "stream": True}))
        await eventually(lambda: gauge(stack, "slow_readers_total") and not flooding.open_calls)
        assert gauge(stack, "open_requests") == 0
        assert b"[DONE]" not in await reader.read()
        writer.close()


async def test_a_whole_answer_that_is_not_read_does_not_stay_in_the_gateway():
    words = FLOOD[:80]
    async with gateway_over(FakeVerifier(words=words), send_timeout=0.1) as stack:
        reader, writer = await post(stack, json.dumps({"prompt": "x"}))
        await eventually(lambda: gauge(stack, "slow_readers_total"))
        assert gauge(stack, "open_requests") == 0
        assert len(await reader.read()) < sum(map(len, words))
        writer.close()


async def test_a_drain_waits_until_a_large_answer_has_been_read():
    words = FLOOD[:80]
    async with gateway_over(FakeVerifier(words=words)) as stack:
        reader, writer = await post(stack, json.dumps({"prompt": "x"}))
        await reader.readuntil(b"\r\n\r\n")
        start = await reader.readexactly(1 << 20)
        assert gauge(stack, "open_requests") == 1
        _, rest = await asyncio.gather(stack.stop(), reader.read())
        writer.close()
    assert json.loads(start + rest)["choices"][0]["text"] == "".join(words)


async def test_a_body_that_never_ends_gives_its_place_back(monkeypatch):
    monkeypatch.setattr(parsing, "_BODY_SECONDS", 0.05)
    async with gateway_over(FakeVerifier()) as stack:
        reader, writer = await post(stack, "{", length=100)
        assert b" 408 " in await reader.readline()
        await eventually(lambda: gauge(stack, "open_requests") == 0)
        writer.close()
