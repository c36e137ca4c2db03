"""Runs a service behind gRPC, health, reflection and /metrics, inside the caller's event loop."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

import grpc
from google.protobuf.descriptor import ServiceDescriptor
from grpc_health.v1 import health
from grpc_reflection.v1alpha import reflection
from prometheus_client import CollectorRegistry

from paceline_services.errors import ListenError
from paceline_services.network.addresses import check_port, is_loopback, join_address, local_address
from paceline_services.network.file_descriptors import GRPC_SHARE, HEALTH_SHARE, HTTP_SHARE, descriptors_for
from paceline_services.network.tls import Identity, mutual_identity
from paceline_services.network.transport import SERVER_OPTIONS
from paceline_services.serving.lifecycle import Lifecycle
from paceline_services.serving.metrics_endpoint import new_registry, serve_metrics
from paceline_services.serving.standard_rpcs import add_health, add_reflection
from paceline_services.settings import ServerSettings

logger = logging.getLogger(__name__)

# After the drain, the time that finished calls get to send their status. Other open calls are then cut.
_FLUSH_SECONDS = 0.25


class Service(Protocol):
    async def run(self) -> None:
        """Load, turn ready, and work until cancelled, which happens after the drain.

        The ports are already open. Raising stops the service; returning leaves it serving.
        """


S = TypeVar("S", bound=Service)


class Server:
    """Passed to a service's constructor, which registers its servicers, metrics and extra ports here."""

    def __init__(self, settings: ServerSettings) -> None:
        self._settings = settings
        identity = mutual_identity(settings)
        # For channels to other services.
        self.peer_credentials = identity.for_channel() if identity else None
        self.guard(identity, "" if identity else "--mtls-certfile, --mtls-keyfile and --mtls-ca-certs")
        self._servers: list[grpc.aio.Server] = []
        self.lifecycle = Lifecycle()
        self.registry = new_registry()
        self.listeners: list[Callable[[str], AbstractAsyncContextManager[None]]] = []
        self._servicers: list[tuple[object, Callable[[Any, Any], None]]] = []
        self._service_names = [health.SERVICE_NAME, reflection.SERVICE_NAME]

    def guard(self, identity: Identity | None, missing_flags: str) -> None:
        """Set the gRPC port's TLS identity. The default is the mutual TLS one; the gateway overrides it.

        `missing_flags` names the flags that would authenticate callers, for a start-up warning. It is empty
        if callers are authenticated already.
        """
        self._credentials = identity.for_server() if identity else None
        self._missing_flags = missing_flags

    def add_servicer(
        self, servicer: object, add_to_server: Callable[[Any, Any], None], descriptor: ServiceDescriptor
    ) -> None:
        """Serve `servicer`, given its generated `add_..._to_server` function and its descriptor."""
        self._servicers.append((servicer, add_to_server))
        self._service_names.append(descriptor.full_name)
        self.lifecycle.report_as(descriptor.full_name)

    def add_listener(self, listen: Callable[[str], AbstractAsyncContextManager[None]]) -> None:
        """Add a port. The context `listen(host)` is entered at start-up, and exited after the drain."""
        self.listeners.append(listen)

    async def start(self) -> int:
        """Open the gRPC port, not ready, and return its number."""
        if self._missing_flags and not is_loopback(self._settings.host):
            logger.warning(
                "anyone who can reach %s can use this service; to prevent that, give %s",
                self._settings.host,
                self._missing_flags,
            )
        server = _grpc_server(GRPC_SHARE if self.listeners else GRPC_SHARE + HTTP_SHARE)
        for servicer, add_to_server in self._servicers:
            add_to_server(servicer, server)
        add_reflection(self._service_names, server)
        await self.lifecycle.set_ready(False)
        return await self._open(server, self._settings.grpc_port, "--grpc-port", self._credentials)

    async def start_health(self) -> int | None:
        """Open the health port, if there is one. Its own server keeps probes out of the requests' queue."""
        if (port := self._settings.health_port) is None:
            return None
        return await self._open(_grpc_server(HEALTH_SHARE), port, "--health-port", None)

    async def stop(self) -> None:
        await asyncio.gather(*(server.stop(_FLUSH_SECONDS) for server in self._servers))

    async def _open(
        self, server: grpc.aio.Server, port: int, flag: str, credentials: grpc.ServerCredentials | None
    ) -> int:
        add_health(self.lifecycle.health, server)
        # gRPC does not say why a bind failed, so a plain socket tries first.
        check_port(self._settings.host, port, flag)
        address = join_address(self._settings.host, port)
        try:
            if credentials is None:
                port = server.add_insecure_port(address)
            else:
                port = server.add_secure_port(address, credentials)
        except RuntimeError as error:
            raise ListenError(f"cannot listen on {address}: {error}") from error
        await server.start()
        self._servers.append(server)
        return port


def _grpc_server(share: float) -> grpc.aio.Server:
    """A server that closes new connections at once when it has used its `share` of file descriptors."""
    limit = ("grpc.max_allowed_incoming_connections", descriptors_for(share))
    return grpc.aio.server(options=(*SERVER_OPTIONS, limit))


@dataclass(frozen=True)
class Running(Generic[S]):
    service: S
    lifecycle: Lifecycle
    registry: CollectorRegistry
    grpc_port: int
    metrics_port: int
    health_port: int | None
    # HOST:PORT of the gRPC port, for a client on this machine.
    address: str
    task: asyncio.Task[None]

    async def wait_ready(self) -> None:
        """Return once the service is ready, or raise what stopped it."""
        await self.watch(asyncio.ensure_future(self.lifecycle.wait_ready()))

    async def watch(self, until: asyncio.Future[Any]) -> None:
        """Wait for `until`. If the service fails first, cancel it and raise the failure."""
        try:
            await asyncio.wait([until, self.task], return_when=asyncio.FIRST_COMPLETED)
            if self.task.done():
                self.task.result()
            await until
        finally:
            until.cancel()


@asynccontextmanager
async def serving(build: Callable[[Server], S], settings: ServerSettings) -> AsyncIterator[Running[S]]:
    """Open the ports, start the service and yield, without waiting for it to be ready.

    Leaving the block drains the service, closes the ports and cancels its `run`.
    """
    server = Server(settings)
    service = build(server)
    async with AsyncExitStack() as stack:
        metrics = serve_metrics(server.registry, settings.host, settings.metrics_port)
        metrics_port = stack.enter_context(metrics)
        grpc_port = await server.start()
        task = asyncio.create_task(service.run())
        stack.push_async_callback(_cancel, task)
        stack.push_async_callback(server.stop)
        health_port = await server.start_health()
        for listen in server.listeners:
            await stack.enter_async_context(listen(settings.host))
        address = local_address(settings.host, grpc_port)
        try:
            yield Running(
                service,
                server.lifecycle,
                server.registry,
                grpc_port,
                metrics_port,
                health_port,
                address,
                task,
            )
        except BaseException:
            await server.lifecycle.drain(0)
            raise
        await server.lifecycle.drain(settings.drain_timeout)
    if not task.cancelled():
        task.result()


async def _cancel(task: asyncio.Task[None]) -> None:
    task.cancel()
    await asyncio.wait([task])
