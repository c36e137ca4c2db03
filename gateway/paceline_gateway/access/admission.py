"""Admission: checks API keys, limits open requests, and times out clients that stop reading."""

import asyncio
import hashlib
import hmac
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager
from typing import TypeAlias

import grpc

from paceline_gateway.access import byte_budget
from paceline_gateway.access.keys import Key
from paceline_gateway.metrics import GatewayMetrics
from paceline_gateway.settings import GatewaySettings
from paceline_services.errors import RequestError, overloaded
from paceline_services.serving.lifecycle import Lifecycle

# Stands in for the caller's key on a gateway that has no API keys.
ANYONE = Key("")
# Requests started per event-loop iteration. Unpaced, a burst of 1,000 would stall health checks and streams.
_STARTS_PER_ITERATION = 4

# Awaits one write to the client under --send-timeout. A call must make one write at a time.
TimedWrite: TypeAlias = Callable[[Awaitable[None]], Awaitable[None]]


class SlowReader(RequestError):
    def __init__(self, seconds: float) -> None:
        message = f"the client has read nothing of the answer for {seconds:g} s (--send-timeout)"
        super().__init__(grpc.StatusCode.RESOURCE_EXHAUSTED, None, message)


class Admission:
    """Shared by both APIs. `method` becomes a metric label, so it must never be client-supplied."""

    def __init__(
        self, keys: Sequence[Key], settings: GatewaySettings, lifecycle: Lifecycle, metrics: GatewayMetrics
    ) -> None:
        self._keys = [(_digest(key.secret), key) for key in keys]
        self._settings = settings
        self._lifecycle = lifecycle
        self._metrics = metrics
        self._open: Counter[Key] = Counter()
        self._total = 0
        self.bodies = byte_budget.ByteBudget("open requests", byte_budget.TENANT_REQUEST_BYTES)
        self.answers = byte_budget.ByteBudget("unsent answers", byte_budget.TENANT_ANSWER_BYTES)
        self._starting = asyncio.Semaphore(_STARTS_PER_ITERATION)
        metrics.open_requests.set_function(lambda: self._total)

    def identify(self, method: str, authorization: str) -> Key:
        """Returns the configured key that matches an Authorization header. Raises RequestError."""
        if not self._keys:
            return ANYONE
        scheme, _, offered = authorization.strip().partition(" ")
        # Compare fixed-length digests of all keys, so that timing reveals nothing about any key.
        digest = _digest(offered.strip())
        matches = [key for known, key in self._keys if hmac.compare_digest(known, digest)]
        if scheme.lower() == "bearer" and matches:
            return matches[0]
        self._metrics.count_request(method, "", "", grpc.StatusCode.UNAUTHENTICATED)
        problem = "the API key is not valid" if scheme.lower() == "bearer" else "an API key is required"
        raise RequestError(
            grpc.StatusCode.UNAUTHENTICATED, None, f"{problem}: send one as `authorization: Bearer KEY`"
        )

    @asynccontextmanager
    async def admit(self, method: str, key: Key) -> AsyncIterator[TimedWrite]:
        """Counts the call as open, for the limits and for a drain, until it ends. Raises RequestError."""
        with ExitStack() as held:
            try:
                held.enter_context(self._lifecycle.admit())
                held.enter_context(self._open_request_slot(key))
            except RequestError as error:
                self._metrics.count_request(method, "", key.team, error.status)
                raise
            async with self._starting:
                await asyncio.sleep(0)
            async with self._send_timeout() as timed_write:
                yield timed_write

    @asynccontextmanager
    async def _send_timeout(self) -> AsyncIterator[TimedWrite]:
        """Raises SlowReader from the `with` block if a timed write, in any task, passes --send-timeout."""
        seconds, loop = self._settings.send_timeout, asyncio.get_running_loop()
        limit = asyncio.timeout(None)

        async def timed_write(write: Awaitable[None]) -> None:
            if not limit.expired():
                limit.reschedule(loop.time() + seconds)
            await write
            if not limit.expired():
                limit.reschedule(None)

        try:
            async with limit:
                yield timed_write
        except TimeoutError:
            if not limit.expired():
                raise
            self._metrics.slow_readers.inc()
            raise SlowReader(seconds) from None

    @contextmanager
    def _open_request_slot(self, key: Key) -> Iterator[None]:
        if key.concurrency is not None and self._open[key] >= key.concurrency:
            raise overloaded(f"this API key is at its limit of {key.concurrency} open requests")
        if self._total >= (limit := self._settings.max_open_requests):
            raise overloaded(f"the gateway is at its limit of {limit:,} open requests (--max-open-requests)")
        self._open[key] += 1
        self._total += 1
        try:
            yield
        finally:
            self._open[key] -= 1
            self._total -= 1


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="replace")).digest()
