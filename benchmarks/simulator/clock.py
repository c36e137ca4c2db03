"""An event loop on which time passes only when everything waits, and then at once."""

import asyncio
import selectors
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar
from unittest.mock import patch

T = TypeVar("T")


class _Selector(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout: float | None = None) -> list[Any]:
        if timeout is None:
            raise RuntimeError("the simulation is deadlocked")
        self.now += timeout
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    """Work that would go to a thread runs at once, and then takes the time that it has asked for."""

    def __init__(self) -> None:
        self.selector = _Selector()
        super().__init__(self.selector)
        self._charge = asyncio.Lock(), 0.0

    def charge(self, processor: asyncio.Lock, seconds: float) -> None:
        """Called by such work. Work on one processor takes turns."""
        self._charge = processor, seconds

    def run_in_executor(
        self, executor: Any, function: Callable[..., T], *arguments: Any
    ) -> asyncio.Future[T]:
        self._charge = asyncio.Lock(), 0.0
        result = function(*arguments)

        async def computing(processor: asyncio.Lock, seconds: float) -> T:
            async with processor:
                return await asyncio.sleep(seconds, result)

        return self.create_task(computing(*self._charge))


def run_in_virtual_time(main: Coroutine[Any, Any, T]) -> T:
    loop = VirtualLoop()

    def now() -> float:
        return loop.selector.now

    with (
        patch("time.monotonic", now),
        patch("time.perf_counter", now),
        asyncio.Runner(loop_factory=lambda: loop) as runner,
    ):
        return runner.run(main)
