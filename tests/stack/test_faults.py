"""Real processes are killed, frozen, cut off and drained under open streams. One fleet serves every test."""

import asyncio
import signal
import sys
from pathlib import Path

import grpc
import pytest
import pytest_asyncio

from paceline.v1 import generation_pb2 as pb
from paceline_services.errors import read_error
from tests.gateway.joining import join_parts
from tests.stack.faulty import CRASHES, RAISES
from tests.stack.fleet import KEY, fleet_of, until
from tests.stack.harness import failure, request
from tests.stack.models import endless, swapped
from tests.stack.prompts import prompt_of
from tests.stack.test_resuming import output

pytestmark = [pytest.mark.slow, pytest.mark.alone, pytest.mark.asyncio(loop_scope="module")]

PRIVATE = "a private matter"
LONG = {"max_tokens": 400, "temperature": 1}
# Each keeps some state across its tokens. Two of them fit the proposer's pages; all four do not.
REQUESTS = [
    (PRIVATE, LONG | {"seed": 1, "stop": ["one two three"], "logprobs": 1}),
    (prompt_of(9), LONG | {"seed": 2, "repetition_penalty": 1.3, "frequency_penalty": 0.5}),
    (prompt_of(10), LONG | {"seed": 3, "structured_output": {"regex": "([a-f]{3}-){200}"}}),
    (prompt_of(11), LONG | {"seed": 4, "n": 2}),
]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shared(tiny, tmp_path_factory):
    models = tiny(tokenizer=endless()), tiny(noise=0.01)
    async with fleet_of(tmp_path_factory.mktemp("fleet"), *models) as fleet:
        await fleet.mend()
        plain = (
            fleet.client.stub.Generate(request(prompt, speculation=False, **how)) for prompt, how in REQUESTS
        )
        fleet.expected = list(map(output, await asyncio.gather(*plain)))
        yield fleet


@pytest_asyncio.fixture(loop_scope="module")
async def fleet(shared):
    await shared.mend()
    return shared


class Streams:
    """REQUESTS, each with its first message read, so that a fault finds them in mid-answer."""

    @classmethod
    async def begun(cls, client, count=None):
        self = cls()
        self.calls = [client.stream(prompt, **how) for prompt, how in REQUESTS[:count]]
        self.firsts = await asyncio.gather(*(call.read() for call in self.calls))
        self.reading = [asyncio.create_task(self._rest(call)) for call in self.calls]
        return self

    async def outputs(self):
        rests = await asyncio.gather(*self.reading)
        return [output(join_parts([first, *rest])) for first, rest in zip(self.firsts, rests, strict=True)]

    async def _rest(self, call):
        parts = []
        while (part := await call.read()) is not grpc.aio.EOF:
            parts.append(part)
        return parts


async def drafting_resumes(fleet):
    """On both verifiers, with no help."""

    def accepted():
        return [each.metric("spec_decode_num_accepted_tokens_total") for each in fleet.verifiers]

    async def more():
        await fleet.client.together([prompt_of(5), prompt_of(6)])
        return all(now > then for now, then in zip(accepted(), before, strict=True))

    before = accepted()
    await until(more)


async def nothing_is_held(fleet):
    async def idle():
        held = sum(
            each.kv_pages_used + each.running_requests + each.waiting_requests
            for each in await fleet.client.status()
        )
        held += fleet.proposer.metric("proposer_sessions") + fleet.proposer.metric(
            "proposer_kv_cache_usage_perc"
        )
        return held + fleet.gateway.metric("gateway_open_requests") == 0

    await until(idle)


def total(processes, name, **labels):
    return sum(each.metric(name, **labels) for each in processes)


