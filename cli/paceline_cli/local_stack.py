"""Runs a gateway, a verifier and a proposer on this machine."""

import asyncio
import shlex
import shutil
import sys
import sysconfig
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import click
import grpc

from paceline.v1 import generation_pb2 as pb
from paceline.v1.generation_pb2_grpc import GenerationServiceStub
from paceline_cli.connection import DEFAULT_ADDRESS
from paceline_cli.supervisor import Child, ChildError, Supervisor, while_alive
from paceline_services.addresses import join_address, listen, local_address
from paceline_services.logs import printable
from paceline_services.settings import ServerSettings
from paceline_services.transport import open_channel

# -P keeps the current folder off the children's import path.
CHILD_COMMAND = (sys.executable, "-P", "-m", "paceline_cli.child")

_LOOPBACK = "127.0.0.1"


@dataclass(frozen=True, kw_only=True)
class StackPlan:
    gateway: ServerSettings
    http_port: int
    # The arguments of `paceline verifier`, `proposer` and `check`, without addresses. The last two are
    # empty when there is no draft.
    verifier: Sequence[str]
    proposer: Sequence[str]
    check: Sequence[str]


async def run_stack(plan: StackPlan, supervisor: Supervisor, program: Sequence[str] = CHILD_COMMAND) -> None:
    """Check the pair, start the services, announce them, and stay until one that is needed ends."""
    if plan.check:
        click.echo("Checking that the models work together...", err=True)
        # In a child, so that this process never holds the memory of transformers.
        check = await supervisor.start("check of the models", [*program, "check", *plan.check])
        if await check.process.wait():
            raise ChildError(f"nothing was started: {await check.ending()}")

    async def start(service: str, host: str, port: int, metrics_port: int, *arguments: str) -> Child:
        flags = [f"--host={host}", f"--grpc-port={port}", f"--metrics-port={metrics_port}"]
        flags.append(f"--drain-timeout={plan.gateway.drain_timeout}")
        return await supervisor.start(service, [*program, service, *flags, *arguments])

    click.echo("Starting the services. The first run downloads the models.", err=True)
    http_port, gateway_port, verifier_port, proposer_port = _choose_ports(plan)
    proposers, peers = [], []
    if plan.proposer:
        proposers.append(await start("proposer", _LOOPBACK, proposer_port, 0, *plan.proposer))
        peers.append(f"--proposer={join_address(_LOOPBACK, proposer_port)}")
    verifier = await start("verifier", _LOOPBACK, verifier_port, 0, *peers, *plan.verifier)
    own = [f"--port={http_port}", f"--verifier={join_address(_LOOPBACK, verifier_port)}"]
    gateway = await start("gateway", plan.gateway.host, gateway_port, plan.gateway.metrics_port, *own)

    address = local_address(plan.gateway.host, gateway_port)
    status = await while_alive([*proposers, verifier, gateway], _wait_ready(address, bool(proposers)))
    url = f"http://{local_address(plan.gateway.host, http_port)}"
    click.echo(printable(_ready_message(url, address, status)))
    await while_alive([verifier, gateway], _outlive(proposers))


def _choose_ports(plan: StackPlan) -> list[int]:
    """The HTTP port, and the gRPC ports of gateway, verifier and proposer. Held together, so they differ."""
    host, free = plan.gateway.host, (_LOOPBACK, 0, "--grpc-port")
    wanted = [(host, plan.http_port, "--port"), (host, plan.gateway.grpc_port, "--grpc-port"), free, free]
    with ExitStack() as stack:
        return [stack.enter_context(listen(*each)).getsockname()[1] for each in wanted]


async def _wait_ready(address: str, with_proposer: bool) -> pb.VerifierStatus:
    async with open_channel(address) as channel:
        stub = GenerationServiceStub(channel)
        while True:
            # A GetStatus that shows a ready verifier has also turned the gateway SERVING.
            with suppress(grpc.aio.AioRpcError):
                for status in (await stub.GetStatus(pb.GetStatusRequest(), timeout=10)).verifiers:
                    for proposer in status.proposers:
                        if proposer.state == pb.PROPOSER_STATE_REFUSED:
                            raise ChildError(f"the verifier refused the proposer: {proposer.detail}")
                    drafting = any(each.state == pb.PROPOSER_STATE_READY for each in status.proposers)
                    if status.ready and (drafting or not with_proposer):
                        return status
            await asyncio.sleep(0.25)


async def _outlive(proposers: Sequence[Child]) -> None:
    """Never returns. Once the stack serves, losing the proposer costs speed and nothing else."""
    for proposer in proposers:
        click.echo(f"Warning: {await proposer.ending()}. Serving goes on without its drafts.", err=True)
    await asyncio.Future()


def _ready_message(url: str, address: str, status: pb.VerifierStatus) -> str:
    drafts = ", ".join(draft for proposer in status.proposers for draft in proposer.drafts)
    command = _own_command()
    flags = "" if address == DEFAULT_ADDRESS else f" --address {shlex.quote(address)}"
    return (
        "\nPaceline is ready.\n"
        f"  Playground:  {url}/\n"
        f"  OpenAI API:  {url}/v1\n"
        f"  gRPC:        {address}\n"
        f"  Model:       {status.model}, context {status.max_model_len} tokens\n"
        f"  Drafts:      {drafts or 'none; add one with --draft MODEL'}\n"
        f"  Backend:     {status.backend}\n\n"
        "In another terminal, try:\n"
        f'  {command} generate{flags} "Why is the sky blue?"\n'
        f"  {command} bench{flags}\n\n"
        "Ctrl-C stops everything."
    )


def _own_command() -> str:
    """How to run this installation from a new terminal, in any folder and with no venv activated."""
    script = Path(sysconfig.get_path("scripts")) / "paceline"
    if not script.exists():
        return shlex.join([sys.executable, "-m", "paceline_cli"])
    in_venv = sys.prefix != sys.base_prefix
    return "paceline" if not in_venv and shutil.which("paceline") == str(script) else shlex.quote(str(script))
