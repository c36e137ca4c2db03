"""Runs one scenario through the real verifier loop, policy, draft protocol and proposer."""

import asyncio
import time
from collections.abc import Coroutine
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from prometheus_client import CollectorRegistry

from benchmarks.simulator.clock import run_in_virtual_time
from benchmarks.simulator.scenarios import Scenario
from benchmarks.simulator.stand_ins import Oracle, Pipe, ReplayedModel
from benchmarks.simulator.traces import Trace
from paceline.internal.v1.draft_pb2 import Placement
from paceline_engine.cache.pages import PageTable
from paceline_engine.cost import StepCost
from paceline_engine.sampling.sampler import Sampling
from paceline_engine.settings import EngineSettings
from paceline_engine.vocabulary import Vocabulary
from paceline_proposer.drafter import Drafter
from paceline_proposer.grpc_api import ProposerApi
from paceline_proposer.metrics import DraftMetrics, ProposerMetrics
from paceline_proposer.worker import Worker
from paceline_services.serving.lifecycle import Lifecycle
from paceline_verifier.core.loop import EngineLoop
from paceline_verifier.metrics import VerifierMetrics
from paceline_verifier.outputs.processor import OutputProcessor
from paceline_verifier.request import Request
from paceline_verifier.sequence import Sequence
from paceline_verifier.settings import VerifierSettings
from paceline_verifier.speculation.remote import link, proposers
from paceline_verifier.speculation.remote.handshake import Target
from paceline_verifier.speculation.remote.source import remote_provider
from paceline_verifier.speculation.sources import local_providers
from paceline_verifier.speculation.speculator import Speculator

_END = (
    ReplayedModel.vocabulary_size - 1
)  # replaces each answer's last token, so that its length is a surprise
_VOCABULARY = Vocabulary(("a",), frozenset())
_LEAST_REQUESTS = 10


@dataclass(frozen=True)
class Result:
    tokens_per_second: float
    accepted_share: float  # of the output


