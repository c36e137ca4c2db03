"""Errors, deadlines and cancellation, through a real gateway."""

import asyncio
import time

import grpc
import pytest

from paceline import AsyncClient, Client, PacelineError
from paceline_services.errors import unavailable
from tests.gateway.fake_verifier import FakeVerifier, gateway_over, paused
from tests.services.eventually import eventually


@pytest.fixture(params=["sync", "async"])
def failure(request):
    """Reads a stream to its end with either client, and returns its error."""

    async def failure(fake, client_timeout=None, **options):
        async with gateway_over(fake) as stack:
            address = stack.gateway.address
            with pytest.raises(PacelineError) as raised:  # noqa: PT012
                if request.param == "sync":
                    with Client(address, timeout=client_timeout) as client:
                        await asyncio.to_thread(list, client.stream("x", **options))
                else:
                    async with AsyncClient(address, timeout=client_timeout) as client:
                        [part async for part in client.stream("x", **options)]
        return raised.value

    return failure


async def test_a_refusal_names_the_field(failure):
    error = await failure(FakeVerifier(), top_p=2)
    assert (error.code, error.field) == (grpc.StatusCode.INVALID_ARGUMENT, "sampling.top_p")
    assert (error.retry_after, error.message.endswith("got 2.0")) == (None, True)


async def test_a_failure_in_mid_stream_says_when_to_retry(failure):
    error = await failure(FakeVerifier(error=unavailable("gone"), fail_after=1))
    assert (error.code, error.field, error.retry_after) == (grpc.StatusCode.UNAVAILABLE, None, 1.0)


@pytest.mark.parametrize("timeouts", [{"client_timeout": 0.02}, {"client_timeout": 1000, "timeout": 0.02}])
async def test_a_timeout_ends_the_call(failure, timeouts):
    assert (await failure(paused(), **timeouts)).code == grpc.StatusCode.DEADLINE_EXCEEDED


async def test_break_cancels_a_stream_that_is_still_referred_to():
    def first(stream):
        for part in stream:
            return part.text

    fake = paused()
    async with gateway_over(fake) as stack:
        with Client(stack.gateway.address) as client:
            stream = client.stream("x")
            assert await asyncio.to_thread(first, stream) == "one"
            await eventually(lambda: fake.open_calls == 0)
        async with AsyncClient(stack.gateway.address) as client:
            stream = client.stream("x")
            async for _ in stream:
                assert fake.open_calls == 1
                break
            await eventually(lambda: fake.open_calls == 0)


async def read(stream):
    return [part async for part in stream]


async def test_the_end_of_a_with_block_cancels_a_stream_and_ends_its_reader_quietly():
    fake = paused()
    async with gateway_over(fake) as stack:
        with Client(stack.gateway.address) as client:
            with client.stream("x") as stream:
                reader = asyncio.create_task(asyncio.to_thread(list, stream))
                await eventually(lambda: fake.open_calls == 1)
            assert len(await reader) <= 1
            await eventually(lambda: fake.open_calls == 0)
        async with AsyncClient(stack.gateway.address) as client:
            async with client.stream("x") as stream:
                reader = asyncio.create_task(read(stream))
                await eventually(lambda: fake.open_calls == 1)
            assert len(await reader) <= 1
            await eventually(lambda: fake.open_calls == 0)


either_call = pytest.mark.parametrize(
    "call", [lambda client: read(client.stream("x")), lambda client: client.generate("x")]
)


@either_call
async def test_closing_a_client_fails_its_open_calls_and_cancels_no_task(call):
    fake = paused()
    async with gateway_over(fake) as stack:
        async with AsyncClient(stack.gateway.address) as client:
            task = asyncio.create_task(call(client))
            await eventually(lambda: fake.open_calls == 1)
        await asyncio.wait([task])
    assert not task.cancelled()
    assert task.exception().code == grpc.StatusCode.CANCELLED


@either_call
async def test_cancelling_a_task_cancels_its_call(call):
    fake = paused()
    async with gateway_over(fake) as stack, AsyncClient(stack.gateway.address) as client:
        task = asyncio.create_task(call(client))
        await eventually(lambda: fake.open_calls == 1)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        await eventually(lambda: fake.open_calls == 0)


async def test_threads_that_start_together_share_one_channel(monkeypatch):
    opened, open_channel = [], grpc.insecure_channel

    def slowly(target, options):
        opened.append(target)
        time.sleep(0.05)
        return open_channel(target, options)

    monkeypatch.setattr(grpc, "insecure_channel", slowly)
    async with gateway_over(FakeVerifier()) as stack:
        with Client(stack.gateway.address) as client:
            assert all(await asyncio.gather(*(asyncio.to_thread(client.list_models) for _ in range(4))))
    assert len(opened) == 1
