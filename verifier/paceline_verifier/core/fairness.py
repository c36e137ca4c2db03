"""How tenants share a verifier's queue, batch and threads. Without API keys there is one tenant."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import TypeVar

# A tenant with no place in the batch takes one from a tenant that has had this many more steps.
_TURN_STEPS = 32

T = TypeVar("T")


def has_place(taken: Counter[str], tenant: str, choices: int, places: int) -> bool:
    """Past a full queue, a tenant still gets its equal share of it, and always one request."""
    own, tenants = taken[tenant], len({tenant, *+taken})
    return not own or taken.total() + choices <= places or own + choices <= places // tenants


class Turns:
    """Counts the steps that have advanced each tenant, for when there is no room for all at once."""

    def __init__(self) -> None:
        self.steps: Counter[str] = Counter()

    def join(self, tenant: str, active: Collection[str]) -> None:
        """However long a tenant was idle, it has saved up one turn at most. Debts end when all are idle."""
        if tenant not in active:
            if not active:
                self.steps.clear()
            floor = min((self.steps[each] for each in active), default=0) - _TURN_STEPS
            self.steps[tenant] = max(self.steps.get(tenant, floor), floor)

    def is_due(self, tenant: str, before: str) -> bool:
        return self.steps[before] - self.steps[tenant] >= _TURN_STEPS


class TenantThreads:
    """Runs admission's work in threads. A tenant gets one for short work, and takes turns for long work."""

    def __init__(self) -> None:
        self._turns: defaultdict[tuple[str, bool], asyncio.Lock] = defaultdict(asyncio.Lock)
        self._long = ThreadPoolExecutor(1, "long-admission")

    async def run(self, tenant: str, work: Callable[[], T], *, long: bool = False) -> T:
        if not (tenant or long):
            return await asyncio.to_thread(work)
        await (turn := self._turns[tenant, long]).acquire()
        loop = asyncio.get_running_loop()
        running = loop.run_in_executor(self._long if long else None, copy_context().run, work)

        def ended(_: object) -> None:
            """Only now: a cancelled request's thread goes on. Its error is then for nobody."""
            turn.release()
            running.exception()

        running.add_done_callback(ended)
        return await asyncio.shield(running)
