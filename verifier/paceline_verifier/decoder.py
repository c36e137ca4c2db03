"""The verifier's loop. One step is: plan, run, commit."""

import asyncio
import logging
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NoReturn

import grpc
import numpy as np
from numpy.typing import NDArray

from paceline_engine.cost import StepCost
from paceline_engine.grammar import GrammarError
from paceline_engine.pages import PageAllocator, PageTable
from paceline_engine.runner import Runner
from paceline_engine.step import Span
from paceline_engine.tree import ROOT
from paceline_services.errors import RequestError, invalid_argument, unavailable
from paceline_services.lifecycle import Lifecycle
from paceline_verifier import acceptance
from paceline_verifier.draft import Draft
from paceline_verifier.metrics import VerifierMetrics
from paceline_verifier.prompter import Prompter
from paceline_verifier.request import Request
from paceline_verifier.scheduler import Scheduler
from paceline_verifier.sequence import Sequence
from paceline_verifier.settings import VerifierSettings
from paceline_verifier.speculation import Speculation

log = logging.getLogger(__name__)

# How long prefill may make a step: beside decoding, which it stalls, and alone, delaying only arrivals.
_PREFILL_SECONDS_SHARED, _PREFILL_SECONDS_ALONE = 0.5, 2.0
_NO_DRAFT = Draft()


