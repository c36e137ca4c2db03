"""Where a request goes when its verifier is lost or full, with verifiers that have no model."""

import asyncio
from types import SimpleNamespace

import grpc
import pytest

from paceline.internal.v1 import verifier_pb2
from paceline.v1 import generation_pb2 as pb
from paceline_gateway.failover import retry, suspects
from paceline_gateway.fleet import registry
from paceline_services.errors import RequestError, overloaded, read_error, unavailable
from tests.gateway.fake_verifier import FakeVerifier, gateway_over
from tests.gateway.grpc_client import HELLO, STREAM_HELLO, failure, read_all
from tests.services.eventually import eventually

CUT = RequestError(grpc.StatusCode.UNAVAILABLE, None, "Socket closed")


class Mortal(FakeVerifier):
    """Crashes on any request, after `fail_after` words. The lower its `rank`, the sooner it is chosen."""

    def __init__(self, rank=0, fail_after=0, error=CUT, fingerprint="same", **options):
        super().__init__(
            error=error, fail_after=fail_after, fingerprint=fingerprint, running_requests=10 * rank, **options
        )

    async def fail(self, context):
        self.status.ready = False
        await super().fail(context)

    def restart(self):
        self.status.ready, self.error, self.instance = True, None, f"{self.instance}+"


def sound(rank, **options):
    return Mortal(rank, error=None, **options)


def calls_to(fakes):
    return [len(fake.requests) for fake in fakes]


async def words(call):
    return [part.choices[0].text async for part in call]


async def test_a_stream_that_gets_further_each_time_outlives_any_number_of_verifiers():
    fakes = [Mortal(0, 1), Mortal(1, 2), sound(2)]
    async with gateway_over(*fakes) as stack:
        assert await words(stack.stub.GenerateStream(STREAM_HELLO)) == ["one", " two", " three"]
    first, last = fakes[0].requests[0], fakes[2].requests[0]
    assert (last.request, last.moved) == (first.request, True)
    assert list(last.resume.choices) == [
        verifier_pb2.Delivered(token_ids=[0, 1], characters=7, speculation={})
    ]


async def test_another_computation_never_continues_a_stream_and_starts_a_whole_answer_over():
    lost, other = Mortal(0, 1), sound(1, fingerprint="other", words=["uno", " dos"])
    async with gateway_over(lost, other) as stack:
        error = await failure(read_all(stack.stub.GenerateStream(STREAM_HELLO)))
        assert error.code() == grpc.StatusCode.UNAVAILABLE
        assert "can continue its computation" in error.details()
        assert not other.requests
        lost.status.ready = True
        await stack.stub.GetStatus(pb.GetStatusRequest())
        assert (await stack.stub.Generate(HELLO)).choices[0].text == "uno dos"
    assert calls_to([lost, other]) == [2, 1]


async def test_a_broken_connection_to_the_only_verifier_costs_no_stream():
    class Flaky(Mortal):
        async def fail(self, context):
            self.error = None
            await context.abort(grpc.StatusCode.UNAVAILABLE, "Connection reset")

    async with gateway_over(Flaky(0, 1)) as stack:
        assert await words(stack.stub.GenerateStream(STREAM_HELLO)) == ["one", " two", " three"]


async def test_a_frozen_verifier_loses_its_calls():
    frozen, spare = sound(0), sound(1)
    frozen.pause_after = 1
    async with gateway_over(frozen, spare, verifier_timeout=1) as stack:
        stream = stack.stub.GenerateStream(STREAM_HELLO)
        assert (await stream.read()).choices[0].text == "one"
        frozen.frozen = True
        assert (await stack.stub.Tokenize(pb.TokenizeRequest(prompt="a"))).token_ids == [97]
        assert [(await stream.read()).choices[0].text for _ in range(2)] == [" two", " three"]
        await eventually(lambda: not frozen.open_calls)


