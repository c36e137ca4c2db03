import asyncio
import socket
import time
from contextlib import AsyncExitStack
from http.client import HTTPConnection

import grpc
import pytest
from google.rpc import error_details_pb2
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc
from grpc_status import rpc_status
from prometheus_client import Counter

from paceline.v1 import generation_pb2 as pb
from paceline.v1.generation_pb2_grpc import GenerationServiceStub
from paceline_services.errors import ListenError
from paceline_services.network.addresses import reserved_port
from paceline_services.network.transport import open_channel
from paceline_services.serving.request_parsing import add_undecoded
from paceline_services.serving.server import serving
from paceline_services.settings import ServerSettings
from tests.services.eventually import eventually
from tests.services.slow_service import SlowService, is_serving

SERVICE_NAME = "paceline.v1.GenerationService"


class NeverReady(SlowService):
    async def run(self):
        await asyncio.Future()


def scrape(port):
    connection = HTTPConnection("127.0.0.1", port)
    connection.request("GET", "/metrics")
    return connection.getresponse().read().decode()


async def test_a_call_does_not_wait_to_be_accepted_behind_a_burst_of_another_method():
    """Health checks rely on this."""
    accepted, service = [], pb.DESCRIPTOR.services_by_name["GenerationService"]

    class Recording:
        async def Generate(self, _, context):
            accepted.append("burst")
            return b""

        async def ListModels(self, _, context):
            accepted.append("probe")
            return b""

    server = grpc.aio.server()
    add_undecoded(Recording(), server, service)
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    await server.start()
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        stub = GenerationServiceStub(channel)
        calls = [stub.Generate.future(pb.GenerateRequest()) for _ in range(300)]
        calls.append(stub.ListModels.future(pb.ListModelsRequest()))
        time.sleep(0.5)  # noqa: ASYNC251  (all of them arrive before the event loop accepts any)
        await eventually(lambda: all(call.done() for call in calls))
    await server.stop(None)
    assert accepted.index("probe") < 150


async def test_health_starts_not_serving_and_follows_the_service():
    async with serving(NeverReady, ServerSettings()) as running, open_channel(running.address) as channel:
        assert not await is_serving(channel)
        for ready in (True, False):
            await running.lifecycle.set_ready(ready)
            assert await is_serving(channel) == await is_serving(channel, SERVICE_NAME) == ready


async def test_reflection_lists_the_service_and_health():
    async with serving(SlowService, ServerSettings()) as running, open_channel(running.address) as channel:
        requests = iter([reflection_pb2.ServerReflectionRequest(list_services="")])
        (reply,) = [
            r async for r in reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo(requests)
        ]
    assert {SERVICE_NAME, "grpc.health.v1.Health"} <= {
        each.name for each in reply.list_services_response.service
    }


async def test_services_in_one_process_have_their_own_metrics():
    async with serving(SlowService, ServerSettings()) as one, serving(SlowService, ServerSettings()) as two:
        Counter("only_here", "A counter.", registry=one.registry).inc()
        first, second = [await asyncio.to_thread(scrape, each.metrics_port) for each in (one, two)]
    assert "only_here_total 1.0" in first
    assert "only_here" not in second
    assert "python_info" in second


@pytest.mark.parametrize("port", ["grpc_port", "metrics_port"])
async def test_a_taken_port_is_refused_before_the_service_runs(port):
    class MustNotRun(SlowService):
        async def run(self):
            pytest.fail("the service ran")

    async with serving(SlowService, ServerSettings()) as first:
        with pytest.raises(ListenError, match=f"in use.*--{port.replace('_', '-')}"):
            async with serving(MustNotRun, ServerSettings(**{port: getattr(first, port)})):
                await asyncio.sleep(0)


async def test_a_failed_load_is_raised_and_frees_the_ports(port):
    class Broken(SlowService):
        async def run(self):
            raise LookupError("no such model")

    with reserved_port() as metrics_port:
        with pytest.raises(LookupError, match="no such model"):
            async with serving(Broken, ServerSettings(grpc_port=port, metrics_port=metrics_port)) as running:
                await running.wait_ready()
        for each in (running.grpc_port, running.metrics_port):
            socket.create_server(("127.0.0.1", each)).close()


async def test_a_drain_finishes_open_requests_and_refuses_new_ones_with_a_retry_hint():
    stack = AsyncExitStack()
    running = await stack.enter_async_context(serving(SlowService, ServerSettings()))
    async with open_channel(running.address) as channel:
        stub = GenerationServiceStub(channel)
        open_call = stub.Generate(pb.GenerateRequest())
        await running.service.entered.wait()
        stopping = asyncio.create_task(stack.aclose())
        await eventually(lambda: running.lifecycle.draining)
        await running.lifecycle.set_ready(True)
        assert not await is_serving(channel)

        refusal = await rpc_status.aio.from_call(stub.Generate(pb.GenerateRequest()))
        assert refusal.code == grpc.StatusCode.UNAVAILABLE.value[0]
        info, retry = error_details_pb2.ErrorInfo(), error_details_pb2.RetryInfo()
        assert all(any(detail.Unpack(wanted) for detail in refusal.details) for wanted in (info, retry))
        assert (info.domain, info.reason, retry.retry_delay.seconds) == ("paceline", "UNAVAILABLE", 1)

        running.service.release.set()
        assert (await open_call).id == "done"
        await stopping


async def test_a_drain_ends_at_its_timeout():
    async with AsyncExitStack() as outer:
        async with serving(SlowService, ServerSettings(drain_timeout=0.01)) as running:
            channel = await outer.enter_async_context(open_channel(running.address))
            call = GenerationServiceStub(channel).Generate(pb.GenerateRequest())
            await running.service.entered.wait()
        assert await call.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)
