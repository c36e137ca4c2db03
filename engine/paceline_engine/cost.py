"""What a step costs, learned from the steps that run."""

import math
import time
from collections.abc import Collection
from dataclasses import dataclass, field, replace

from paceline_engine.batch import Span
from paceline_engine.cache.pages import PAGE_SIZE, pages_for
from paceline_engine.runner import Runner

# Fitted to benchmarks/steps.py.
_SHARPNESS = 8  # of the roofline's corner
_UNHIDDEN = 0.1  # the part of a row's arithmetic that does not overlap with reading the weights
_TILE_OVERHEAD = 0.25  # what an empty row of a tile costs, against a used one

# Attention is learned only from steps of which it is at least this part. Otherwise its terms would grow to
# explain any other cost that rises with the batch.
_LEAST_ATTENTION_SHARE = 0.1
_LEARNING_RATE, _FASTEST_LEARNING = 0.15, 0.5
_LARGEST_SURPRISE = 0.5  # in log time, so that one stall cannot rewrite the model
_PROBE_ROWS, _PROBE_OUTPUTS = 24, 128


@dataclass
class StepCost:
    """The products' time is a roofline: reading the weights or computing the rows, whichever is longer.

    Attention adds to that. `at` gives the cost for a batch's contexts; without it, they count as empty.
    """

    floor: float  # seconds to read the weights
    per_row: float  # seconds to compute one row's products
    per_cached: float = 0.0  # seconds to read one token's keys and values
    per_attended: float = 0.0  # seconds for one row to attend to one token
    in_experts: float = 0.0  # the part of the weights that lies in experts
    experts_used: float = 1.0  # the part of the experts that one row reads
    tile_rows: int = 1  # the kernels work in tiles of this many rows, so cost rises in steps
    # If steps are padded to buckets of rows: by ascending size, each one's time over the roofline's.
    buckets: dict[int, float] = field(default_factory=dict)
    cached: int = 0  # tokens of context in the whole batch
    context: float = 0.0  # tokens that an average row attends to
    _was_too_high: bool = field(default=False, compare=False, repr=False)  # for the last step, by far

    def at(self, contexts: Collection[int]) -> "StepCost":
        """For decoding sequences of these lengths."""
        return replace(self, cached=sum(contexts), context=sum(contexts) / max(1, len(contexts)))

    def seconds_of(self, spans: Collection[Span]) -> float:
        """Seconds for exactly this step."""
        return self._at_spans(spans).seconds(_rows(spans))

    def seconds(self, rows: float) -> float:
        bucket = self._bucket(rows) if self.buckets else None
        computed = bucket or rows
        reading = self._reading(rows) + _UNHIDDEN * self.per_row * max(0.0, computed - 1)
        empty = -computed % self.tile_rows
        computing = (computed + _TILE_OVERHEAD * empty) * self.per_row
        products = reading * (1 + (computing / reading) ** _SHARPNESS) ** (1 / _SHARPNESS)
        return float(products * (self.buckets[bucket] if bucket else 1) + self._attention(rows))

    def rows_alike(self, rows: int) -> int:
        """After `rows` rows, at most how many more share one tile or bucket, and so cost what one does."""
        bucket = self._bucket(rows + 1)
        return bucket - rows if bucket else self.tile_rows

    @property
    def row_seconds(self) -> float:
        """What one more row costs, once the free ones are used."""
        return self.per_row + self.context * self.per_attended

    @property
    def free_rows(self) -> int:
        """How many rows cost about what one does."""
        return max(1, int(self.floor / self.row_seconds))

    def prefill_seconds(self, rows: int, start: int = 0) -> float:
        """For `rows` tokens that follow `start` cached ones."""
        return rows * (self.per_row + self.per_attended * (start + rows / 2))

    def prefill_rows(self, seconds: float, start: int = 0) -> int:
        """The inverse of `prefill_seconds`."""
        first, seconds = self.per_row + self.per_attended * start, max(0.0, seconds)
        return int(2 * seconds / (first + math.sqrt(first**2 + 2 * self.per_attended * seconds)))

    def observe(self, spans: Collection[Span], seconds: float) -> None:
        """Corrects each learned term by its share of the prediction, so that all stay true for any batch."""
        step, rows = self._at_spans(spans), _rows(spans)
        predicted = step.seconds(rows)
        surprise = math.log(max(seconds, 1e-9) / predicted)
        # Other programs only ever slow a step down. So a far faster step, if it is wide or the second
        # in a row, shows that the costs were learned on a busy machine, and is believed in full.
        too_high = surprise < -_LARGEST_SURPRISE
        outdated, self._was_too_high = too_high and (self._was_too_high or rows >= _PROBE_ROWS), too_high
        # A long step has averaged the noise out, and counts for more.
        rate = min(_FASTEST_LEARNING, _LEARNING_RATE * predicted / self.floor)
        correction = (
            surprise if outdated else rate * max(-_LARGEST_SURPRISE, min(_LARGEST_SURPRISE, surprise))
        )
        bucket = self._bucket(rows)
        if bucket:  # half goes to the terms, so that buckets that are seldom used follow a general change
            correction /= 2
        terms = ["floor", "per_row"]
        if step._attention(rows) >= _LEAST_ATTENTION_SHARE * predicted:
            terms += ["per_cached", "per_attended"]
        for term in terms:
            value = getattr(self, term)
            setattr(step, term, value * 1.01)
            share = math.log(step.seconds(rows) / predicted, 1.01)
            setattr(step, term, value)
            setattr(self, term, value * math.exp(correction * share))
        if outdated and "per_cached" not in terms:  # attention was slowed as the products were
            self.per_cached *= self.floor / step.floor
            self.per_attended *= self.per_row / step.per_row
        if bucket:
            self.buckets[bucket] *= math.exp(correction * (1 - step._attention(rows) / predicted))
            self._rescale(self.buckets[bucket] ** _LEARNING_RATE)

    def _rescale(self, factor: float) -> None:
        """Changes no prediction. It keeps the terms true on their own, as proposers report only them."""
        self.floor, self.per_row = self.floor * factor, self.per_row * factor
        for bucket in self.buckets:
            self.buckets[bucket] /= factor

    def _bucket(self, rows: float) -> int | None:
        return next((bucket for bucket in self.buckets if bucket >= rows), None)

    def _at_spans(self, spans: Collection[Span]) -> "StepCost":
        attended = sum(len(span.tokens) * (span.start + span.end) / 2 for span in spans)
        return replace(self, cached=sum(span.start for span in spans), context=attended / _rows(spans))

    def _attention(self, rows: float) -> float:
        return self.cached * self.per_cached + rows * self.context * self.per_attended

    def _reading(self, rows: float) -> float:
        """More rows read more experts, as if each row chose its own at random."""
        if not self.in_experts:
            return self.floor
        unused = 1 - self.experts_used
        return float(
            self.floor * (1 - self.in_experts * unused ** max(rows, 1)) / (1 - self.in_experts * unused)
        )


