"""How many bytes of requests, and of answers, one tenant may have in a gateway, over HTTP and gRPC."""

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
TENANT_ANSWER_BYTES = MAX_HTTP_ANSWER_BYTES  # so an answer that is alone meets its own limit first
_UNCHARGED_BYTES = 1 << 20  # of each request or answer
_BYTES_PER_GC = 64 << 20
_GC_DELAY_SECONDS = 0.05  # in which a failed request lets go of its exception

# Is told a request's or an answer's size so far, and raises RequestError if there is no room for it.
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
        """Holds what one request is charged until the block ends."""
        held = 0

        def charge(size: int) -> None:
            nonlocal held
            due = max(0, size - _UNCHARGED_BYTES)
            self._held[tenant] += due - held
            held = due
            if self._held[tenant] > self._limit:
                self._release(tenant, held)  # this one is dropped, so the others need not be refused too
                held = 0
                raise overloaded(f"your {self._what} are at their limit of {self._limit >> 20} MiB together")

        try:
            yield charge
        finally:
            self._release(tenant, held)

    def _release(self, tenant: str, size: int) -> None:
        """A failed request's memory stays in a cycle with its exception. Python's collector counts objects
        and not bytes, so it might not run for gigabytes."""
        self._held[tenant] -= size
        self._uncollected += size
        if self._uncollected > _BYTES_PER_GC:
            self._uncollected = 0
            asyncio.get_running_loop().call_later(_GC_DELAY_SECONDS, gc.collect)
