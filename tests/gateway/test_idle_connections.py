"""Idle and slow connections must not use up a port's connection limit."""

import asyncio
import logging
import re
import signal
import socket
import ssl
import sys
from contextlib import ExitStack, asynccontextmanager, suppress
from types import SimpleNamespace

import httpx2
import pytest

from paceline_gateway.http_api import connection_state, listener
from paceline_services.network import connections
from paceline_services.serving.server import serving
from paceline_services.settings import ServerSettings
from tests.gateway.fake_verifier import FakeVerifier, gateway_over, paused
from tests.gateway.http_client import COMPLETIONS, client_for, error_of, http_over
from tests.services.certificates import Authority
from tests.services.eventually import eventually

POST = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: a\r\n".encode()
KEY = b"Authorization: Bearer k\r\n"
HEALTH = b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n"
IDLERS = {
    "silent": b"",
    "half a header": POST + b"X-Slow: ",
    "kept alive": HEALTH,
    "half a second header": HEALTH + POST + b"X-Slow: ",
    "no body": POST + KEY + b"Content-Length: 100000\r\n\r\n",
    "no body after a 401": POST + b"Content-Length: 100000\r\n\r\n",
}
WITH_FEW_DESCRIPTORS = (
    "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256));"
    "from paceline_cli.main import main; main()"
)


@asynccontextmanager
async def connected(port, data=b""):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(data)
    try:
        yield reader, writer
    finally:
        writer.close()


async def until_closed(reader):
    received = b""
    async with asyncio.timeout(30):
        with suppress(ConnectionError):
            while chunk := await reader.read(1 << 16):
                received += chunk
    return received


def idle(held, port, count, data=b""):
    for _ in range(count):
        held.enter_context(socket.create_connection(("127.0.0.1", port))).sendall(data)


@asynccontextmanager
async def small_gateway(verifier, *flags):
    """A gateway's process with 256 descriptors. Yields its `ports`, and its later `log` once it has ended."""
    ports = [f"--{name}=0" for name in ("port", "grpc-port", "metrics-port", "health-port")]
    command = ["-c", WITH_FEW_DESCRIPTORS, "gateway", f"--verifier={verifier}", "--api-key=k", *ports, *flags]
    process = await asyncio.create_subprocess_exec(sys.executable, *command, stderr=asyncio.subprocess.PIPE)
    try:
        start = (
            await process.stderr.readuntil(b"health checks on ") + await process.stderr.readline()
        ).decode()
        found = re.findall(r"(HTTP|gRPC|metrics|checks) on \S+:(\d+)", start)
        gateway = SimpleNamespace(ports={name: int(port) for name, port in found})
        log = asyncio.create_task(process.stderr.read())
        yield gateway
        process.send_signal(signal.SIGTERM)
        gateway.log = (await log).decode()
        assert await process.wait() == 0
    finally:
        if process.returncode is None:
            process.kill()


async def test_more_idle_connections_than_descriptors_leave_room_for_requests_and_verifiers(port):
    async with small_gateway(f"127.0.0.1:{port}") as gateway:
        with ExitStack() as held:
            for each in gateway.ports.values():
                await asyncio.to_thread(idle, held, each, 100 if each != gateway.ports["HTTP"] else 300)
            async with (
                serving(FakeVerifier().attach, ServerSettings(grpc_port=port)),
                client_for(f"http://127.0.0.1:{gateway.ports['HTTP']}") as http,
            ):
                async with asyncio.timeout(30):
                    while (await http.get("/health")).status_code != 200:  # noqa: ASYNC110
                        await asyncio.sleep(0.05)
                assert (await http.get(f"http://127.0.0.1:{gateway.ports['metrics']}")).status_code == 200
                response = await http.post(
                    COMPLETIONS, json={"prompt": "x"}, headers={"Authorization": "Bearer k"}
                )
                assert response.status_code == 200
    assert gateway.log.count("the HTTP port has its limit of 128 connections") == 1
    assert gateway.log.count("the metrics port has its limit of 8 connections") == 1
    assert "Traceback" not in gateway.log
    assert len(gateway.log.splitlines()) < 10


async def test_failed_handshakes_on_the_grpc_port_are_not_logged(tmp_path, monkeypatch):
    monkeypatch.delenv("GRPC_VERBOSITY", raising=False)
    certfile, keyfile = Authority(tmp_path).issue("127.0.0.1")
    async with (
        serving(FakeVerifier().attach, ServerSettings()) as verifier,
        small_gateway(verifier.address, f"--ssl-certfile={certfile}", f"--ssl-keyfile={keyfile}") as gateway,
        connected(gateway.ports["gRPC"], HEALTH) as (reader, _),
    ):
        await until_closed(reader)
    assert "Handshake" not in gateway.log


@pytest.fixture
def eight_places(monkeypatch):
    monkeypatch.setattr(listener, "descriptors_for", lambda share: 8)
    monkeypatch.setattr(connections, "HEADER_SECONDS", 3600)