def _rows(spans: Collection[Span]) -> int:
    return sum(len(span.tokens) for span in spans)


def measure_cost(runner: Runner) -> StepCost:
    """Times a few steps, which also warms the model up. It overwrites the pool's first pages."""

    def best_of(repeats: int, rows: int) -> float:
        tokens = [row % runner.vocabulary_size for row in range(rows)]
        times = []
        for _ in range(repeats):
            start = time.perf_counter()
            runner.run([Span(tokens, 0, range(pages_for(rows)), outputs=min(rows, _PROBE_OUTPUTS))]).wait()
            times.append(time.perf_counter() - start)
        return min(times)

    backend, most = runner.backend, min(runner.max_model_len, runner.pool.pages * PAGE_SIZE)
    sizes = [rows for rows in backend.row_buckets if rows <= most] or [min(_PROBE_ROWS, most)]
    # The largest first: a GPU's allocator reuses a block only for what is smaller.
    floor, timed = best_of(3, 1), {rows: best_of(2, rows) for rows in reversed(sizes)}
    rows, wide = sizes[-1], timed[sizes[-1]]
    cost = StepCost(
        floor,
        0.0,
        in_experts=backend.in_experts,
        experts_used=backend.experts_used,
        tile_rows=backend.tile_rows,
    )
    # If these rows were still free, the corner lies somewhere beyond them. Larger steps will locate it.
    cost.per_row = wide / rows / (1 if wide > 1.3 * cost.seconds(rows) else 2)
    cost.buckets = {
        rows: timed[rows] / cost.seconds(rows) if rows in timed else 1.0 for rows in backend.row_buckets
    }
    # Timing a long context would slow the start, so attention begins from the cache's size, and is learned.
    token_share = runner.pool.all_layers_page_bytes / PAGE_SIZE / runner.weight_bytes
    cost.per_cached, cost.per_attended = floor * token_share, cost.per_row * token_share
    return cost
