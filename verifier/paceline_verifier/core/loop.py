"""The verifier's loop. One step is: plan, run, commit."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import NoReturn, TypeVar

from paceline_engine.batch import MOST_SCORED_ROWS, Span
from paceline_engine.cache.allocator import CacheAllocator
from paceline_engine.cost import StepCost
from paceline_engine.runner import Runner
from paceline_engine.sampling.samples import SampleRequest, Samples
from paceline_verifier.core.committing import Committer, contained, score_prompt
from paceline_verifier.core.scheduler import Scheduler
from paceline_verifier.failure import Cause
from paceline_verifier.metrics import VerifierMetrics
from paceline_verifier.sequence import Sequence
from paceline_verifier.settings import VerifierSettings
from paceline_verifier.speculation.draft import Draft
from paceline_verifier.speculation.heads.drafter import HeadDrafter
from paceline_verifier.speculation.speculator import SourceFactories, Speculator

log = logging.getLogger(__name__)

# How long a step's prefill may take: beside decoding, which it stalls, and alone, delaying only arrivals.
_PREFILL_SECONDS_SHARED, _PREFILL_SECONDS_ALONE = 0.5, 2.0
_ANNOUNCE_SECONDS = 0.1
_NO_DRAFT = Draft()

T = TypeVar("T")
# A block that calls the function if it lasts longer than the seconds.
Watchdog = Callable[[float, Callable[[], None]], AbstractAsyncContextManager[None]]


@dataclass(frozen=True, slots=True)
class _Work:
    """One sequence's part of a step."""

    sequence: Sequence
    draft: Draft
    span: Span
    sample_request: SampleRequest


class EngineLoop:
    """Runs on the event loop. It awaits one thread for the forward pass, and for a prompt's logprobs."""

    def __init__(
        self,
        runner: Runner,
        cost: StepCost,
        speculator: Speculator,
        settings: VerifierSettings,
        watchdog: Watchdog,
        metrics: VerifierMetrics,
        head: HeadDrafter | None = None,
    ) -> None:
        self.runner = runner
        self.speculator = speculator
        self.cost = cost
        self._head = head
        self._thread = ThreadPoolExecutor(1, "forward")  # its own, so that it never queues behind tokenizing
        self._step_timeout = settings.step_timeout
        self._watchdog = watchdog
        self._metrics = metrics
        self._has_work = asyncio.Event()
        self._committer = Committer(speculator, metrics, self._has_work.set)
        engine, states = settings.engine, runner.pool.side.states
        self.allocator = CacheAllocator(runner.pool, share_prefixes=engine.enable_prefix_caching)
        # Each running sequence holds a state, and one more is needed to resume from a saved one.
        most_running = min(engine.max_num_seqs, states - 1) if states else engine.max_num_seqs
        self.scheduler = Scheduler(most_running, engine.max_num_batched_tokens)
        metrics.running.set_function(lambda: len(self.scheduler.running))
        metrics.waiting.set_function(lambda: len(self.scheduler.waiting))
        metrics.kv_usage.set_function(lambda: self.allocator.usage)

    @contextmanager
    def generating(self, sequences: list[Sequence], factories: SourceFactories) -> Iterator[None]:
        """Runs a request's sequences. Leaving the block early aborts them, at the end of the running step."""
        for sequence in sequences:
            if not sequence.finish_reason:
                self.scheduler.add(sequence)
                self.speculator.add(sequence, factories)
        self._has_work.set()
        try:
            yield
        finally:
            for sequence in sequences:
                sequence.finish("abort")
            self._has_work.set()

    def hand_back(self, reason: str) -> None:
        """Fails every request in a way that lets its gateway continue it elsewhere."""
        for sequence in (*self.scheduler.running, *self.scheduler.waiting):
            sequence.fail(Cause.HANDED_BACK, reason)

    async def run(self) -> NoReturn:
        while True:
            self._has_work.clear()
            self._committer.commit_pending()
            self._retire()
            empty = not (self.scheduler.running or self.scheduler.waiting)
            if not empty and (step := await self._plan()):
                for part in _suspects_apart(step):
                    await self._run(part)
            elif empty or self._committer.pending:
                await self._has_work.wait()
            else:
                await asyncio.sleep(0)  # so that health checks and aborts run even if no plan can be made

    async def _plan(self) -> list[_Work]:
        scheduler, decoding = self.scheduler, self.scheduler.decoding()
        seconds = _PREFILL_SECONDS_SHARED if decoding else _PREFILL_SECONDS_ALONE
        prefill = max(self.cost.prefill_rows(seconds, scheduler.prefill_start()), 4 * self.cost.free_rows)
        gathering = self.speculator.gather(decoding, min(prefill, scheduler.prefill_backlog()))
        await (self._watched(gathering, []) if self._head else gathering)

        if min(prefill, scheduler.max_tokens) > MOST_SCORED_ROWS and scheduler.scoring():
            prefill = MOST_SCORED_ROWS
        preemptions = scheduler.preemptions
        plan = scheduler.plan(prefill)
        self._metrics.preemptions.inc(scheduler.preemptions - preemptions)
        if not plan:
            return []
        drafts = self.speculator.choose(plan, scheduler.max_tokens - sum(plan.values()))
        for sequence, draft in drafts.items():
            if (room := scheduler.reserve_draft(sequence, len(draft.tree))) < len(draft.tree):
                drafts[sequence] = draft.first(room)

        await _announce(plan)
        step = [_work(sequence, count, drafts.get(sequence, _NO_DRAFT)) for sequence, count in plan.items()]
        self.speculator.step_started(plan, drafts, self.cost.seconds_of([work.span for work in step]))
        return step

    async def _run(self, step: list[_Work]) -> None:
        """If the forward pass fails, each span is run alone, so that only the request at fault ends."""
        try:
            outputs = await self._forward(step)
        except Exception:
            log.exception("a step of %d requests failed", len(step))
            outputs = None
        if outputs:
            await self._commit(step, outputs)
        elif len(step) == 1:
            step[0].sequence.fail(Cause.INTERNAL, "the model's forward pass failed")
        elif self.allocator.states.total:
            # Some layers have advanced their states, so the spans cannot be run again as they are.
            for work in reversed(step):
                work.sequence.suspected_until = work.span.trunk
                self.scheduler.preempt(work.sequence)
            self._metrics.preemptions.inc(len(step))
        else:
            for work in step:
                if not work.sequence.finish_reason:
                    await self._run([work])

    async def _forward(self, step: list[_Work]) -> list[Samples]:
        spans, requests = [work.span for work in step], [work.sample_request for work in step]
        start = time.perf_counter()
        outputs = await self._in_thread(
            partial(self.runner.step, spans, requests, self.allocator.moves), step
        )
        seconds = time.perf_counter() - start
        self.cost.observe(spans, seconds)
        self.speculator.step_ended(seconds)
        self._metrics.step.observe(seconds)
        return outputs

    async def _commit(self, step: list[_Work], outputs: list[Samples]) -> None:
        due = {}
        for work, samples in zip(step, outputs, strict=True):
            sequence = work.sequence
            sequence.table.fill(sequence.tokens, work.span.trunk)
            if sequence.scoring and not sequence.finish_reason:
                with contained(sequence):
                    await self._in_thread(partial(score_prompt, sequence, work.span, samples), [work])
            if not (sequence.uncached or sequence.finish_reason or sequence in self._committer.pending):
                due[sequence] = work.draft, samples
        seconds = self.cost.seconds_of([work.span for work in step])
        paths = await self._committer.commit(due, seconds, alone=self.scheduler.one_request)
        if self._head:
            await self._watched(self._head.follow(_committed_rows(step, paths)), step)

    async def _in_thread(self, function: Callable[[], T], step: list[_Work]) -> T:
        return await self._watched(asyncio.get_running_loop().run_in_executor(self._thread, function), step)

    async def _watched(self, work: Awaitable[T], step: list[_Work]) -> T:
        async with self._watchdog(self._step_timeout, partial(self._stalled, step)):
            return await work

    def _stalled(self, step: list[_Work]) -> None:
        problem = (
            f"the verifier has stalled: a step has taken more than {self._step_timeout:g} s (--step-timeout)"
        )
        log.error("%s; handing back its requests and failing health checks", problem)
        for work in step:
            work.sequence.fail(Cause.STALLED, problem)
        self.hand_back(problem)

    def _retire(self) -> None:
        for sequence in self.scheduler.remove_finished():
            self.speculator.remove(sequence)
            if self._head:
                self._head.remove(sequence)
            if sequence.request.counted:
                self._metrics.count_request(sequence)


