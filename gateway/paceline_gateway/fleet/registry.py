"""The verifiers that this gateway knows."""

import asyncio

import grpc

from paceline.v1 import generation_pb2 as pb
from paceline_gateway.access.keys import Key
from paceline_gateway.fleet.link import VerifierLink
from paceline_gateway.fleet.polling import poll_pause
from paceline_gateway.fleet.routing import Replica, resolve_model
from paceline_gateway.metrics import GatewayMetrics
from paceline_gateway.settings import GatewaySettings
from paceline_services.network.transport import open_channel
from paceline_services.serving.lifecycle import Lifecycle

_RECHECK_WAIT_SECONDS = 1.0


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
        """Adds the verifier at this address to the fleet and polls it, until cancelled."""
        channel = open_channel(address, self._credentials, host)
        link = self._links[address] = VerifierLink(address, channel, self._settings.verifier_timeout)
        try:
            while True:
                await link.refresh()
                await self._publish_readiness()
                await asyncio.sleep(poll_pause(self._settings.poll_interval, len(self._links)))
        finally:
            del self._links[address]
            await self._publish_readiness()
            await link.close()

    def resolve_model(self, requested: str, key: Key) -> str:
        return resolve_model(requested, self.replicas(), key.models)

    def statuses(self) -> list[pb.VerifierStatus]:
        return [self._links[address].status for address in sorted(self._links)]

    async def refresh(self) -> None:
        await asyncio.gather(*(link.refresh() for link in self._links.values()))
        await self._publish_readiness()

    async def wait_for_rechecks(self) -> None:
        """Waits briefly for the status polls that `VerifierLink.recheck` has started."""
        if checks := [link.rechecking for link in self._links.values() if link.rechecking]:
            await asyncio.wait(checks, timeout=_RECHECK_WAIT_SECONDS)

    def link(self, address: str) -> VerifierLink:
        return self._links[address]

    def replicas(self) -> list[Replica]:
        return [link.replica() for link in self._links.values()]

    async def _publish_readiness(self) -> None:
        ready = sum(link.status.ready for link in self._links.values())
        self._metrics.verifiers.labels("ready").set(ready)
        self._metrics.verifiers.labels("not_ready").set(len(self._links) - ready)
        await self._lifecycle.set_ready(ready > 0)
