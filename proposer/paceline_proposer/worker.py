"""The proposer's loop: apply what the verifiers have sent, then run a step of each draft that has work."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import NoReturn

from paceline_proposer.drafter import Drafter


class Worker:
    def __init__(self) -> None:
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
                while self._changes:
                    self._changes.popleft()()
                if planned := drafter.plan():
                    await drafter.step(planned)
            if any(drafter.busy for drafter in self.drafters.values()):
                self._changed.set()