@pytest.mark.parametrize("fault", ["frozen", "partitioned", "stalled"])
async def test_a_proposer_that_falls_silent_costs_a_few_waits_and_no_token(fleet, fault):
    await drafting_resumes(fleet)
    streams = await Streams.begun(fleet.client, 2)
    missed = total(fleet.verifiers, "spec_decode_missed_deadlines_total")
    if fault == "partitioned":
        fleet.relay.joined.clear()
    else:
        fleet.proposer.popen.send_signal(signal.SIGSTOP if fault == "frozen" else signal.SIGUSR1)
    try:
        assert await streams.outputs() == fleet.expected[:2]
        assert 0 < total(fleet.verifiers, "spec_decode_missed_deadlines_total") - missed <= 8
        if fault == "stalled":
            await until(lambda: "--step-timeout" in fleet.proposer.output)
            assert not await fleet.proposer.health("liveness")
    finally:
        if fault == "stalled":
            fleet.proposer.popen.send_signal(signal.SIGUSR1)
    await fleet.mend()
    await drafting_resumes(fleet)
    assert await fleet.proposer.health("liveness")


async def test_a_full_proposer_costs_no_token(fleet):
    declined = total(fleet.verifiers, "spec_decode_replies_total", outcome="declined")
    assert await (await Streams.begun(fleet.client)).outputs() == fleet.expected
    assert total(fleet.verifiers, "spec_decode_replies_total", outcome="declined") > declined
    await drafting_resumes(fleet)


async def test_a_proposer_is_killed_comes_back_with_another_model_and_then_with_its_own(fleet, tiny):
    streams = await Streams.begun(fleet.client)
    fleet.proposer.popen.kill()
    assert await streams.outputs() == fleet.expected
    fleet.start_proposer(tiny(tokenizer=swapped()))
    await fleet.wait_for(pb.PROPOSER_STATE_REFUSED)
    assert await (await Streams.begun(fleet.client, 2)).outputs() == fleet.expected[:2]
    fleet.proposer.popen.terminate()
    assert await asyncio.to_thread(fleet.proposer.exit_status) == 0
    await fleet.mend()
    await drafting_resumes(fleet)


@pytest.mark.skipif(sys.platform != "linux", reason="the OOM killer is Linux's")
async def test_memory_pressure_would_take_the_proposer_first(fleet):
    def score(process):
        return int(Path(f"/proc/{process.popen.pid}/oom_score_adj").read_text())

    assert score(fleet.proposer) == 1000
    assert score(fleet.verifiers[0]) == int(Path("/proc/self/oom_score_adj").read_text())  # noqa: ASYNC240


@pytest.mark.parametrize("fault", ["SIGSTOP", "SIGUSR1", "SIGKILL", "SIGTERM"])
async def test_streams_go_on_unchanged_when_their_verifier_is_frozen_stalled_killed_or_drained(fleet, fault):
    victim, resumes = fleet.verifiers[0], fleet.gateway.metric("gateway_resumes_total")
    streams = await Streams.begun(fleet.client)
    victim.popen.send_signal(getattr(signal, fault))
    try:
        if fault == "SIGTERM":
            await until(lambda: "stopping" in victim.output)
        assert await streams.outputs() == fleet.expected
        assert fleet.gateway.metric("gateway_resumes_total") > resumes
        if fault == "SIGUSR1":
            assert (await victim.health(), await victim.health("liveness")) == (False, False)
    finally:
        if fault == "SIGUSR1":
            victim.popen.send_signal(signal.SIGUSR1)
    if fault == "SIGTERM":
        assert await asyncio.to_thread(victim.exit_status) == 0
    if fault == "SIGSTOP":
        await fleet.mend()
    await nothing_is_held(fleet)


async def test_with_no_verifier_left_streams_end_and_the_gateway_is_alive_but_not_ready(fleet):
    streams = await Streams.begun(fleet.client)
    for verifier in fleet.verifiers:
        verifier.popen.send_signal(signal.SIGSTOP)
    for reading in streams.reading:
        error = read_error(await failure(reading))
        assert (error.status, error.retry_after) == (grpc.StatusCode.UNAVAILABLE, 1)
    assert (await failure(fleet.client.generate("x"))).code() == grpc.StatusCode.UNAVAILABLE
    await fleet.client.status()
    assert (await fleet.gateway.health(), await fleet.gateway.health("liveness")) == (False, True)


