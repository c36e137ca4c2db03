"""One draft model: batches the sessions of every verifier into its steps."""

import asyncio
import logging
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from itertools import zip_longest

from paceline_engine.batch import Span
from paceline_engine.cache.allocator import CacheAllocator
from paceline_engine.cost import StepCost
from paceline_engine.drafting.session import DraftSession, Options
from paceline_engine.grammar.masks import Grammars
from paceline_engine.runner import Runner
from paceline_engine.settings import EngineSettings
from paceline_engine.vocabulary import Vocabulary
from paceline_proposer.metrics import DraftMetrics
from paceline_services.protocol.drafts import EMPTY_PREFIX_HASH

log = logging.getLogger(__name__)

# A step's prefill rows, in multiples of the free rows: beside sessions that are drafting, and without any.
_PREFILL_FLOORS_SHARED, _PREFILL_FLOORS_ALONE = 2, 32
# How long a step waits for grammars' masks after its forward pass: with no other session, and with some.
_MASK_WAIT_ALONE, _MASK_WAIT_SHARED = 0.05, 0.003


@dataclass(eq=False)
class ScheduledSession:
    """A session, and the verifier's stream that it belongs to."""

    session: DraftSession
    stream: Hashable
    # Called when the session has a tree to send, and when the drafter has dropped it.
    deliver: Callable[[], None]
    declined: Callable[[], None]
    last_served: int = 0  # the number of the last step that it was in
    prefix_hash: int = EMPTY_PREFIX_HASH