class Decoder:
    """All state changes happen on the event loop, between forward passes; only those run in a thread."""

    def __init__(
        self,
        runner: Runner,
        cost: StepCost,
        prompter: Prompter,
        speculation: Speculation,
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
        self._dice = acceptance.RandomDice()
        self._has_work = asyncio.Event()
        engine = settings.engine
        self.allocator = PageAllocator(runner.pool.pages, share_prefixes=engine.enable_prefix_caching)
        self.scheduler = Scheduler(engine.max_num_seqs, engine.max_num_batched_tokens)
        metrics.running.set_function(lambda: len(self.scheduler.running))
        metrics.waiting.set_function(lambda: len(self.scheduler.waiting))
        metrics.kv_usage.set_function(lambda: self.allocator.used / self.allocator.total)

    @contextmanager
    def generating(self, choices: list[Request]) -> Iterator[list[Sequence]]:
        """Leaving the block early frees the request at the end of the running step."""
        sequences: list[Sequence] = []
        for request in choices:
            decode = self._prompter.decode_chat if request.chat else self._prompter.decode
            table = PageTable(self.allocator, request.cache_salt)
            sequences.append(Sequence(request, table, decode, sequences[0] if sequences else None))
        for sequence in sequences:
            self.scheduler.add(sequence)
            self._speculation.add(sequence)
        self._has_work.set()
        try:
            yield sequences
        finally:
            for sequence in sequences:
                sequence.finish("abort")

    async def run(self) -> NoReturn:
        while True:
            self._retire()
            if self.scheduler.running or self.scheduler.waiting:
                await self._step()
            else:
                self._has_work.clear()
                await self._has_work.wait()

    async def _step(self) -> None:
        plan, drafts = await self._plan()
        spans = [_span(sequence, count, drafts.get(sequence, _NO_DRAFT)) for sequence, count in plan.items()]
        rows = sum(len(span.tokens) for span in spans)
        self._speculation.look_ahead(plan, drafts, self._cost.seconds(rows))
        try:
            outputs = await self._forward(spans, rows)
        except Exception:
            log.exception("a step failed, and with it %d requests", len(plan))
            for sequence in plan:
                sequence.fail(RequestError(grpc.StatusCode.INTERNAL, None, "the model's forward pass failed"))
            return
        for sequence, span, logits in zip(plan, spans, outputs, strict=True):
            sequence.table.fill(sequence.tokens, span.trunk)
            if sequence.scoring and not sequence.finish_reason:
                await asyncio.get_running_loop().run_in_executor(
                    self._thread, sequence.score, span.start, logits
                )
                logits = logits[-1:]
            if not (sequence.uncached or sequence.finish_reason):
                self._commit(sequence, drafts.get(sequence, _NO_DRAFT), logits)

    async def _plan(self) -> tuple[dict[Sequence, int], dict[Sequence, Draft]]:
        decoding = self.scheduler.decoding()
        seconds = _PREFILL_SECONDS_SHARED if decoding else _PREFILL_SECONDS_ALONE
        prefill = max(self._cost.rows_within(seconds), 4 * self._cost.free_rows)
        resting = await self._speculation.gather(decoding, min(prefill, self.scheduler.unread()))
        preemptions = self.scheduler.preemptions
        plan = self.scheduler.plan(prefill, resting)
        self._metrics.preemptions.inc(self.scheduler.preemptions - preemptions)
        return plan, self._speculation.choose(plan, self.scheduler.max_tokens - sum(plan.values()))

    async def _forward(self, spans: list[Span], rows: int) -> list[NDArray[np.float32]]:
        if not spans:
            return []
        start = time.perf_counter()
        running = asyncio.get_running_loop().run_in_executor(self._thread, self.runner.run, spans)
        await asyncio.wait([running], timeout=self._step_timeout)
        if not running.done():
            await self._stall(running)
        seconds = time.perf_counter() - start
        self._cost.observe(rows, seconds)
        self._speculation.stepped(seconds)
        self._metrics.step.observe(seconds)
        return running.result()

    async def _stall(self, running: asyncio.Future[list[NDArray[np.float32]]]) -> None:
        """A thread cannot be stopped, so the verifier stays out of service until the step ends."""
        problem = f"a step has taken more than {self._step_timeout:g} s (--step-timeout)"
        log.error("%s; failing its requests and the health check", problem)
        await self._lifecycle.set_ready(False)
        for sequence in (*self.scheduler.running, *self.scheduler.waiting):
            sequence.fail(unavailable(f"the verifier has stalled: {problem}"))
        await asyncio.wait([running])
        await self._lifecycle.set_ready(True)

    def _commit(self, sequence: Sequence, draft: Draft, logits: NDArray[np.float32]) -> None:
        if not sequence.remaining:  # only the prompt was wanted
            sequence.finish("length")
            return
        trunk, first = len(sequence.tokens), not sequence.produced
        try:
            path = self._accept(sequence, draft, logits)
        except acceptance.UnusableLogits:
            sequence.fail(RequestError(grpc.StatusCode.INTERNAL, None, "the model's logits are not finite"))
            return
        except GrammarError as error:
            sequence.fail(invalid_argument("structured_output", f"cannot be followed further: {error}"))
            return
        except Exception:
            log.exception("request %s failed", sequence.request.id)
            sequence.fail(RequestError(grpc.StatusCode.INTERNAL, None, "the verifier failed on this request"))
            return
        self.runner.pool.compact(sequence.table.pages, trunk, path)
        sequence.table.fill(sequence.tokens, trunk + len(path))
        sequence.table.trim(len(sequence.tokens))
        self._speculation.follow(sequence, sequence.tokens[trunk:])
        self._metrics.count_tokens(sequence, len(sequence.tokens) - trunk, first)
        if draft.tree:
            sequence.rounds += 1
            sequence.drafted_tokens += len(draft.tree)
            sequence.accepted_tokens += len(path)
            self._metrics.count_round(draft, path)

    def _accept(self, sequence: Sequence, draft: Draft, logits: NDArray[np.float32]) -> list[int]:
        """Commits the round's tokens, and returns the nodes among them."""
        how, steer = sequence.request.sampling, sequence.steering.apply
        if sequence.request.rejection:
            choices = acceptance.rejection(logits, draft, how, self._dice, steer)
        else:
            choices = acceptance.coupled(logits, draft, how, len(sequence.tokens), steer)
        path = [ROOT]
        for token, node in choices:
            sequence.commit(token, "" if node is None else draft.sources[node], logits[1 + path[-1]])
            path += [] if node is None else [node]
            if sequence.finish_reason:
                break
        return path[1:]

    def _retire(self) -> None:
        for sequence in self.scheduler.remove_finished():
            if sequence.request.counted:
                self._speculation.remove(sequence)
                self._metrics.count_request(sequence)


def _span(sequence: Sequence, count: int, draft: Draft) -> Span:
    start, tree = sequence.table.cached, draft.tree
    tokens = [*sequence.tokens[start : start + count], *tree.tokens]
    outputs = count if sequence.scoring else 1 + len(tree) if count == sequence.uncached else 0
    return Span(tokens, start, sequence.table.pages, tree.parents, outputs)
