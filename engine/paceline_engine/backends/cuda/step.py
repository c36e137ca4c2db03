"""A batch as one array of int32, in which everything that a kernel reads has a fixed place.

A CUDA graph holds addresses and grid sizes. So whatever changes between steps, lengths included, is read
from this array on the device.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, chain

import numpy as np
import torch
from numpy.typing import NDArray

from paceline_engine.backends.cuda.attention_plan import PlacedSpan, Tiling, WorkItem, plan, tree_table
from paceline_engine.batch import Batch
from paceline_engine.cache.pages import PAGE_SIZE, pages_for

_ALIGNMENT = 4  # of each part, in int32s, so that Triton sees the same kind of pointer in every bucket


@dataclass(frozen=True)
class Plan:
    tiling: Tiling
    items: torch.Tensor  # [items, the fields of a WorkItem]
    partials: torch.Tensor  # [rows, 2]: where a row's partial results begin, and their count; 0 for padding


@dataclass(frozen=True)
class Step:
    """Views of the array on the device. Rows from `live_rows` on are padding."""

    live_rows: torch.Tensor
    tokens: torch.Tensor
    positions: torch.Tensor
    slots: torch.Tensor  # where a row's keys and values go; -1 for padding
    ranks: torch.Tensor  # a row's rank in its `tree_table`; -1 in the trunk
    plans: list[Plan]  # one for each layer
    tables: torch.Tensor  # each span's pages and its `tree_table`


class StepLayout:
    """For batches of at most `rows` rows in `spans` spans."""

    def __init__(self, rows: int, spans: int, layers: Sequence[Tiling]) -> None:
        self.rows, self.spans, self._layers = rows, spans, layers
        self._tilings = list(dict.fromkeys(layers))
        self._sizes = [1, rows, rows, rows, rows]
        for tiling in self._tilings:
            self._sizes += tiling.most_items(rows, spans) * len(WorkItem._fields), 2 * rows
        self._starts = list(accumulate((size + -size % _ALIGNMENT for size in self._sizes), initial=0))
        self._empty = np.zeros(self._starts[-1], np.int32)
        self._empty[self._starts[3] : self._starts[4]] = -1

    def pack(self, batch: Batch) -> NDArray[np.int32]:
        slots: list[int] = []
        ranks: list[int] = []
        tables = [0]  # never empty, so that it has an address
        placed = []
        for span in batch.spans:
            pages, tree = span.pages[: pages_for(span.end)], tree_table(tuple(span.parents))
            placed.append(PlacedSpan(span, len(slots), len(tables), len(tables) + len(pages)))
            tables += pages
            tables += tree
            slots += [
                pages[at // PAGE_SIZE] * PAGE_SIZE + at % PAGE_SIZE for at in range(span.start, span.end)
            ]
            ranks += [-1] * (span.trunk - span.start)
            ranks += tree[1 + 3 * max(0, span.start - span.trunk) :: 3]
        parts: list[Sequence[int] | NDArray[np.int64]] = [[len(slots)], batch.tokens, batch.positions]
        parts += slots, ranks
        for tiling in self._tilings:
            items, partials = plan(tiling, placed)
            parts += list(chain.from_iterable(items)), partials
        array = np.concatenate([self._empty, np.array(tables, np.int32)])
        for part, start, size in zip(parts, self._starts, self._sizes, strict=False):
            array[start : start + size][: len(part)] = part
        return array

    def view(self, array: torch.Tensor) -> Step:
        parts = [array[start : start + size] for start, size in zip(self._starts, self._sizes, strict=False)]
        live_rows, tokens, positions, slots, ranks, *rest = parts
        plans = {
            tiling: Plan(tiling, items.view(-1, len(WorkItem._fields)), partials.view(-1, 2))
            for tiling, items, partials in zip(self._tilings, rest[::2], rest[1::2], strict=True)
        }
        by_layer = [plans[tiling] for tiling in self._layers]
        return Step(live_rows, tokens, positions, slots, ranks, by_layer, array[self._starts[-1] :])
