"""Opens many streams at once on one gateway, while another process times its health checks.

Exits with 1 if a stream neither finishes nor is refused with a hint to retry, or if a check takes over 1 s.
"""

import asyncio
import json
import multiprocessing
import resource
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, closing, suppress
from functools import partial
from http.client import HTTPConnection, HTTPException
from multiprocessing.connection import Connection
from typing import Any

import click
import grpc
import psutil
from grpc_health.v1 import health_pb2, health_pb2_grpc

from benchmarks.forked import fork, tiny_services
from benchmarks.processes import services
from benchmarks.soak import until
from benchmarks.tables import header, row
from paceline import AsyncClient, PacelineError

_TOKENS = 64
_QUEUES = {"roomy": 1024, "tight": 128}
_OPTIONS: dict[str, Any] = {"max_tokens": _TOKENS, "ignore_eos": True}
_CHANNELS = 10


async def over_grpc(clients: list[AsyncClient], model: str, number: int) -> str:
    tokens = 0
    try:
        async with clients[number % len(clients)].stream(f"one {number}", model=model, **_OPTIONS) as parts:
            async for part in parts:
                tokens += sum(len(choice.token_ids) for choice in part.choices)
    except PacelineError as error:
        clean = error.code == grpc.StatusCode.RESOURCE_EXHAUSTED and error.retry_after and not tokens
        return "refused" if clean else str(error)
    return "finished" if tokens == _TOKENS else "cut short"


async def over_http(port: int, model: str, number: int) -> str:
    """A plain socket each, because HTTP libraries' pools take longer than the server at this many."""
    options = {"stream": True, "stream_options": {"include_usage": True}, **_OPTIONS}
    body = json.dumps({"model": model, "prompt": f"one {number}", **options})
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(f"{head}\r\nConnection: close\r\n\r\n{body}".encode())
    answer = await reader.read()
    writer.close()
    if answer.startswith(b"HTTP/1.1 429") and b"retry-after:" in answer:
        return "refused"
    whole = b'"completion_tokens":%d' % _TOKENS in answer and b"data: [DONE]" in answer
    return "finished" if whole else repr(answer[-200:])


def probe(addresses: list[str], http_port: int, pipe: Connection) -> None:
    """Checks health ten times a second between two messages, on new connections as Kubernetes does.

    Answers with the longest time for each port, which is infinite if a check failed.
    """

    def by_grpc(address: str) -> bool:
        options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
        with grpc.insecure_channel(address, options) as channel, suppress(grpc.RpcError):
            reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=30)
            return bool(reply.status == reply.SERVING)
        return False

    def by_http() -> bool:
        with (
            closing(HTTPConnection("127.0.0.1", http_port, timeout=30)) as web,
            suppress(OSError, HTTPException),
        ):
            web.request("GET", "/health")
            return web.getresponse().status == 200
        return False

    def longest(check: Callable[[], bool]) -> float:
        most = 0.0
        while not pipe.poll(0.1):
            start = time.monotonic()
            healthy = check()
            most = max(most, time.monotonic() - start if healthy else float("inf"))
        return most

    checks = [by_http, *(partial(by_grpc, address) for address in addresses)]
    while pipe.recv():
        with ThreadPoolExecutor(len(checks)) as threads:
            times = list(threads.map(longest, checks))
        pipe.recv()
        pipe.send(times)


async def measure(streams: int) -> bool:
    async with AsyncExitStack() as stack:
        tiny, fronts = stack.enter_context(tiny_services(None)), await stack.enter_async_context(services())
        verifiers = [
            tiny.verifier(name, [], f"--served-model-name={name}", f"--max-waiting-requests={places}")
            for name, places in _QUEUES.items()
        ]
        port, health_port = fronts.new_port(), fronts.new_port()
        peers = (f"--verifier={each.address}" for each in verifiers)
        address = fronts.start("gateway", f"--port={port}", f"--health-port={health_port}", *peers)
        gateway = psutil.Process(fronts.newest_pid)
        clients = [await stack.enter_async_context(AsyncClient(address)) for _ in range(_CHANNELS)]

        async def ready() -> bool:
            with suppress(PacelineError):
                return len(await clients[0].list_models()) == len(verifiers)
            return False

        await until(ready)
        pipe, far_end = multiprocessing.Pipe()
        stack.callback(fork(probe, [address, f"127.0.0.1:{health_port}"], port, far_end).kill)
        ports = ("/health", "gRPC port", "health port")
        header(
            "API",
            "Queue",
            "Finished",
            "Refused",
            "Failed",
            "Seconds",
            *(f"{each}, ms" for each in ports),
            "MB",
        )
        passed = True
        for api, stream in {"gRPC": partial(over_grpc, clients), "HTTP": partial(over_http, port)}.items():
            for model, places in _QUEUES.items():
                pipe.send(True)
                await asyncio.sleep(0.5)
                start = time.monotonic()
                outcomes = Counter(
                    await asyncio.gather(*(stream(model, number) for number in range(streams)))
                )
                seconds = time.monotonic() - start
                pipe.send(False)
                times = await asyncio.to_thread(pipe.recv)
                counts = outcomes.pop("finished", 0), outcomes.pop("refused", 0), outcomes.total()
                memory = f"{gateway.memory_info().rss / 1e6:.0f}"
                row(api, places, *counts, f"{seconds:.1f}", *(f"{1000 * each:.0f}" for each in times), memory)
                for problem, count in outcomes.most_common(3):
                    click.echo(f"{count} times: {problem}", err=True)
                passed &= not outcomes and max(times) <= 1
        return passed


@click.command(help=__doc__)
@click.option("--streams", type=click.IntRange(1, 5000), default=1000, show_default=True)
def main(streams: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, streams + 256), hard))
    raise SystemExit(0 if asyncio.run(measure(streams)) else 1)


if __name__ == "__main__":
    main()