async def _announce(sequences: Iterable[Sequence]) -> None:
    """Tells gateways that these requests have left the queue, so that a crash makes them suspects."""
    for sequence in (starting := [each for each in sequences if not each.started]):
        sequence.started = True
        if sequence.request.grammar:
            sequence.request.grammar.prepare()
        if not sequence.announced.is_set():
            sequence.changed.set()
    if unheard := [each.announced for each in starting if not each.announced.is_set()]:
        with suppress(TimeoutError):
            async with asyncio.timeout(_ANNOUNCE_SECONDS):
                for announced in unheard:
                    await announced.wait()


def _suspects_apart(step: list[_Work]) -> list[list[_Work]]:
    suspects = [[work] for work in step if work.span.start < work.sequence.suspected_until]
    others = [work for work in step if work.span.start >= work.sequence.suspected_until]
    return [others, *suspects] if others else suspects


def _committed_rows(step: list[_Work], paths: Mapping[Sequence, list[int]]) -> dict[Sequence, list[int]]:
    """Each sequence's rows of the step: those of its trunk, and those of its accepted nodes."""
    rows, first = {}, 0
    for work in step:
        tree = first + work.span.trunk - work.span.start
        rows[work.sequence] = [*range(first, tree), *(tree + node for node in paths.get(work.sequence, ()))]
        first += len(work.span.tokens)
    return rows


def _work(sequence: Sequence, count: int, draft: Draft) -> _Work:
    """For `count` of the sequence's uncached tokens, and then the draft."""
    start, tree = sequence.table.cached, draft.tree
    paths = tree.paths() if count == sequence.uncached else []
    tokens = [*sequence.tokens[start : start + count], *tree.tokens]
    state = sequence.table.plan_step(start, start + count, len(tree))
    outputs = count if sequence.scoring else len(paths)
    span = Span(
        tokens, start, sequence.table.pages, tree.parents, outputs, state, sequence.table.sliding_pages
    )
    request = SampleRequest(
        sequence.request.sampling,
        sequence.processors,
        start + count,
        paths,
        tokens_only=True,
        logprobs=sequence.request.logprobs,
    )
    return _Work(sequence, draft, span, request)
