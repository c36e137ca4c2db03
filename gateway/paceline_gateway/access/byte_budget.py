"""Per-tenant limits on the memory that requests and unsent answers take in a gateway, over both APIs."""

import asyncio
import gc
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeAlias

from paceline_services.errors import overloaded
from paceline_services.network.transport import MAX_MESSAGE_BYTES
from paceline_services.protocol.limits import MAX_HTTP_ANSWER_BYTES

# docs/api.md lists these limits.
TENANT_REQUEST_BYTES = 4 * MAX_MESSAGE_BYTES
TENANT_ANSWER_BYTES = MAX_HTTP_ANSWER_BYTES  # so a lone answer hits the per-answer limit first
_UNCHARGED_BYTES = 1 << 20  # the first MiB of each request or answer is free
_BYTES_PER_GC = 64 << 20
_GC_DELAY_SECONDS = 0.05  # time for a failed request to drop its exception

# Takes a request's or an answer's total size so far. Raises RequestError if the tenant is over budget.
Charge: TypeAlias = Callable[[int], None]


class ByteBudget:
    """Bounds the memory that each tenant takes. Only bytes that have arrived count."""

    def __init__(self, what: str, limit: int) -> None:
        self._what = what
        self._limit = limit
        self._held: Counter[str] = Counter()
        self._uncollected = 0

    @contextmanager
    def account(self, tenant: str) -> Iterator[Charge]:
        """Yields the Charge for one request or answer. Its bytes are released when the block ends."""
        held = 0

        def charge(size: int) -> None:
            nonlocal held
            due = max(0, size - _UNCHARGED_BYTES)
            self._held[tenant] += due - held
            held = due
            if self._held[tenant] > self._limit:
                self._release(tenant, held)  # at once, so that the tenant's other requests survive
                held = 0
                raise overloaded(f"your {self._what} are at their limit of {self._limit >> 20} MiB together")

        try:
            yield charge
        finally:
            self._release(tenant, held)

    def _release(self, tenant: str, size: int) -> None:
        """Also schedules garbage collections. A failed request's buffers are in a cycle with its exception,
        and Python's collector counts objects, not bytes, so gigabytes could pile up."""
        self._held[tenant] -= size
        self._uncollected += size
        if self._uncollected > _BYTES_PER_GC:
            self._uncollected = 0
            asyncio.get_running_loop().call_later(_GC_DELAY_SECONDS, gc.collect)
