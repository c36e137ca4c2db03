"""Rate-limits the CPU time spent parsing and validating large requests, so that they delay no others."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import TypeVar

T = TypeVar("T")

# Pauses shorter than this are put off, so ordinary traffic never sleeps.
_BURST_SECONDS = 0.02
# A request of up to this size never waits for another.
_UNPACED_BYTES = 4096
# Work on a request above this size runs in a thread, so that the event loop keeps running.
_THREAD_BYTES = 256 * 1024


class SizeFairLock:
    """A lock with a queue per power-of-two size. The queues take turns, so small work is not starved."""

    def __init__(self) -> None:
        self._queues: defaultdict[int, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._lock = asyncio.Lock()

    @asynccontextmanager
    async def hold(self, size: int) -> AsyncIterator[None]:
        async with self._queues[size.bit_length()], self._lock:
            yield


class Pacer:
    """Keeps synchronous work to half of the event loop's time, however much is ready at once."""

    def __init__(self) -> None:
        self._lock = SizeFairLock()
        self._next_start = 0.0  # by then the loop has had as much free time as the work took

    async def run(self, size: int, work: Callable[[], T]) -> T:
        """`size` is the request's, in bytes. Work in a thread is paced too, because it takes the GIL."""
        if size <= _UNPACED_BYTES:
            return work()
        async with self._lock.hold(size):
            if (pause := self._next_start - time.monotonic()) > _BURST_SECONDS:
                await asyncio.sleep(pause)
            start = time.monotonic()
            try:
                return await asyncio.to_thread(work) if size > _THREAD_BYTES else work()
            finally:
                self._next_start = max(self._next_start, start) + 2 * (time.monotonic() - start)