@pytest.mark.parametrize("fails_again", [False, True])
async def test_a_verifier_that_comes_back_gets_one_more_try_at_a_queued_request(fails_again):
    first, second = Mortal(0), Mortal(1)
    first.queued = second.queued = True
    second.pause_after = 0
    async with gateway_over(first, second) as stack:
        answer = asyncio.ensure_future(stack.stub.Generate(HELLO))
        await eventually(
            lambda: second.requests and not stack.gateway.service.fleet.link(stack.addresses[0]).status.ready
        )
        first.status.ready, first.error = True, CUT if fails_again else None  # the same instance
        await eventually(lambda: all(each.ready for each in stack.gateway.service.fleet.replicas()))
        second.resume.set()
        if fails_again:
            assert (await failure(answer)).code() == grpc.StatusCode.UNAVAILABLE
        else:
            assert (await answer).choices[0].text == "one two three"
    assert calls_to([first, second]) == [2, 1]


async def test_a_verifier_that_only_froze_under_a_request_may_take_it_again():
    first, second = Mortal(0), sound(1)
    async with gateway_over(first, second) as stack:
        answer = asyncio.ensure_future(stack.stub.Generate(HELLO))
        await eventually(lambda: not stack.gateway.service.fleet.link(stack.addresses[0]).status.ready)
        first.status.ready, first.error = True, None  # the same instance
        assert (await answer).choices[0].text == "one two three"
    assert calls_to([first, second]) == [2, 0]


async def test_a_request_that_crashes_verifiers_gets_two_and_is_then_refused_for_a_while(monkeypatch):
    fakes = [Mortal(rank) for rank in range(4)]
    async with gateway_over(*fakes) as stack:
        for _ in range(3):
            error = await failure(stack.stub.Generate(HELLO))
            assert error.code() == grpc.StatusCode.INTERNAL
            assert "suspected of crashing" in error.details()
        assert calls_to(fakes) == [1, 1, 0, 0]
        fakes[2].error = None
        assert await stack.stub.Generate(pb.GenerateRequest(prompt="another"))
        monkeypatch.setattr(suspects, "_REMEMBERED_REQUESTS", 0)
        assert await stack.stub.Generate(HELLO)


async def test_a_suspect_never_gets_the_last_verifier_however_often_its_client_retries():
    fakes = [Mortal(0), Mortal(1)]
    async with gateway_over(*fakes, resume_wait=0) as stack:
        for _ in range(3):
            error = await failure(stack.stub.Generate(HELLO))
            assert error.code() == grpc.StatusCode.UNAVAILABLE
            assert "is spared it" in error.details()
    assert calls_to(fakes) == [1, 0]


async def test_a_retry_gets_a_verifier_that_was_the_only_one_all_along():
    async with gateway_over(only := Mortal(), resume_wait=0) as stack:
        assert (await failure(stack.stub.Generate(HELLO))).code() == grpc.StatusCode.UNAVAILABLE
        only.restart()
        await eventually(lambda: stack.gateway.service.fleet.replicas()[0].ready)
        assert (await stack.stub.Generate(HELLO)).choices[0].text == "one two three"


async def test_a_token_ends_the_suspicion_even_if_the_client_then_leaves():
    lost, second, third = fakes = [Mortal(0), sound(1), sound(2)]
    second.pause_after = 1
    async with gateway_over(*fakes, resume_wait=0) as stack:
        stream = stack.stub.GenerateStream(STREAM_HELLO)
        assert (await stream.read()).choices[0].text == "one"
        stream.cancel()
        await eventually(lambda: not second.open_calls)
        second.status.ready = False
        await eventually(lambda: sum(each.ready for each in stack.gateway.service.fleet.statuses()) == 1)
        assert await words(stack.stub.GenerateStream(STREAM_HELLO)) == ["one", " two", " three"]
    assert calls_to([lost, second, third]) == [1, 1, 1]


async def test_a_suspect_waits_for_a_second_verifier():
    lost, last = Mortal(0), sound(1)
    async with gateway_over(lost, last, resume_wait=600) as stack:
        call = stack.stub.Generate(HELLO)
        await eventually(lambda: not all(each.ready for each in stack.gateway.service.fleet.statuses()))
        assert not last.requests
        lost.restart()
        assert (await call).choices[0].text == "one two three"


