"""Adds finished requests to the store on a thread of its own, so that no step waits for indexing."""

import logging
import threading
from collections import Counter, deque

from paceline_verifier.speculation.history.store import SEGMENT_OVERHEAD, Exchange, Store

log = logging.getLogger(__name__)

THREAD_NAME = "history"
_MOST_WAITING_TOKENS = 1 << 20


class Recorder:
    """Tenants take turns. If it falls far behind, the tenant with the most waiting loses its oldest."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._lock = threading.Lock()
        self._waiting: dict[str, deque[Exchange]] = {}  # by tenant, in the order of their turns
        self._tokens: Counter[str] = Counter()
        self._working = False

    def record(self, exchange: Exchange) -> None:
        """Returns at once."""
        with self._lock:
            while self._tokens.total() > _MOST_WAITING_TOKENS:
                ((largest, _),) = self._tokens.most_common(1)
                self._take(largest)
            self._waiting.setdefault(exchange.tenant, deque()).append(exchange)
            self._tokens[exchange.tenant] += _size(exchange)
            idle, self._working = not self._working, True
        if idle:
            try:
                threading.Thread(target=self._work, name=THREAD_NAME, daemon=True).start()
            except RuntimeError as error:  # the host has no thread to spare; the next request tries again
                self._working = False
                log.warning("the draft history is not being updated: %s", error)

    def _work(self) -> None:
        while exchange := self._next():
            try:
                self._store.add(exchange)
            except Exception:
                log.exception("a request could not be added to the draft history")

    def _next(self) -> Exchange | None:
        with self._lock:
            self._working = bool(self._waiting)
            return self._take(next(iter(self._waiting))) if self._waiting else None

    def _take(self, tenant: str) -> Exchange:
        """The tenant's oldest. Its turn comes again after all the others'."""
        queue = self._waiting.pop(tenant)
        exchange = queue.popleft()
        self._tokens[tenant] -= _size(exchange)
        if queue:
            self._waiting[tenant] = queue
        else:
            del self._tokens[tenant]
        return exchange


def _size(exchange: Exchange) -> int:
    return len(exchange.prompt) + len(exchange.answer) + SEGMENT_OVERHEAD
