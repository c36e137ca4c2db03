"""The verifier's loop. One step is: plan, run, commit."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from typing import NoReturn, TypeVar

import grpc
import numpy as np
from numpy.typing import NDArray

from paceline_engine.batch import Span
from paceline_engine.cache.pages import PageAllocator, PageTable
from paceline_engine.cost import StepCost
from paceline_engine.runner import Runner
from paceline_services.errors import RequestError, internal, unavailable, verifier_full
from paceline_services.serving.lifecycle import Lifecycle
from paceline_verifier.core.committing import Committer, contained
from paceline_verifier.core.fairness import has_place
from paceline_verifier.core.scheduler import Scheduler
from paceline_verifier.inputs.prompter import Prompter
from paceline_verifier.metrics import VerifierMetrics
from paceline_verifier.request import Request
from paceline_verifier.sequence import Sequence
from paceline_verifier.settings import VerifierSettings
from paceline_verifier.speculation.draft import Draft
from paceline_verifier.speculation.speculator import Speculator

log = logging.getLogger(__name__)

# How long prefill may make a step: beside decoding, which it stalls, and alone, delaying only arrivals.
_PREFILL_SECONDS_SHARED, _PREFILL_SECONDS_ALONE = 0.5, 2.0
_ANNOUNCE_SECONDS = 0.1
_NO_DRAFT = Draft()

T = TypeVar("T")


class EngineLoop:
    """All state changes happen on the event loop, between forward passes; only those run in a thread."""

    def __init__(
        self,
        runner: Runner,
        cost: StepCost,
        prompter: Prompter,
        speculation: Speculator,
        settings: VerifierSettings,
        lifecycle: Lifecycle,
        metrics: VerifierMetrics,
    ) -> None:
        self.runner = runner
        self._cost = cost
        self._prompter = prompter
        self._thread = ThreadPoolExecutor(1, "forward")  # its own, so that tokenizing cannot crowd it out
        self._speculation = speculation
        self._step_timeout = settings.step_timeout
        self._lifecycle = lifecycle
        self._metrics = metrics
        self._has_work = asyncio.Event()
        self._committer = Committer(speculation, metrics, self._has_work.set)
        engine = settings.engine
        self.allocator = PageAllocator(runner.pool.pages, share_prefixes=engine.enable_prefix_caching)
        self.scheduler = Scheduler(engine.max_num_seqs, engine.max_num_batched_tokens)
        self.places = engine.max_num_seqs + settings.max_waiting_requests
        self._arriving: Counter[str] = Counter()  # choices, by tenant
        lifecycle.at_drain_end.append(partial(self._hand_back, "the verifier is shutting down"))
        metrics.running.set_function(lambda: len(self.scheduler.running))
        metrics.waiting.set_function(lambda: len(self.scheduler.waiting))
        metrics.kv_usage.set_function(lambda: self.allocator.used / self.allocator.total)

    @contextmanager
    def arriving(self, choices: int, tenant: str, *, moved: bool) -> Iterator[None]:
        """Holds places in the queue while a request is admitted. Raises RequestError if there are none."""
        taken = self._arriving + self.scheduler.open_choices
        if not has_place(taken, tenant, choices, self.places * (2 if moved else 1)):
            self._metrics.refused.inc()
            raise verifier_full(self.places)
        self._arriving[tenant] += choices
        try:
            yield
        finally:
            self._arriving[tenant] -= choices

    def sequences(self, choices: list[Request]) -> list[Sequence]:
        """They share nothing with the decoder until `generating`, so any thread may make and replay them."""
        sequences: list[Sequence] = []
        for request in choices:
            decode = self._prompter.decode_chat if request.chat else self._prompter.decode
            table = PageTable(self.allocator, request.cache_salt)
            sequences.append(Sequence(request, table, decode, sequences[0] if sequences else None))
        return sequences

    @contextmanager
    def generating(self, sequences: list[Sequence]) -> Iterator[list[Sequence]]:
        """Leaving the block early frees the request at the end of the running step."""
        for sequence in sequences:
            if not sequence.finish_reason:
                self.scheduler.add(sequence)
                self._speculation.add(sequence)
        self._has_work.set()
        try:
            yield sequences
        finally:
            for sequence in sequences:
                sequence.finish("abort")
            self._has_work.set()

    async def run(self) -> NoReturn:
        while True:
            self._has_work.clear()
            self._committer.commit_pending()
            self._retire()
            empty = not (self.scheduler.running or self.scheduler.waiting)
            if empty or (not await self._step() and self._committer.pending):
                await self._has_work.wait()

    async def _step(self) -> bool:
        """Returns whether there was anything to run."""
        plan, drafts = await self._plan()
        await _announce(plan)
        spans = {each: _span(each, count, drafts.get(each, _NO_DRAFT)) for each, count in plan.items()}
        self._speculation.look_ahead(plan, drafts, self._cost.seconds(_rows(spans)))
        if spans:
            await self._run(spans, drafts)
        return bool(spans)

    async def _run(self, spans: dict[Sequence, Span], drafts: dict[Sequence, Draft]) -> None:
        """If the pass fails, each span runs alone, so that only the request at fault ends."""
        try:
            outputs = await self._forward(spans)
        except Exception:
            log.exception("a step of %d requests failed", len(spans))
            outputs = None
        if outputs is None:
            for sequence, span in spans.items():
                if len(spans) == 1:
                    sequence.fail(internal("the model's forward pass failed"))
                elif not sequence.finish_reason:
                    await self._run({sequence: span}, drafts)
            return
        due = {}
        for (sequence, span), logits in zip(spans.items(), outputs, strict=True):
            sequence.table.fill(sequence.tokens, span.trunk)
            if sequence.scoring and not sequence.finish_reason:
                with contained(sequence):
                    await self._in_thread(partial(sequence.score, span.start, logits), [sequence])
                logits = logits[-1:]
            if not (sequence.uncached or sequence.finish_reason or sequence in self._committer.pending):
                due[sequence] = drafts.get(sequence, _NO_DRAFT), logits
        await self._committer.commit(due, self._cost.seconds(_rows(spans)), alone=self.scheduler.one_request)

    async def _plan(self) -> tuple[dict[Sequence, int], dict[Sequence, Draft]]:
        decoding = self.scheduler.decoding()
        seconds = _PREFILL_SECONDS_SHARED if decoding else _PREFILL_SECONDS_ALONE
        prefill = max(self._cost.rows_within(seconds), 4 * self._cost.free_rows)
        resting = await self._speculation.gather(decoding, min(prefill, self.scheduler.unread()))
        preemptions = self.scheduler.preemptions
        plan = self.scheduler.plan(prefill, resting)
        self._metrics.preemptions.inc(self.scheduler.preemptions - preemptions)
        return plan, self._speculation.choose(plan, self.scheduler.max_tokens - sum(plan.values()))

    async def _forward(self, spans: dict[Sequence, Span]) -> list[NDArray[np.float32]]:
        start = time.perf_counter()
        run = partial(self.runner.run, list(spans.values()), self.allocator.moves)
        outputs = await self._in_thread(lambda: run().host_logits(), spans)
        seconds = time.perf_counter() - start
        self._cost.observe(_rows(spans), seconds)
        self._speculation.stepped(seconds)
        self._metrics.step.observe(seconds)
        return outputs

    async def _in_thread(self, work: Callable[[], T], sequences: Iterable[Sequence]) -> T:
        async with self._lifecycle.watching(self._step_timeout, partial(self._stalled, sequences)):
            return await asyncio.get_running_loop().run_in_executor(self._thread, work)

    def _stalled(self, culprits: Iterable[Sequence]) -> None:
        problem = (
            f"the verifier has stalled: a step has taken more than {self._step_timeout:g} s (--step-timeout)"
        )
        log.error("%s; handing back its requests and failing health checks", problem)
        for sequence in culprits:  # with no hint to retry, which tells the gateway to suspect them
            sequence.fail(RequestError(grpc.StatusCode.UNAVAILABLE, None, problem))
        self._hand_back(problem)

    def _hand_back(self, cause: str) -> None:
        for sequence in (*self.scheduler.running, *self.scheduler.waiting):
            sequence.fail(unavailable(cause))

    def _retire(self) -> None:
        for sequence in self.scheduler.remove_finished():
            if sequence.request.counted:
                self._speculation.remove(sequence)
                self._metrics.count_request(sequence)


async def _announce(sequences: Iterable[Sequence]) -> None:
    """A gateway must hear that a request has left the queue before that request can crash us."""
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


def _rows(spans: dict[Sequence, Span]) -> int:
    return sum(len(span.tokens) for span in spans.values())


def _span(sequence: Sequence, count: int, draft: Draft) -> Span:
    start, tree = sequence.table.cached, draft.tree
    tokens = [*sequence.tokens[start : start + count], *tree.tokens]
    outputs = count if sequence.scoring else 1 + len(tree) if count == sequence.uncached else 0
    return Span(tokens, start, sequence.table.pages, tree.parents, outputs)
