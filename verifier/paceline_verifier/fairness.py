"""How tenants share a verifier's queue, batch and threads. Without API keys there is one tenant."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from typing import TypeVar, TypeVarTuple

# A tenant with no place in the batch takes one from a tenant that has had this many more steps.
_TURN_STEPS = 32

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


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
    """Runs work in the shared threads, of which a tenant gets one at a time."""

    def __init__(self) -> None:
        self._turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def run(self, tenant: str, work: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        if not tenant:
            return await asyncio.to_thread(work, *arguments)
        await (turn := self._turns[tenant]).acquire()
        running = asyncio.ensure_future(asyncio.to_thread(work, *arguments))

        def ended(_: object) -> None:
            """Only now: a cancelled request's thread goes on. Its error is then for nobody."""
            turn.release()
            if not running.cancelled():
                running.exception()

        running.add_done_callback(ended)
        return await asyncio.shield(running)
