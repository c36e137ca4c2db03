"""Shares out the time that goes into parsing and checking requests, so that large ones delay no others."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

# Work runs without a pause until it is this far ahead of its share. Ordinary requests never get there.
_BURST_SECONDS = 0.02


class SizeFairLock:
    """A lock for which sizes take turns: a request waits for at most one of each other power of two."""

    def __init__(self) -> None:
        self._queues: defaultdict[int, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._lock = asyncio.Lock()

    @asynccontextmanager
    async def hold(self, size: int) -> AsyncIterator[None]:
        async with self._queues[size.bit_length()], self._lock:
            yield


class Pacer:
    """Keeps blocks of synchronous work to half of the event loop's time, however many are ready at once."""

    def __init__(self) -> None:
        self._lock = SizeFairLock()
        self._rested_at = 0.0  # when the loop will have had as much time as the blocks so far

    @asynccontextmanager
    async def turn(self, size: int) -> AsyncIterator[None]:
        """`size` is the request's, in bytes. The block must not await."""
        async with self._lock.hold(size):
            if (ahead := self._rested_at - time.monotonic()) > _BURST_SECONDS:
                await asyncio.sleep(ahead)
            start = time.monotonic()
            try:
                yield
            finally:
                self._rested_at = max(self._rested_at, start) + 2 * (time.monotonic() - start)