@pytest.mark.parametrize("innocent", ["queued", "handed back", "begun"])
async def test_a_request_that_is_not_suspected_gets_the_last_verifier(innocent):
    lost = Mortal(0, int(innocent == "begun"), unavailable("going") if innocent == "handed back" else CUT)
    lost.queued = innocent == "queued"
    async with gateway_over(lost, sound(1), resume_wait=0) as stack:
        assert await words(stack.stub.GenerateStream(STREAM_HELLO)) == ["one", " two", " three"]


@pytest.mark.parametrize("fail_after", [0, 1])
async def test_with_no_verifier_left_nothing_waits(fail_after):
    async with gateway_over(Mortal(0, fail_after), resume_wait=600) as stack:
        error = read_error(await failure(read_all(stack.stub.GenerateStream(STREAM_HELLO))))
    assert (error.status, error.retry_after) == (grpc.StatusCode.UNAVAILABLE, 1)


async def test_a_new_request_tries_each_full_verifier_once_and_is_refused_with_a_hint():
    fakes = [FakeVerifier(error=overloaded("full")) for _ in range(2)]
    async with gateway_over(*fakes, resume_wait=600) as stack:
        error = read_error(await failure(stack.stub.Generate(HELLO)))
    assert (error.status, error.retry_after) == (grpc.StatusCode.RESOURCE_EXHAUSTED, 1)
    assert calls_to(fakes) == [1, 1]


async def test_a_verifier_whose_places_this_gateway_has_filled_is_not_asked():
    fake = sound(0)
    fake.places, fake.pause_after = 2, 0
    async with gateway_over(fake) as stack:
        calls = [stack.stub.Generate(HELLO) for _ in range(2)]
        await eventually(lambda: fake.open_calls == 2)
        assert (await failure(stack.stub.Generate(HELLO))).code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        assert calls_to([fake]) == [2]
        fake.resume.set()
        await asyncio.gather(*calls)
        assert await stack.stub.Generate(HELLO)


async def test_a_begun_stream_waits_for_a_place():
    full = FakeVerifier(error=overloaded("full"), fail_after=1, fingerprint="same", running_requests=9)
    async with gateway_over(Mortal(0, 1), full, resume_wait=600) as stack:
        reading = asyncio.create_task(words(stack.stub.GenerateStream(STREAM_HELLO)))
        await eventually(lambda: full.requests and not full.open_calls)
        full.error = None
        assert await reading == ["one", " two", " three"]


async def test_a_waiting_stream_outlasts_a_recheck_of_its_verifier(monkeypatch):
    monkeypatch.setattr(registry, "_RECHECK_WAIT_SECONDS", 600)
    full = FakeVerifier(error=overloaded("full"), fail_after=1, fingerprint="same", running_requests=9)
    async with gateway_over(Mortal(0, 1), full, resume_wait=600) as stack:

        def pause(*_):
            full.error = None
            stack.gateway.service.fleet.link(stack.addresses[1]).recheck("another call broke off")
            return 0

        monkeypatch.setattr(retry, "random", SimpleNamespace(uniform=pause))
        assert await words(stack.stub.GenerateStream(STREAM_HELLO)) == ["one", " two", " three"]
    assert len(full.requests) == 2


async def test_a_client_cannot_set_what_only_a_gateway_may_say():
    forged = verifier_pb2.GenerateRequest(resume={"choices": [{"token_ids": [1]}]}, moved=True)
    fake = sound(0)
    async with gateway_over(fake) as stack:
        for wire in (forged.SerializeToString(), b"\x7a\x02\x28\x01"):  # the second has an unknown field
            request = pb.GenerateRequest.FromString(wire + HELLO.SerializeToString())
            request.ClearField("speculation")
            assert (await stack.stub.Generate(request)).choices[0].text == "one two three"
    assert not [each for each in fake.requests if each.moved or each.HasField("resume")]


async def test_a_verifier_that_died_unnoticed_costs_no_request():
    async with gateway_over(FakeVerifier(), FakeVerifier(running_requests=1), poll_interval=600) as stack:
        await stack.stops[0]()
        assert len(await read_all(stack.stub.GenerateStream(STREAM_HELLO))) == 3
        assert (await stack.stub.Tokenize(pb.TokenizeRequest(prompt="ab"))).token_ids == [97, 98]
        # Only the first request tried the dead verifier.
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