def simulate(scenario: Scenario, traces: list[Trace], *, speculate: bool = True, seed: int = 0) -> Result:
    chosen = [each for each in traces if not scenario.tasks or each.task in scenario.tasks]
    padding = list(range(_END // 2, _END // 2 + scenario.padding))
    chosen = [
        replace(each, prompt=padding + each.prompt, answer=each.answer[: scenario.answer_tokens])
        for each in chosen
    ]
    requests = chosen * -(-max(_LEAST_REQUESTS, 3 * scenario.clients) // len(chosen))
    simulation = _Simulation(scenario, requests, speculate, seed)
    with (
        patch.object(link, "compete", lambda ours, theirs: scenario.shared_cores),
        patch.object(proposers, "open_channel", simulation.open_channel),
    ):
        return run_in_virtual_time(simulation.run())


class _Simulation:
    def __init__(self, scenario: Scenario, traces: list[Trace], speculate: bool, seed: int) -> None:
        self._scenario, self._traces, self._speculate, self._seed = scenario, traces, speculate, seed
        self._settings = VerifierSettings(model="target", **scenario.settings)
        self._measured = scenario.measured or scenario.machine
        self._cores = asyncio.Lock()
        self._pipes: dict[str, Pipe] = {}
        self._tasks: list[asyncio.Task[Any]] = []
        self._sequences: list[Sequence] = []
        self._decode_seconds = 0.0

    def open_channel(self, address: str, *_: object) -> Any:
        return nullcontext(SimpleNamespace(stream_stream=lambda *_, **__: lambda: self._pipes[address]))

    async def run(self) -> Result:
        settings, cost = self._settings, replace(self._measured.target)
        metrics = VerifierMetrics(CollectorRegistry(), "target")
        target = Target("target", _VOCABULARY, ReplayedModel.vocabulary_size, Placement(), ())
        pool = proposers.Proposers(target, settings.max_draft_wait, metrics)
        for draft in self._scenario.drafts:
            await self._start_proposer(draft)
            self._start(pool.follow(draft, ""))
        providers = [*local_providers(settings), remote_provider(pool)]
        speculator = Speculator(providers, cost, ReplayedModel.vocabulary_size, settings, metrics)
        model = self._model(self._answer, self._scenario.machine.target, self._cores)
        loop = EngineLoop(model, cost, speculator, settings, lambda *_: nullcontext(), metrics)
        self._start(loop.run())
        await asyncio.sleep(1)  # for the handshakes

        start, numbers = time.monotonic(), iter(range(len(self._traces)))

        async def client() -> None:
            for number in numbers:
                await self._generate(loop, number)

        clients = asyncio.gather(*(client() for _ in range(self._scenario.clients)))
        for done in (await asyncio.wait([clients, *self._tasks], return_when=asyncio.FIRST_COMPLETED))[0]:
            done.result()
        decode_only = self._scenario.decode_only and self._scenario.clients == 1
        seconds = self._decode_seconds if decode_only else time.monotonic() - start
        tokens = sum(each.produced - 1 for each in self._sequences)
        return Result(tokens / seconds, sum(each.accepted_tokens for each in self._sequences) / tokens)

    async def _generate(self, loop: EngineLoop, number: int) -> None:
        trace = self._traces[number]
        request = Request(
            prompt=tuple(trace.prompt),
            cache_salt=str(number),
            sampling=Sampling(trace.temperature, key=number),
            max_tokens=self._scenario.max_tokens,
            end_tokens=frozenset([_END]),
            max_depth=self._settings.num_speculative_tokens * self._speculate,
        )
        output = OutputProcessor(request, lambda tokens: "x" * len(tokens))
        sequence, first = Sequence(request, PageTable(loop.allocator, request.cache_salt), output), 0.0
        with loop.generating([sequence], loop.speculator.prepare(request)):
            while not sequence.finish_reason:
                await sequence.changed.wait()
                sequence.changed.clear()
                first = first or time.monotonic()
        if sequence.failure:
            raise RuntimeError(sequence.failure.message)
        self._decode_seconds += time.monotonic() - first
        self._sequences.append(sequence)

    async def _start_proposer(self, draft: str) -> None:
        lifecycle, metrics = Lifecycle(), ProposerMetrics(CollectorRegistry())
        worker, cost = (
            Worker(lifecycle, self._settings.step_timeout),
            self._measured.draft_cost(draft),
        )
        cores = self._cores if self._scenario.shared_cores else asyncio.Lock()
        model = self._model(partial(self._guess, draft), self._scenario.machine.draft_cost(draft), cores)
        drafter = Drafter(draft, model, _VOCABULARY, cost, EngineSettings(), DraftMetrics(metrics, draft))
        worker.drafters[draft] = drafter
        await lifecycle.set_ready(True)
        pipe = self._pipes[draft] = Pipe(self._scenario.round_trip / 2)
        self._start(worker.run())
        self._start(ProposerApi(worker, lifecycle, metrics).Draft(None, pipe.other))

    def _model(self, oracle: Oracle, cost: StepCost, cores: asyncio.Lock) -> Any:
        return ReplayedModel(oracle, cost, cores, 100 * self._seed + len(self._tasks))

    def _answer(self, number: int, position: int, skipped: int) -> list[tuple[int, float]]:
        trace = self._traces[number]
        index = position - len(trace.prompt)
        return [(trace.answer[index] if index < len(trace.answer) - 1 else _END, 1.0)]

    def _guess(self, draft: str, number: int, position: int, skipped: int) -> list[tuple[int, float]]:
        guesses = self._traces[number].guessed(draft, position, skipped)
        wrong = number < self._scenario.wrong_share * len(self._traces)
        return [(_END - 1 - token if wrong else token, probability) for token, probability in guesses]

    def _start(self, work: Coroutine[Any, Any, Any]) -> None:
        self._tasks.append(asyncio.create_task(work))
