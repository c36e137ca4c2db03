"""What a step costs, learned from the steps that run."""

import math
import time
from dataclasses import dataclass, replace

from paceline_engine.batch import Span
from paceline_engine.cache.pages import PAGE_SIZE, pages_for
from paceline_engine.runner import Runner

# Fitted to benchmarks/steps.py: the corner between the two limits, the part of a row's arithmetic that
# reading the weights does not hide, and the part of a full tile's work that is done for any number of rows.
_SHARPNESS, _UNHIDDEN, _TILE_OVERHEAD = 8, 0.1, 0.25
_LEARNING_RATE, _FASTEST_LEARNING = 0.15, 0.5
_LARGEST_SURPRISE = 0.5  # in log time; one stall must not rewrite the model
_PROBE_ROWS = 24


@dataclass
class StepCost:
    """A roofline: a step takes the time to read the weights, or to compute its rows, whichever is longer."""

    floor: float
    per_row: float
    in_experts: float = 0.0  # the part of the weights
    experts_used: float = 1.0  # the part of those that one row reads
    tile_rows: int = 1  # the kernels take this many together, so the one after costs most

    def seconds(self, rows: float) -> float:
        reading = self._reading(rows) + _UNHIDDEN * self.per_row * max(0.0, rows - 1)
        empty = -rows % self.tile_rows
        computing = (rows + _TILE_OVERHEAD * empty) * self.per_row
        return float(reading * (1 + (computing / reading) ** _SHARPNESS) ** (1 / _SHARPNESS))

    def _reading(self, rows: float) -> float:
        """More rows touch more experts, as if each chose its own at random."""
        if not self.in_experts:
            return self.floor
        unused = 1 - self.experts_used
        return float(
            self.floor * (1 - self.in_experts * unused ** max(rows, 1)) / (1 - self.in_experts * unused)
        )

    def rows_within(self, seconds: float) -> int:
        return int(seconds / self.per_row)

    @property
    def free_rows(self) -> int:
        """How many rows cost about what one does."""
        return max(1, self.rows_within(self.floor))

    def observe(self, rows: int, seconds: float) -> None:
        """Moves each limit by its part in the prediction, so that both stay true at any batch size."""
        predicted = self.seconds(rows)
        surprise = max(-_LARGEST_SURPRISE, min(_LARGEST_SURPRISE, math.log(max(seconds, 1e-9) / predicted)))
        floor_part = math.log(replace(self, floor=self.floor * 1.01).seconds(rows) / predicted, 1.01)
        # A long step has averaged the noise out, and counts for more.
        correction = surprise * min(_FASTEST_LEARNING, _LEARNING_RATE * predicted / self.floor)
        self.floor *= math.exp(correction * floor_part)
        self.per_row *= math.exp(correction * (1 - floor_part))


def measure_cost(runner: Runner) -> StepCost:
    """Times a few steps, which also warms the model up. It overwrites the pool's first pages."""

    def best_of(repeats: int, rows: int) -> float:
        span = Span(
            [row % runner.vocabulary_size for row in range(rows)], 0, range(pages_for(rows)), outputs=rows
        )
        times = []
        for _ in range(repeats):
            start = time.perf_counter()
            runner.run([span])
            times.append(time.perf_counter() - start)
        return min(times)

    rows = min(_PROBE_ROWS, runner.max_model_len, runner.pool.pages * PAGE_SIZE)
    floor, wide = best_of(3, 1), best_of(2, rows)
    backend = runner.backend
    cost = StepCost(floor, 0.0, backend.in_experts, backend.experts_used, backend.tile_rows)
    # If these rows were still free, where the corner lies is unknown; larger steps will tell.
    cost.per_row = wide / rows / (1 if wide > 1.3 * cost.seconds(rows) else 2)
    return cost