@pytest.mark.usefixtures("eight_places")
@pytest.mark.parametrize("kind", IDLERS)
async def test_a_full_port_closes_the_longest_idle_and_never_a_running_request(kind, caplog):
    async with http_over(fake := paused(), api_keys=("k",)) as stack:
        port = stack.gateway.service.http_port
        call = asyncio.create_task(
            stack.http.post(COMPLETIONS, json={"prompt": "x"}, headers={"Authorization": "Bearer k"})
        )
        await eventually(lambda: fake.open_calls)
        async with connected(port, IDLERS[kind]) as (oldest, _):
            with ExitStack() as held:
                idle(held, port, 30, IDLERS[kind])
                assert b" 408 " not in await until_closed(oldest)
                assert (await stack.http.get("/health")).status_code == 200
        fake.resume.set()
        assert (await call).status_code == 200
    assert [record.levelname for record in caplog.records if record.levelno > logging.INFO] == ["WARNING"]


@pytest.mark.usefixtures("eight_places")
async def test_running_requests_leave_connections_for_health_checks():
    async with http_over(fake := paused()) as stack:
        calls = [asyncio.create_task(stack.http.post(COMPLETIONS, json={"prompt": "x"})) for _ in range(6)]
        await eventually(lambda: fake.open_calls == 6)
        refusal = await stack.http.post(COMPLETIONS, json={"prompt": "x"})
        assert "ulimit -n" in error_of(refusal, 429)["message"]
        assert (await stack.http.get("/health")).status_code == 200
        fake.resume.set()
        assert {each.status_code for each in await asyncio.gather(*calls)} == {200}
        assert (await stack.http.post(COMPLETIONS, json={"prompt": "x"})).status_code == 200


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(connections, "HEADER_SECONDS", 0.2)
    for name in ("HEADER_SECONDS", "KEEP_ALIVE_SECONDS", "_STALL_SECONDS"):
        monkeypatch.setattr(connection_state, name, 0.2 if name == "_STALL_SECONDS" else 0.3)


@pytest.mark.usefixtures("impatient")
@pytest.mark.parametrize("kind", IDLERS)
async def test_a_connection_is_closed_in_time_although_bytes_trickle_in(kind):
    async with (
        gateway_over(FakeVerifier(), api_keys=("k",)) as stack,
        connected(stack.gateway.service.http_port, IDLERS[kind]) as (reader, writer),
    ):
        closed = asyncio.create_task(until_closed(reader))
        while not (await asyncio.wait([closed], timeout=0.05))[0]:
            writer.write(b"a")
        statuses = re.findall(rb"HTTP/1.1 (\d+)", closed.result())
    expected = {"silent": [], "half a header": [], "no body": [b"408"], "no body after a 401": [b"401"]}
    assert statuses == expected.get(kind, [b"200"])


@pytest.mark.usefixtures("impatient")
async def test_a_slow_answer_is_not_idle_even_when_its_request_was_pipelined():
    request = POST + b'Content-Length: 15\r\nConnection: close\r\n\r\n{"prompt": "x"}'
    async with (
        gateway_over(fake := paused()) as stack,
        connected(stack.gateway.service.http_port, HEALTH + request) as (reader, _),
    ):
        await eventually(lambda: fake.open_calls)
        await asyncio.sleep(0.5)
        fake.resume.set()
        assert b"one two three" in await until_closed(reader)


async def test_unfinished_and_failed_tls_handshakes_are_closed_without_a_word(tmp_path, caplog, monkeypatch):
    authority = Authority(tmp_path)
    certfile, keyfile = authority.issue("127.0.0.1")
    async with gateway_over(FakeVerifier(), ssl_certfile=certfile, ssl_keyfile=keyfile) as stack:
        with monkeypatch.context() as patch:
            patch.setattr(connections, "HEADER_SECONDS", 0.05)
            for data in (b"", b"\x16\x03\x01\x02\x00\x01", HEALTH):
                async with connected(stack.gateway.service.http_port, data) as (reader, _):
                    assert b"HTTP" not in await until_closed(reader)
        trusting = ssl.create_default_context(cafile=authority.file)
        async with connected(stack.gateway.service.http_port) as (reader, _):
            async with httpx2.AsyncClient(verify=trusting, trust_env=False) as http:
                assert (await http.get(f"{stack.url}/health")).status_code == 200
            await stack.stop()
            assert await until_closed(reader) == b""
    assert not [record for record in caplog.records if record.levelno > logging.INFO]


@pytest.mark.usefixtures("impatient")
async def test_the_metrics_port_closes_a_connection_that_trickles():
    async with (
        gateway_over(FakeVerifier()) as stack,
        connected(stack.gateway.metrics_port, b"GET /metrics HTTP/1.1\r\nX-Slow: ") as (reader, writer),
    ):
        closed = asyncio.create_task(until_closed(reader))
        while not (await asyncio.wait([closed], timeout=0.05))[0]:
            writer.write(b"a")
        assert closed.result() == b""


async def test_invalid_http_is_logged_once_and_without_a_traceback(caplog):
    chunked = b"Transfer-Encoding: chunked\r\n\r\n"
    async with gateway_over(FakeVerifier(), api_keys=("k",)) as stack:
        port = stack.gateway.service.http_port
        for head in (b"", POST + chunked, POST + KEY + chunked, b"HEAD / HTTP/1.1\r\nHost: a\r\n" + chunked):
            async with connected(port, head + b"\x00 nonsense\r\n\r\n") as (reader, _):
                assert b" 400 " in await until_closed(reader)
        async with connected(port, POST + chunked) as (reader, writer):
            assert b" 401 " in await reader.readline()
            writer.write(b"nonsense\r\n\r\n")
            await until_closed(reader)
    logged = [record.getMessage() for record in caplog.records if record.levelno > logging.INFO]
    assert logged == ["Invalid HTTP request received."]
