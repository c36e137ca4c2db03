"""How many bytes of requests one tenant may have open, over HTTP and gRPC together."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeAlias

from paceline_services.errors import overloaded
from paceline_services.transport import MAX_MESSAGE_BYTES

# docs/api.md lists these limits.
MAX_TENANT_BYTES = 4 * MAX_MESSAGE_BYTES
_UNCHARGED_BYTES = 1 << 20  # of each body

# Is told the size of a body so far, and raises RequestError if there is no room for it.
Charge: TypeAlias = Callable[[int], None]


class BodyBudget:
    """Bounds the memory of each tenant's large requests. Only bytes that have arrived count."""

    def __init__(self) -> None:
        self._held: Counter[str] = Counter()

    @contextmanager
    def account(self, tenant: str) -> Iterator[Charge]:
        """Holds what one request is charged until the block ends."""
        held = 0

        def charge(size: int) -> None:
            nonlocal held
            due = max(0, size - _UNCHARGED_BYTES)
            self._held[tenant] += due - held
            held = due
            if self._held[tenant] > MAX_TENANT_BYTES:
                self._held[tenant] -= held  # the body is dropped, so the others need not be refused too
                held = 0
                raise overloaded(
                    f"your open requests are at their limit of {MAX_TENANT_BYTES >> 20} MiB together"
                )

        try:
            yield charge
        finally:
            self._held[tenant] -= held
