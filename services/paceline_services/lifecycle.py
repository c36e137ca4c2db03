"""Whether a service takes requests, and which ones it still has to finish."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from grpc_health.v1 import health, health_pb2

from paceline_services.errors import unavailable


class Lifecycle:
    """Starts not ready. Readiness may change either way until the drain begins, which is final."""

    def __init__(self) -> None:
        self.health = health.aio.HealthServicer()
        self._health_names = [""]
        self._ready = asyncio.Event()
        self._idle = asyncio.Event()
        self._idle.set()
        self._open_requests = 0
        self.draining = False
        self.was_ready = False

    @property
    def ready(self) -> bool:
        return self._ready.is_set()

    def report_as(self, grpc_service: str) -> None:
        """Answer health checks for this name as well as for the empty one."""
        self._health_names.append(grpc_service)

    async def set_ready(self, ready: bool) -> None:
        if ready and not self.draining:
            self._ready.set()
            self.was_ready = True
        else:
            self._ready.clear()
        statuses = health_pb2.HealthCheckResponse
        for name in self._health_names:
            await self.health.set(name, statuses.SERVING if self.ready else statuses.NOT_SERVING)

    async def wait_ready(self) -> None:
        await self._ready.wait()

    @contextmanager
    def admit(self) -> Iterator[None]:
        """Hold the drain open for one request. Raises RequestError once the drain has begun."""
        if self.draining:
            raise unavailable("this server is shutting down")
        self._open_requests += 1
        self._idle.clear()
        try:
            yield
        finally:
            self._open_requests -= 1
            if not self._open_requests:
                self._idle.set()

    async def drain(self, seconds: float) -> None:
        """Turn not ready, and wait at most `seconds` for the admitted requests."""
        self.draining = True
        await self.set_ready(False)
        with suppress(TimeoutError):
            await asyncio.wait_for(self._idle.wait(), seconds)
