"""Starts Paceline's services as processes on loopback, for the length of a benchmark."""

import asyncio
import os
import subprocess
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import grpc
import psutil

from paceline.v1 import generation_pb2 as pb
from paceline.v1.generation_pb2_grpc import GenerationServiceStub
from paceline_cli.launch.local_stack import CHILD_COMMAND
from paceline_services.network.addresses import reserved_port
from paceline_services.network.transport import open_channel

_START_SECONDS = 900
_PACKAGE_FOLDERS = ("client", "gateway", "verifier", "proposer", "engine", "services", "cli")


def program_with(variant: str | None) -> Sequence[str]:
    """The command that starts a service with this variant of the CPU kernels, or with the fastest."""
    if variant is None:
        return CHILD_COMMAND
    return sys.executable, "-P", str(Path(__file__).with_name("forced.py")), variant


def program_in(checkout: Path, variant: str | None = None) -> Sequence[str]:
    """The same for another checkout's code."""
    path = os.pathsep.join(str(checkout / each) for each in _PACKAGE_FOLDERS)
    return "env", f"PYTHONPATH={path}", *program_with(variant)


class Services:
    def __init__(self, stack: AsyncExitStack) -> None:
        self._stack = stack
        self._processes: list[subprocess.Popen[bytes]] = []

    def new_port(self) -> int:
        """It stays reserved for as long as the services run."""
        return self._stack.enter_context(reserved_port())

    def start(self, *arguments: str, cpus: Sequence[int] = (), program: Sequence[str] = CHILD_COMMAND) -> str:
        """Runs `paceline ARGUMENTS`, and returns its address."""
        port = self.new_port()
        pinning = ["taskset", "--cpu-list", ",".join(map(str, cpus))] if cpus else []
        ports = [f"--grpc-port={port}", "--metrics-port=0"]  # first, so that `arguments` can override them
        command = [*pinning, *program, arguments[0], *ports, *arguments[1:]]
        # A child ends when its stdin closes, which leaving the Popen's block does.
        process = subprocess.Popen(command, stdin=subprocess.PIPE, env=os.environ | {"TQDM_DISABLE": "1"})
        self._processes.append(self._stack.enter_context(process))
        return f"127.0.0.1:{port}"

    @property
    def newest_pid(self) -> int:
        return self._processes[-1].pid

    def verifier(self, name: str, model: str, proposers: Sequence[str], *flags: str, **how: Any) -> str:
        """`how` goes to `start`."""
        peers = [f"--proposer={address}" for address in proposers]
        budget = "--kv-cache-memory-bytes=2G"  # several share this host
        return self.start("verifier", model, f"--served-model-name={name}", budget, *peers, *flags, **how)

    def largest_residents(self) -> list[int]:
        """For each service in the order of starting, the resident bytes of its largest process."""
        leaders = [psutil.Process(process.pid) for process in self._processes]
        return [max(each.memory_info().rss for each in (leader, *leader.children())) for leader in leaders]

    async def gateway(self, verifiers: Sequence[str], http_port: int = 0) -> Any:
        """Returns a stub once every verifier is ready and has all its proposers."""
        address = self.start("gateway", f"--port={http_port}", *(f"--verifier={each}" for each in verifiers))
        stub = GenerationServiceStub(await self._stack.enter_async_context(open_channel(address)))
        async with asyncio.timeout(_START_SECONDS):
            while all(process.poll() is None for process in self._processes):
                with suppress(grpc.aio.AioRpcError):
                    fleet = (await stub.GetStatus(pb.GetStatusRequest())).verifiers
                    drafting = all(
                        each.state == pb.PROPOSER_STATE_READY for one in fleet for each in one.proposers
                    )
                    if drafting and sum(one.ready for one in fleet) == len(verifiers):
                        return stub
                await asyncio.sleep(1)
        raise RuntimeError("a service failed to start")


@asynccontextmanager
async def services() -> AsyncIterator[Services]:
    async with AsyncExitStack() as stack:
        yield Services(stack)
