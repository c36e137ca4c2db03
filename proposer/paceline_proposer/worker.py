"""The proposer's loop: apply what the verifiers have sent, then run a step of each draft that has work."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from typing import NoReturn

from paceline_proposer.drafter import Drafter
from paceline_services.serving.lifecycle import Lifecycle

log = logging.getLogger(__name__)


class Worker:
    def __init__(self, lifecycle: Lifecycle, step_timeout: float) -> None:
        self._lifecycle = lifecycle
        self._step_timeout = step_timeout
        self.drafters: dict[str, Drafter] = {}
        self._changes: deque[Callable[[], None]] = deque()
        self._changed = asyncio.Event()

    def between_steps(self, change: Callable[[], None]) -> None:
        """Queues a change to sessions, whose pages a running step may be writing."""
        self._changes.append(change)
        self._changed.set()

    async def run(self) -> NoReturn:
        while True:
            await self._changed.wait()
            self._changed.clear()
            for drafter in self.drafters.values():
                for _ in range(len(self._changes)):  # not those that these changes queue
                    self._changes.popleft()()
                if planned := drafter.plan():
                    async with self._lifecycle.watching(self._step_timeout, self._stalled):
                        await drafter.step(planned)
                elif self._changes:
                    await asyncio.sleep(0)  # lets the streams read and write
            if any(drafter.busy for drafter in self.drafters.values()):
                self._changed.set()

    def _stalled(self) -> None:
        log.error(
            "a step has taken more than %g s (--step-timeout); failing health checks", self._step_timeout
        )
