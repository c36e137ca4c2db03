"""Runs a gateway, a verifier and a proposer on this machine."""

import asyncio
import shlex
import shutil
import ssl
import sys
import sysconfig
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from pathlib import Path

import click
import grpc

from paceline.internal.v1 import verifier_pb2, verifier_pb2_grpc
from paceline.v1 import generation_pb2 as pb
from paceline_cli.client.connection import DEFAULT_ADDRESS
from paceline_cli.client.sources import drafts_summary
from paceline_cli.flags.drafts import UNDER_UP
from paceline_cli.flags.options import VARIABLE_PREFIX
from paceline_cli.flags.services import GATEWAY, SERVER
from paceline_cli.launch.supervisor import Child, ChildError, Supervisor, while_alive
from paceline_gateway.settings import GatewaySettings
from paceline_services.network.addresses import join_address, listen, local_address, reserve
from paceline_services.network.tls import mutual_identity
from paceline_services.network.transport import open_channel
from paceline_services.settings import ServerSettings
from paceline_services.telemetry.logs import printable

# -P keeps the current folder off the children's import path.
CHILD_COMMAND = (sys.executable, "-P", "-m", "paceline_cli.child")

_LOOPBACK = "127.0.0.1"


@dataclass(frozen=True, kw_only=True)
class StackPlan:
    gateway: ServerSettings
    api: GatewaySettings
    # The arguments of `paceline verifier`, `proposer` and `check`, without addresses. The last two are
    # empty when there is no draft model, but a head that is named is checked too.
    verifier: Sequence[str]
    proposer: Sequence[str]
    check: Sequence[str]


async def run_stack(plan: StackPlan, supervisor: Supervisor, program: Sequence[str] = CHILD_COMMAND) -> None:
    """Check the models, start the services, print their addresses, and run until gateway or verifier ends."""
    if plan.check:
        click.echo("Checking that the models work together...", err=True)
        # In a child, so that this process never holds the memory of transformers.
        check = await supervisor.start("check of the models", [*program, "check", *plan.check])
        if await check.process.wait():
            raise ChildError(f"nothing was started: {await check.ending()}")

    async def start(service: str, server: ServerSettings, *arguments: str, **variables: str) -> Child:
        command = [*program, service, *SERVER.arguments(vars(server)), *arguments]
        return await supervisor.start(service, command, variables)

    click.echo("Starting the services. The first run downloads the models.", err=True)
    http_port, gateway_port, verifier_port, proposer_port = _choose_ports(plan)
    inner = replace(plan.gateway, host=_LOOPBACK, metrics_port=0, health_port=None)
    proposers, peers = [], []
    if plan.proposer:
        server = replace(inner, grpc_port=proposer_port)
        proposers.append(await start("proposer", server, *plan.proposer, **{UNDER_UP: "1"}))
        peers.append(f"--proposer={join_address(_LOOPBACK, proposer_port)}")
    verifier = await start("verifier", replace(inner, grpc_port=verifier_port), *peers, *plan.verifier)
    behind = join_address(_LOOPBACK, verifier_port)
    own = [*GATEWAY.arguments(vars(plan.api) | {"port": http_port, "api_keys": ()}), f"--verifier={behind}"]
    # Not as flags, which every user of the machine can read.
    keys = {f"{VARIABLE_PREFIX}API_KEY": ",".join(plan.api.api_keys)} if plan.api.api_keys else {}
    gateway = await start("gateway", replace(plan.gateway, grpc_port=gateway_port), *own, **keys)

    children, tls = [*proposers, verifier, gateway], bool(plan.api.ssl_certfile)
    address, web = (local_address(plan.gateway.host, port) for port in (gateway_port, http_port))
    status = await while_alive(children, _wait_for_verifier(behind, inner, bool(proposers)))
    await while_alive(children, _wait_for_gateway(web, tls))
    click.echo(printable(_ready_message(plan.api, f"{'https' if tls else 'http'}://{web}", address, status)))
    await while_alive([verifier, gateway], _outlive(proposers))


def _choose_ports(plan: StackPlan) -> list[int]:
    """The HTTP port, then the gRPC ports of gateway, verifier and proposer. Bound together, so all differ."""
    host, free = plan.gateway.host, (_LOOPBACK, 0, "--grpc-port")
    wanted = [(host, plan.api.port, "--port"), (host, plan.gateway.grpc_port, "--grpc-port"), free, free]
    with ExitStack() as stack:
        listeners = [stack.enter_context(listen(*each)) for each in wanted]
        return [port or reserve(listener) for listener, (_, port, _) in zip(listeners, wanted, strict=True)]


async def _wait_for_verifier(address: str, server: ServerSettings, with_proposer: bool) -> pb.VerifierStatus:
    identity = mutual_identity(server)
    async with open_channel(address, identity.for_channel() if identity else None) as channel:
        stub = verifier_pb2_grpc.VerifierServiceStub(channel)
        while True:
            with suppress(grpc.aio.AioRpcError):
                status = (await stub.GetStatus(verifier_pb2.GetStatusRequest(), timeout=10)).status
                for proposer in status.proposers:
                    if proposer.state == pb.PROPOSER_STATE_REFUSED:
                        raise ChildError(f"the verifier refused the proposer: {proposer.detail}")
                drafting = any(each.state == pb.PROPOSER_STATE_READY for each in status.proposers)
                if status.ready and (drafting or not with_proposer):
                    return status
            await asyncio.sleep(0.25)


async def _wait_for_gateway(address: str, tls: bool) -> None:
    """Polls /health. The certificate is not verified: it is our own child's, issued for a public name."""
    unchecked = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    unchecked.check_hostname, unchecked.verify_mode = False, ssl.CERT_NONE

    def is_ready() -> bool:
        connection = (
            HTTPSConnection(address, timeout=2, context=unchecked)
            if tls
            else HTTPConnection(address, timeout=2)
        )
        with closing(connection), suppress(OSError, HTTPException):
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        return False

    while not await asyncio.to_thread(is_ready):  # noqa: ASYNC110
        await asyncio.sleep(0.1)


async def _outlive(proposers: Sequence[Child]) -> None:
    """Warns when a proposer ends, and never returns: losing a proposer only costs speed."""
    for proposer in proposers:
        click.echo(f"Warning: {await proposer.ending()}. Serving goes on without its drafts.", err=True)
    await asyncio.Future()


def _ready_message(api: GatewaySettings, url: str, address: str, status: pb.VerifierStatus) -> str:
    command = _own_command()
    flags = "" if address == DEFAULT_ADDRESS else f" --address {shlex.quote(address)}"
    flags += " --tls" if api.ssl_certfile else ""
    flags += " --api-key KEY" if api.api_keys or api.api_key_file else ""
    return (
        "\nPaceline is ready.\n"
        f"  Playground:  {url}/\n"
        f"  OpenAI API:  {url}/v1\n"
        f"  gRPC:        {address}\n"
        f"  Model:       {status.model}, context {status.max_model_len} tokens\n"
        f"  Drafts:      {drafts_summary(status)}\n"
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
