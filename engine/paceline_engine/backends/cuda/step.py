"""A batch as one array of int32, in which everything that a kernel reads has a fixed place.

A CUDA graph holds addresses and grid sizes. So whatever changes between steps, lengths included, is read
from this array on the device.
"""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain

import numpy as np
import torch
from numpy.typing import NDArray

from paceline_engine.backends.cuda.plans.attention import PlacedSpan, Tiling, WorkItem, plan, tree_table
from paceline_engine.backends.cuda.plans.recurrence import StateItem, plan_states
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
    sliding_slots: torch.Tensor  # the same for layers that have sliding pages
    ranks: torch.Tensor  # a row's rank in its `tree_table`; -1 in the trunk
    states: torch.Tensor  # [spans, the fields of a StateItem]; empty without recurrent layers
    plans: dict[int, Plan]  # by layer, for those of attention
    tables: torch.Tensor  # each span's `tree_table` and pages, and the lists of its StateItem

    def slots_of(self, layer: int) -> torch.Tensor:
        return self.sliding_slots if self.plans[layer].tiling.slides else self.slots


class StepLayout:
    """For batches of at most `rows` rows in `spans` spans."""

    def __init__(self, rows: int, spans: int, layers: Mapping[int, Tiling], recurrent: bool = False) -> None:
        """`layers` has those of attention, and `recurrent` says whether there are others."""
        self.rows, self.spans, self._layers, self._recurrent = rows, spans, layers, recurrent
        self._tilings = list(dict.fromkeys(layers.values()))
        # For each kind of page that a layer uses, by whether it slides: how far back any such layer sees.
        self._windows: dict[bool, int] = {}
        self._sizes = [1, rows, rows, rows, rows, rows, spans * len(StateItem._fields) if recurrent else 0]
        for tiling in self._tilings:
            window = tiling.spec.window or sys.maxsize
            self._windows[tiling.slides] = max(window, self._windows.get(tiling.slides, 0))
            self._sizes += tiling.most_items(rows, spans) * len(WorkItem._fields), 2 * rows
        self._starts = list(accumulate((size + -size % _ALIGNMENT for size in self._sizes), initial=0))
        self._empty = np.zeros(self._starts[-1], np.int32)
        self._empty[self._starts[3] : self._starts[5]] = -1  # both kinds of slot

    def pack(self, batch: Batch) -> NDArray[np.int32]:
        ranks: list[int] = []
        slots: dict[bool, list[int]] = {False: [], True: []}
        placed: dict[bool, list[PlacedSpan]] = {False: [], True: []}
        tables = [0]  # never empty, so that it has an address
        for span in batch.spans:
            tree, tree_start = tree_table(tuple(span.parents)), len(tables)
            tables += tree
            for slides, window in self._windows.items():
                pages = span.sliding_pages if slides and span.sliding_pages else span.pages
                # Pages behind the window are left out, and no work item reaches back to them.
                behind = max(0, min(span.start, span.trunk) + 1 - window) // PAGE_SIZE
                placed[slides].append(PlacedSpan(span, len(ranks), len(tables) - behind, tree_start))
                tables += pages[behind : pages_for(span.end)]
                slots[slides] += [
                    pages[at // PAGE_SIZE] * PAGE_SIZE + at % PAGE_SIZE for at in range(span.start, span.end)
                ]
            ranks += [-1] * (span.trunk - span.start)
            ranks += tree[1 + 3 * max(0, span.start - span.trunk) :: 3]
        parts: list[Sequence[int] | NDArray[np.int64]] = [[len(ranks)], batch.tokens, batch.positions]
        parts += slots[False], slots[True], ranks
        parts.append(list(chain.from_iterable(plan_states(batch.spans, tables))) if self._recurrent else [])
        for tiling in self._tilings:
            items, partials = plan(tiling, placed[tiling.slides])
            parts += list(chain.from_iterable(items)), partials
        array = np.concatenate([self._empty, np.array(tables, np.int32)])
        for part, start, size in zip(parts, self._starts, self._sizes, strict=False):
            array[start : start + size][: len(part)] = part
        return array

    def view(self, array: torch.Tensor) -> Step:
        parts = [array[start : start + size] for start, size in zip(self._starts, self._sizes, strict=False)]
        live_rows, tokens, positions, slots, sliding_slots, ranks, states, *rest = parts
        plans = {
            tiling: Plan(tiling, items.view(-1, len(WorkItem._fields)), partials.view(-1, 2))
            for tiling, items, partials in zip(self._tilings, rest[::2], rest[1::2], strict=True)
        }
        by_layer = {layer: plans[tiling] for layer, tiling in self._layers.items()}
        states, tables = states.view(-1, len(StateItem._fields)), array[self._starts[-1] :]
        return Step(live_rows, tokens, positions, slots, sliding_slots, ranks, states, by_layer, tables)
