"""A service's liveness, readiness and graceful drain."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager

from grpc_health.v1 import health, health_pb2

from paceline_services.errors import unavailable
from paceline_services.serving.tally import Tally

# The gRPC health service name for liveness. The empty name is readiness.
LIVENESS = "liveness"


class Lifecycle:
    """Starts alive and not ready. Readiness may change either way until the drain begins, which is final."""

    def __init__(self) -> None:
        self.health = health.aio.HealthServicer()
        self._health_names = [""]
        self._ready = asyncio.Event()
        self._requests = Tally()
        self.draining = False
        self.was_ready = False
        self.alive = True
        # Called when the drain ends, so that the service can fail still-open requests with its own status.
        self.at_drain_end: list[Callable[[], None]] = []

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
        await self.health.set(LIVENESS, statuses.SERVING if self.alive else statuses.NOT_SERVING)

    @asynccontextmanager
    async def watching(self, seconds: float, stalled: Callable[[], None]) -> AsyncIterator[None]:
        """A watchdog for one step. Past `seconds`, calls `stalled` and fails health checks until it ends."""
        alarms: list[asyncio.Task[None]] = []

        async def alarm() -> None:
            self.alive = False
            await self.set_ready(False)
            stalled()

        timer = asyncio.get_running_loop().call_later(
            seconds, lambda: alarms.append(asyncio.create_task(alarm()))
        )
        try:
            yield
        finally:
            timer.cancel()
            if alarms:
                await alarms[0]
                self.alive = True
                await self.set_ready(self.was_ready)

    async def wait_ready(self) -> None:
        await self._ready.wait()

    @contextmanager
    def admit(self) -> Iterator[None]:
        """Counts a request as open, so that a drain waits for it. Raises RequestError during a drain."""
        if self.draining:
            raise unavailable("this server is shutting down")
        with self._requests.hold():
            yield

    async def drain(self, seconds: float) -> None:
        """Turn not ready, and wait at most `seconds` for the admitted requests."""
        self.draining = True
        await self.set_ready(False)
        await self._requests.wait_idle(seconds)
        for hand_over in self.at_drain_end:
            hand_over()