class Drafter:
    """Sessions change only between steps: while `step` runs, nothing else may be called."""

    def __init__(
        self,
        name: str,
        runner: Runner,
        vocabulary: Vocabulary,
        cost: StepCost,
        settings: EngineSettings,
        metrics: DraftMetrics,
        grammars: Grammars | None = None,
    ) -> None:
        self.grammars = grammars
        self.name = name
        self.runner = runner
        self.vocabulary = vocabulary
        self.cost = cost
        self.allocator = CacheAllocator(runner.pool, share_prefixes=settings.enable_prefix_caching)
        self.sessions: dict[ScheduledSession, None] = {}
        self._settings = settings
        self._metrics = metrics
        self._steps = 0
        metrics.watch(self.allocator, self.sessions)

    def new_session(self, options: Options, target_vocabulary: int) -> DraftSession:
        return DraftSession(self.runner, self.allocator, options, target_vocabulary)

    def close(self, scheduled: ScheduledSession) -> None:
        scheduled.session.close()
        del self.sessions[scheduled]

    def plan(self) -> dict[ScheduledSession, Span]:
        """The next step. Sessions that have reached their goal are delivered instead."""
        active = self._in_fair_order()
        awaited = [
            scheduled for scheduled in active if scheduled.session.goal and scheduled.session.goal.awaited
        ]
        if streams := {scheduled.stream for scheduled in awaited}:
            # Drafting ahead yields to trees that a verifier is waiting for. Another verifier's prefill does
            # not yield, because that verifier asks for no tree until the prefill is done.
            active = awaited + [
                scheduled
                for scheduled in active
                if scheduled.stream not in streams and scheduled.session.backlog
            ]
        rows = self._settings.max_num_batched_tokens
        # Idle sessions count too: one may ask at any moment, and a long step cannot be interrupted.
        catching_up = all(scheduled.session.backlog > self.cost.free_rows for scheduled in self.sessions)
        prefill_rows = self.cost.free_rows * (
            _PREFILL_FLOORS_ALONE if catching_up else _PREFILL_FLOORS_SHARED
        )
        cost = self.cost.at([scheduled.session.slots_needed for scheduled in active])
        width = max(1, round(cost.floor / cost.row_seconds / max(1, len(active))))
        for scheduled in active[: self._settings.max_num_seqs]:
            scheduled.session.table.reserve(0)  # its recurrent state, before others' saves take them all
        planned: dict[ScheduledSession, Span] = {}
        for scheduled in active:
            session = scheduled.session
            if not rows or len(planned) == self._settings.max_num_seqs:
                break
            if scheduled not in self.sessions or not self._make_room(scheduled, planned):
                continue
            prefilling = session.backlog > 2
            if prefilling and prefill_rows <= 0:
                continue
            if span := session.plan(min(rows, prefill_rows) if prefilling else rows, width):
                planned[scheduled] = span
                rows -= len(span.tokens)
                prefill_rows -= len(span.tokens) if prefilling else 0
            else:
                if session.goal and session.goal.awaited:
                    scheduled.deliver()
                session.goal = None
        return planned

    @property
    def busy(self) -> bool:
        return any(scheduled.session.goal for scheduled in self.sessions)

    async def step(self, planned: dict[ScheduledSession, Span]) -> None:
        spans = list(planned.values())
        requests = [scheduled.session.sample_request(span) for scheduled, span in planned.items()]
        fetches = (each.session.fetch_masks(request) for each, request in zip(planned, requests, strict=True))
        masks = [task for task in fetches if task]
        start = time.perf_counter()
        try:
            outputs = await asyncio.to_thread(self.runner.step, spans, requests, self.allocator.moves)
        except Exception:
            log.exception("a step of %s failed; dropping its %d sessions", self.name, len(planned))
            for scheduled in planned:
                self._decline(scheduled)
            return
        waited = await _wait_for_masks(masks, alone=len(self.sessions) == 1)
        self._steps += 1
        for (scheduled, span), samples in zip(planned.items(), outputs, strict=True):
            scheduled.session.absorb(span, samples)
            scheduled.last_served = self._steps
        seconds, rows = time.perf_counter() - start - waited, sum(len(span.tokens) for span in spans)
        self.cost.observe(spans, seconds)
        self._metrics.stepped(rows, seconds)
        for scheduled in planned:
            goal = scheduled.session.goal
            assert goal
            goal.compute_seconds += seconds
            if not (goal.awaited or scheduled.session.backlog):
                scheduled.deliver()

    def _in_fair_order(self) -> list[ScheduledSession]:
        """Verifiers take turns, however many sessions each has. The longest unserved goes first."""
        queues: dict[Hashable, list[ScheduledSession]] = {}
        served: dict[Hashable, int] = {}
        for scheduled in sorted(self.sessions, key=lambda scheduled: scheduled.last_served):
            served[scheduled.stream] = scheduled.last_served
            if scheduled.session.goal:
                queues.setdefault(scheduled.stream, []).append(scheduled)
        turns = zip_longest(*(queues[stream] for stream in sorted(queues, key=served.__getitem__)))
        return [scheduled for turn in turns for scheduled in turn if scheduled]

    def _make_room(self, scheduled: ScheduledSession, planned: dict[ScheduledSession, Span]) -> bool:
        """Reserves the session's pages. When they run out, the verifier with the most loses sessions."""
        session = scheduled.session
        session.reuse_prefix()
        while not session.table.reserve(session.slots_needed):
            held: dict[Hashable, int] = {}
            for other in self.sessions:
                slots = other.session.slots_needed if other is scheduled or other.session.table.pages else 0
                held[other.stream] = held.get(other.stream, 0) + slots
            victims = [
                other
                for other in self.sessions
                if held[other.stream] > held[scheduled.stream]
                and other.session.table.pages
                and other not in planned
            ]
            victim = max(
                victims, key=lambda other: (held[other.stream], -other.last_served), default=scheduled
            )
            self._decline(victim)
            if victim is scheduled:
                return False
        return True

    def _decline(self, scheduled: ScheduledSession) -> None:
        self._metrics.declined.inc()
        self.close(scheduled)
        scheduled.declined()


async def _wait_for_masks(masks: list[asyncio.Task[None]], *, alone: bool) -> float:
    """Returns the seconds that it took."""
    start = time.perf_counter()
    if late := [each for each in masks if not each.done()]:
        await asyncio.wait(late, timeout=_MASK_WAIT_ALONE if alone else _MASK_WAIT_SHARED)
    return time.perf_counter() - start
