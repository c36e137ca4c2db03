"""The verifiers that this gateway knows, and calling one of them with failover."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import TypeVar

import grpc

from paceline.v1 import generation_pb2 as pb
from paceline_gateway.keys import Key
from paceline_gateway.link import VerifierLink
from paceline_gateway.metrics import GatewayMetrics
from paceline_gateway.routing import Replica, choose_replica, resolve_model
from paceline_gateway.settings import GatewaySettings
from paceline_services.errors import unavailable
from paceline_services.lifecycle import Lifecycle
from paceline_services.transport import open_channel

logger = logging.getLogger(__name__)

T = TypeVar("T")


def is_verifier_loss(error: grpc.aio.AioRpcError) -> bool:
    """Whether the verifier went away or is going, which says nothing against the request."""
    return error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)


class Fleet:
    def __init__(
        self,
        lifecycle: Lifecycle,
        metrics: GatewayMetrics,
        settings: GatewaySettings,
        credentials: grpc.ChannelCredentials | None,
    ) -> None:
        self._lifecycle = lifecycle
        self._metrics = metrics
        self._settings = settings
        self._credentials = credentials
        self._links: dict[str, VerifierLink] = {}

    async def follow(self, address: str, host: str = "") -> None:
        """Keep the verifier at this address in the fleet, until cancelled."""
        link = self._links[address] = VerifierLink(address, open_channel(address, self._credentials, host))
        try:
            while True:
                await link.refresh()
                await self._publish_readiness()
                await asyncio.sleep(self._settings.poll_interval)
        finally:
            del self._links[address]
            await self._publish_readiness()
            await link.close()

    def resolve_model(self, requested: str, key: Key) -> str:
        return resolve_model(requested, self._replicas(), key.models)

    def statuses(self) -> list[pb.VerifierStatus]:
        return [self._links[address].status for address in sorted(self._links)]

    async def refresh(self) -> None:
        await asyncio.gather(*(link.refresh() for link in self._links.values()))
        await self._publish_readiness()

    async def call(
        self, model: str, attempt: Callable[[VerifierLink], Awaitable[T]], prefix: bytes = b""
    ) -> T:
        """Run `attempt` on the best verifier of the model, and on the next best while verifiers are lost."""
        tried: set[str] = set()
        last_failure = ""
        while replica := choose_replica(model, self._replicas(), tried, prefix):
            if tried:
                self._metrics.retries.labels(model).inc()
            tried.add(replica.address)
            link = self._links[replica.address]
            try:
                with link.in_use():
                    return await attempt(link)
            except grpc.aio.AioRpcError as error:
                if not is_verifier_loss(error):
                    raise
                logger.warning("verifier %s did not take a request: %s", link.address, error.details())
                last_failure = f" (the last one tried said: {error.details()})"
        raise unavailable(f"no verifier of {model} is ready{last_failure}; `paceline status` says why")

    def _replicas(self) -> list[Replica]:
        return [link.replica() for link in self._links.values()]

    async def _publish_readiness(self) -> None:
        ready = sum(link.status.ready for link in self._links.values())
        self._metrics.verifiers.labels("ready").set(ready)
        self._metrics.verifiers.labels("not_ready").set(len(self._links) - ready)
        await self._lifecycle.set_ready(ready > 0)