async def test_a_request_that_fails_in_the_model_ends_alone(fleet):
    streams = await Streams.begun(fleet.client)
    assert (await failure(fleet.client.generate(RAISES))).code() == grpc.StatusCode.INTERNAL
    assert await streams.outputs() == fleet.expected


async def test_a_deadline_frees_the_request_on_all_three_services(fleet):
    aborted = total(fleet.verifiers, "request_success_total", finished_reason="abort")
    call = fleet.client.stub.Generate(request(prompt_of(9), n=32, **LONG), timeout=1)
    assert (await failure(call)).code() == grpc.StatusCode.DEADLINE_EXCEEDED
    await nothing_is_held(fleet)
    assert total(fleet.verifiers, "request_success_total", finished_reason="abort") > aborted


async def test_streams_dropped_at_every_stage_leave_nothing(fleet):
    calls = [fleet.client.stream(prompt_of(100, seed), **LONG) for seed in range(200)]
    await calls[0].read()
    await until(lambda: total(fleet.verifiers, "num_requests_waiting") > 100)
    for start in range(0, len(calls), 20):  # those behind move up, through prefill and into drafting
        for call in calls[start : start + 20]:
            call.cancel()
        await asyncio.sleep(0.03)
    await nothing_is_held(fleet)


async def test_past_its_queues_the_fleet_refuses_and_then_serves_again(fleet):
    calls = [fleet.client.stream(prompt_of(9), n=128, **LONG) for _ in range(2)]
    await asyncio.gather(*(call.read() for call in calls))
    error = read_error(await failure(fleet.client.stub.Generate(request("x", n=128))))
    assert (error.status, error.retry_after) == (grpc.StatusCode.RESOURCE_EXHAUSTED, 1)
    for call in calls:
        call.cancel()
    await nothing_is_held(fleet)
    assert await fleet.client.generate("x")


async def test_a_client_that_stops_reading_is_dropped_and_holds_up_nobody(fleet):
    stalled = fleet.client.stream(prompt_of(9), n=4, logprobs=20, **LONG)
    await stalled.read()
    assert await (await Streams.begun(fleet.client, 2)).outputs() == fleet.expected[:2]
    await until(lambda: fleet.gateway.metric("gateway_slow_readers_total"))
    await nothing_is_held(fleet)
    stalled.cancel()


async def test_a_gateway_told_to_stop_turns_not_ready_finishes_its_streams_and_exits_with_0(fleet):
    gateway = fleet.start_gateway()
    client = await fleet.connect(gateway)
    await asyncio.to_thread(
        gateway.wait_until, lambda: gateway.output.count("is ready with") >= 2, *fleet.verifiers
    )
    await client.stub.GetStatus(pb.GetStatusRequest(), wait_for_ready=True)
    streams = await Streams.begun(client)
    gateway.popen.terminate()
    await until(lambda: "stopping" in gateway.output)
    assert (await gateway.health(), await gateway.health("liveness")) == (False, True)
    assert (await failure(client.generate("x"))).code() == grpc.StatusCode.UNAVAILABLE
    assert await streams.outputs() == fleet.expected
    assert await asyncio.to_thread(gateway.exit_status) == 0


async def test_a_request_that_crashes_its_verifier_leaves_the_last_one_serving(fleet):
    streams = await Streams.begun(fleet.client)
    error = await failure(fleet.client.generate(CRASHES))
    assert error.code() == grpc.StatusCode.UNAVAILABLE
    assert "is spared it" in error.details()
    assert await streams.outputs() == fleet.expected
    assert sorted(each.ready for each in await fleet.client.status()) == [False, True]


async def test_no_log_holds_a_prompt_or_a_key(shared):
    logs = "".join(process.output for process in shared.processes)
    assert "is ready with" in logs
    assert not [secret for secret in (PRIVATE, KEY) if secret in logs]
