"""The proposers that this verifier knows, and which of them gets a session."""

import time
from collections.abc import Iterable

import grpc

from paceline.v1 import generation_pb2 as public
from paceline_services.network.transport import open_channel
from paceline_verifier.metrics import VerifierMetrics
from paceline_verifier.speculation.remote.handshake import Target
from paceline_verifier.speculation.remote.link import ProposerLink


class Proposers:
    def __init__(
        self,
        target: Target,
        max_wait: float,
        metrics: VerifierMetrics,
        credentials: grpc.ChannelCredentials | None = None,
    ) -> None:
        self._target = target
        self._max_wait = max_wait
        self._metrics = metrics
        self._credentials = credentials
        self._links: dict[str, ProposerLink] = {}
        self._seen = set(target.wanted_drafts)
        metrics.proposers.set_function(
            lambda: sum(status.state == public.PROPOSER_STATE_READY for status in self.statuses())
        )
        metrics.known_proposers.set_function(lambda: len(self._links))

    async def follow(self, address: str, host: str) -> None:
        """Keeps a stream to the proposer at this address, until cancelled."""
        link = self._links[address] = ProposerLink(address, self._target, self._max_wait, self._metrics)
        try:
            async with open_channel(address, self._credentials, host) as channel:
                await link.run(channel)
        finally:
            if self._links[address] is link:
                del self._links[address]

    def statuses(self) -> list[public.ProposerStatus]:
        return [self._links[address].report() for address in sorted(self._links)]

    def drafts(self) -> list[str]:
        """The drafts on offer now."""
        names = sorted({name for link in self._links.values() for name in link.costs})
        self._seen.update(names)
        return names

    def known_drafts(self, named: Iterable[str]) -> set[str]:
        """What a request may name: any draft seen so far, or any at all until every proposer has answered."""
        unheard = not all(link.heard for link in self._links.values())
        return self._seen.union(self.drafts(), named if unheard else ())

    def choose(self, draft: str) -> ProposerLink | None:
        """The least loaded replica that answers in time and has room."""
        now = time.monotonic()
        usable = [
            link for link in self._links.values() if draft in link.costs and link.health.takes_sessions(now)
        ]
        return min(usable, key=lambda link: link.load, default=None)
