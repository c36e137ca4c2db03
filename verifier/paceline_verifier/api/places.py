"""The limit on open choices, which a request must pass before any work is done for it."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from paceline_services.errors import verifier_full
from paceline_verifier.core.fairness import has_place
from paceline_verifier.core.scheduler import Scheduler
from paceline_verifier.metrics import VerifierMetrics


class Places:
    def __init__(self, total: int, scheduler: Scheduler, metrics: VerifierMetrics) -> None:
        self.total = total
        self._scheduler = scheduler
        self._metrics = metrics
        self.arriving: Counter[str] = Counter()  # choices in admission, by tenant

    @contextmanager
    def holding(self, choices: int, tenant: str, *, moved: bool) -> Iterator[None]:
        """Holds places in the queue while a request is admitted. Raises RequestError if there are none."""
        taken = self.arriving + self._scheduler.open_choices
        if not has_place(taken, tenant, choices, self.total * (2 if moved else 1)):
            self._metrics.refused.inc()
            raise verifier_full(self.total)
        self.arriving[tenant] += choices
        try:
            yield
        finally:
            self.arriving[tenant] -= choices
