"""Runs the verifier's draft head between the target's steps, for all sequences at once."""

import asyncio
import logging
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import TypeVar

import numpy as np
import torch

from paceline_engine.cost import StepCost
from paceline_engine.drafting.calibration import CLASSES
from paceline_engine.drafting.growth import Limits
from paceline_engine.drafting.head_trees import Job, Timing, cheapest_vocabulary, grow_trees
from paceline_engine.errors import ModelError
from paceline_engine.head_runner import MOST_LEAVES, Context, HeadRunner
from paceline_engine.runner import Runner
from paceline_engine.sampling.processors import LogitsProcessors, Penalties
from paceline_engine.sampling.sampler import Sampling
from paceline_engine.settings import HeadSettings
from paceline_engine.tree import Tree
from paceline_verifier.sequence import Sequence
from paceline_verifier.speculation.heads.backlog import Backlog
from paceline_verifier.speculation.heads.guessing import for_guessing
from paceline_verifier.speculation.snapshot import Quote

log = logging.getLogger(__name__)

_RECENT_TOKENS = 256  # that decide how much of the vocabulary a sequence needs

T = TypeVar("T")


@dataclass(frozen=True)
class _Request:
    limits: Limits
    deliver: Callable[[Tree], None]


class HeadDrafter:
    """The loop calls `follow` after each step. It gives or takes no page while a round runs."""

    def __init__(self, target: Runner, cost: StepCost, special_tokens: Collection[int]) -> None:
        """Times a few rounds, which overwrites the head's first page. `cost` is the target's."""
        assert target.head
        self._target, self._head, self._special_tokens = target, target.head, special_tokens
        self.name = target.head.name
        self._thread = ThreadPoolExecutor(1, "head")
        self._backlogs: dict[Sequence, Backlog] = {}
        self._requests: dict[Sequence, _Request] = {}
        self._drafting: asyncio.Task[None] | None = None  # the event loop holds tasks only weakly
        self._round_size = 1  # how many sequences would share a round's first step
        backend = target.backend
        read = backend.group.parallel.pp_size * (1 - backend.in_experts * (1 - backend.experts_used))
        self._cost_per_id = self._head.row_bytes / (target.weight_bytes * read)
        # A round's first step can cost much more than the others: a block head does all its work there.
        self._first_cost, self._cost = _measure(self._head, target, cost)

    def quote(self, sequence: Sequence) -> Quote | None:
        backlog = self._backlogs.get(sequence)
        if not (backlog and sequence.decoding and backlog.end == sequence.table.cached):
            return None
        rows, context = self._round_size, [backlog.end]
        overhead = self._first_cost.at(context).seconds(rows) - self._cost.at(context).seconds(rows)
        return Quote(
            host=self,
            cost=self._cost,
            overhead=max(0.0, overhead),
            competes=True,
            works_ahead=False,
            context=backlog.end,
        )

    def request(self, sequence: Sequence, limits: Limits, deliver: Callable[[Tree], None]) -> None:
        """All that are requested before the caller next awaits are drafted together."""
        if not self._requests:
            self._drafting = asyncio.create_task(self._draft())
        self._requests[sequence] = _Request(limits, deliver)

    async def follow(self, committed: Mapping[Sequence, list[int]]) -> None:
        """Takes, for each sequence of the latest step, the step's rows that have joined its cached tokens.

        A full page is stored at once, even if nobody drafts now: a later request may find it in the prefix
        cache, when the hidden states are gone.
        """
        self._round_size = max(1, sum(each.decoding and each.max_depth > 0 for each in committed))
        with self._contained(committed):
            hidden, contexts = self._target.tapped(), []
            # Indexing a GPU's tensor with a list would wait for a copy, once for each sequence.
            indices = self._target.backend.upload(np.fromiter(chain(*committed.values()), np.int64))
            for sequence, rows in zip(committed, indices.split([*map(len, committed.values())]), strict=True):
                start, backlog = sequence.table.cached - len(rows), self._backlogs.get(sequence)
                if not backlog or backlog.end != start:  # it has resumed from the prefix cache
                    backlog = self._backlogs[sequence] = Backlog(sequence, start)
                backlog.extend(hidden.index_select(0, rows))
                contexts += [backlog.take()] if backlog.fills_page else []
            if contexts:
                await self._in_thread(partial(self._head.store, contexts))

    def remove(self, sequence: Sequence) -> None:
        self._backlogs.pop(sequence, None)

    async def _draft(self) -> None:
        requests, self._requests, most = self._requests, {}, self._head.most_sequences
        sequences = list(requests)
        for group in (sequences[first : first + most] for first in range(0, len(sequences), most)):
            trees = [Tree()] * len(group)
            with self._contained(group):
                trees = await self._grow(group, [requests[each].limits for each in group])
            for sequence, tree in zip(group, trees, strict=True):
                requests[sequence].deliver(tree)

    async def _grow(self, sequences: list[Sequence], limits: list[Limits]) -> list[Tree]:
        jobs = [
            Job(self._backlogs[each].take(), own, each.request.sampling, for_guessing(each.processors))
            for each, own in zip(sequences, limits, strict=True)
        ]
        width = min(MOST_LEAVES, max(1, round(self._cost.floor / self._cost.row_seconds / len(jobs))))
        vocabulary = self._vocabulary(sequences)
        trees, timings = await self._in_thread(partial(grow_trees, self._head, jobs, width, vocabulary))
        for step, timing in enumerate(timings):
            (self._cost if step else self._first_cost).observe(timing.spans, timing.seconds)
        return trees

    def _vocabulary(self, sequences: list[Sequence]) -> int:
        sizes, special = self._head.vocabulary_sizes, self._special_tokens
        if len(sizes) == 1:
            return sizes[0]
        # Special tokens often have the last ids, and fill much of a short chat, but little of its answer.
        count = max(_RECENT_TOKENS // len(sequences), 16)
        recent = [token for each in sequences for token in each.tokens[-count:] if token not in special]
        return cheapest_vocabulary(sizes, recent, self._cost_per_id)

    async def _in_thread(self, function: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, function)

    @contextmanager
    def _contained(self, sequences: Collection[Sequence]) -> Iterator[None]:
        """An error, such as a device out of memory, costs these sequences their backlogs and nothing else."""
        try:
            yield
        except Exception:
            log.exception("a step of the draft head %s failed", self.name)
            for sequence in sequences:
                self.remove(sequence)


def start_drafter(
    target: Runner, cost: StepCost, special_tokens: Collection[int], settings: HeadSettings
) -> HeadDrafter | None:
    """None if the target has no head, or an optional one that cannot run."""
    if not target.head:
        return None
    try:
        return HeadDrafter(target, cost, special_tokens)
    except Exception as error:
        problem = f"the draft head {target.head.name} cannot run: {error}"
        if settings.required:
            raise ModelError(problem) from error
        log.warning("%s; serving without it, as with --no-mtp", problem)
        log.debug("the head's failure", exc_info=True)
        return None


def _measure(head: HeadRunner, target: Runner, cost: StepCost) -> tuple[StepCost, StepCost]:
    """Of a round's first step, and of a later one. Rows and attention start from the target's costs."""
    width = target.hidden_size * len(target.backend.taps)
    context = Context(0, torch.zeros(1, width, device=target.pool.device), [0], [0])
    limits = Limits(max_depth=2, max_nodes=2, max_children=1, calibration=[1.0] * CLASSES)
    job = Job(context, limits, Sampling(), LogitsProcessors(Penalties(), (), ()))
    sizes = head.vocabulary_sizes
    rounds: list[list[Timing]] = [grow_trees(head, [job], 1, size)[1] for size in (sizes[-1], *sizes[:1] * 3)]
    cache_share = head.page_bytes / max(head.page_bytes, target.pool.all_layers_page_bytes)

    def step_cost(step: int, rows: int) -> StepCost:
        floor = min(timings[step].seconds for timings in rounds)
        per_row = floor * min(1.0, rows * cost.per_row / cost.floor)
        attention = cost.per_cached * cache_share, rows * cost.per_attended * cache_share
        return StepCost(floor, per_row, *attention, tile_rows=cost.tile_rows)

    return step_cost(0, head.head.block_size), step_cost(-1, 1)
