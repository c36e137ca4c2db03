"""A gateway, two verifiers and a proposer as processes that tests may break, with a key and mutual TLS."""

import asyncio
import itertools
import signal
import sys
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial

import grpc

from paceline.v1 import generation_pb2 as pb
from paceline_services.network.addresses import reserved_port
from paceline_services.network.transport import CHANNEL_OPTIONS
from tests.services.certificates import Authority
from tests.stack.harness import TINY_PAGE_BYTES, Client
from tests.stack.processes import COMMAND, logs_of, started

KEY = "sk-not-for-logs"
PROPOSER_PAGES = 40
_FAULTY = (sys.executable, "-m", "tests.stack.faulty")
_MODEL_FLAGS = ("--threads=1", "--step-timeout=3", "--drain-timeout=0.5")
_VERIFIER_FLAGS = (
    "--served-model-name=tiny",
    "--speculation-budget=fixed",
    "--num-speculative-tokens=2",
    "--speculative-width=1",
    "--speculate-ahead=off",
    "--no-prompt-lookup",
    "--max-draft-wait=0.5",
    "--max-num-seqs=16",
    "--max-num-batched-tokens=96",
    "--max-waiting-requests=200",
    "--kv-cache-memory-bytes=16M",
)
_GATEWAY_FLAGS = (f"--api-key={KEY}", "--verifier-timeout=3", "--resume-wait=1", "--send-timeout=3")


async def until(condition):
    """Wait for an async or plain `condition()`. The limit only turns a hang into a failure."""
    async with asyncio.timeout(200):
        while not (await met if asyncio.iscoroutine(met := condition()) else met):  # noqa: ASYNC110
            await asyncio.sleep(0.05)


class Relay:
    """Forwards TCP on loopback. While it is not `joined`, connections stay open and nothing gets through."""

    def __init__(self, port):
        self._port = port
        self.joined = asyncio.Event()
        self.joined.set()

    async def serve(self, reader, writer):
        with suppress(OSError, asyncio.CancelledError):
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._port)
            await asyncio.gather(self._forward(reader, far_writer), self._forward(far_reader, writer))
        writer.close()

    async def _forward(self, reader, writer):
        try:
            while data := await reader.read(1 << 16):
                await self.joined.wait()
                writer.write(data)
        finally:
            writer.close()


class _WithKey:
    """A stub whose calls all give the key."""

    def __init__(self, stub):
        self._stub = stub

    def __getattr__(self, name):
        return partial(getattr(self._stub, name), metadata=[("authorization", f"Bearer {KEY}")])


class Fleet:
    """`gateway`, `verifiers` and `proposer` are the newest processes at their addresses."""

    def __init__(self, exits, folder, target, draft):
        self._exits, self._folder, self._target, self._draft = exits, folder, target, draft
        self._numbers = itertools.count()
        mutual = Authority(folder / "tls").mutual("127.0.0.1")
        self._shared = ["--health-port=0", *(f"--{name}={path}" for name, path in mutual.items())]
        ports = (exits.enter_context(reserved_port()) for _ in range(3))
        self._proposer_port, *self._verifier_ports = sorted(ports)
        self.relay = Relay(self._proposer_port)
        self.relay_address = None
        self.processes = []
        self.gateway = self.proposer = self.client = None
        self.verifiers = [None, None]

    def start_gateway(self):
        peers = [f"--verifier=127.0.0.1:{port}" for port in self._verifier_ports]
        return self._start("gateway", *peers, *_GATEWAY_FLAGS, command=COMMAND)

    def start_proposer(self, draft=None):
        pages = f"--kv-cache-memory-bytes={PROPOSER_PAGES * TINY_PAGE_BYTES}"
        self.proposer = self._start(
            "proposer", draft or self._draft, pages, *_MODEL_FLAGS, port=self._proposer_port
        )

    async def connect(self, gateway):
        # Small windows, so that a stream which is not read soon blocks.
        options = [*CHANNEL_OPTIONS, ("grpc.http2.bdp_probe", 0)]
        client = Client(
            await self._exits.enter_async_context(grpc.aio.insecure_channel(gateway.address, options))
        )
        client.stub = _WithKey(client.stub)
        return client

    async def mend(self):
        """Undo every fault, and wait until the whole fleet works."""
        self.relay.joined.set()
        if not _runs(self.proposer):
            self.start_proposer()
        for index, port in enumerate(self._verifier_ports):
            if not _runs(self.verifiers[index]):
                flags = (f"--proposer={self.relay_address}", *_MODEL_FLAGS, *_VERIFIER_FLAGS)
                self.verifiers[index] = self._start("verifier", self._target, *flags, port=port)
        for process in (self.proposer, *self.verifiers):
            process.popen.send_signal(signal.SIGCONT)
        await self.wait_for(pb.PROPOSER_STATE_READY)

    async def wait_for(self, proposer_state):
        needed = (self.gateway, self.proposer, *self.verifiers)

        async def reached():
            assert all(map(_runs, needed)), logs_of(needed)
            with suppress(grpc.aio.AioRpcError):
                fleet = await self.client.status()
                return [[link.state for link in each.proposers] for each in fleet if each.ready] == [
                    [proposer_state]
                ] * 2

        try:
            await until(reached)
        except TimeoutError as error:
            raise AssertionError(logs_of(needed)) from error

    def _start(self, *arguments, port=0, command=_FAULTY):
        (folder := self._folder / str(next(self._numbers))).mkdir()
        process = self._exits.enter_context(
            started(folder, *arguments, *self._shared, port=port, command=command)
        )
        self.processes.append(process)
        return process


def _runs(process):
    return process is not None and process.popen.poll() is None


@asynccontextmanager
async def fleet_of(folder, target, draft):
    """Only the gateway runs, until the first `mend`."""
    async with AsyncExitStack() as exits:
        fleet = Fleet(exits, folder, target, draft)
        relay = await asyncio.start_server(fleet.relay.serve, "127.0.0.1", 0)
        exits.callback(relay.close)
        fleet.relay_address = f"127.0.0.1:{relay.sockets[0].getsockname()[1]}"
        fleet.gateway = fleet.start_gateway()
        fleet.client = await fleet.connect(fleet.gateway)
        yield fleet
