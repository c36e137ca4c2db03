"""Puts the proposer together."""

import asyncio
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial

from paceline.internal.v1 import draft_pb2, draft_pb2_grpc
from paceline_engine.cost import measure_cost
from paceline_engine.grammar.masks import Grammars, running_grammars
from paceline_engine.loading.checkpoint import Checkpoint
from paceline_engine.loading.loader import load_runner
from paceline_engine.settings import EngineSettings
from paceline_proposer.drafter import Drafter
from paceline_proposer.grpc_api import ProposerApi
from paceline_proposer.metrics import DraftMetrics, ProposerMetrics
from paceline_proposer.settings import ProposerSettings
from paceline_proposer.translators import Translators
from paceline_proposer.worker import Worker
from paceline_services.serving.process import run_service, volunteer_for_oom_kill
from paceline_services.serving.server import Server
from paceline_services.settings import ServerSettings


class Proposer:
    def __init__(self, settings: ProposerSettings, server: Server) -> None:
        self._settings = settings
        self._lifecycle = server.lifecycle
        self._metrics = ProposerMetrics(server.registry)
        self.worker = Worker(server.lifecycle, settings.step_timeout)
        self._translators = Translators(always=settings.translate_drafts)
        server.add_servicer(
            ProposerApi(self.worker, server.lifecycle, self._metrics, self._translators),
            draft_pb2_grpc.add_ProposerServiceServicer_to_server,
            draft_pb2.DESCRIPTOR.services_by_name["ProposerService"],
        )

    async def run(self) -> None:
        async with AsyncExitStack() as stack:
            for name in dict.fromkeys(self._settings.models):
                engine = self._next_engine()
                checkpoint, size = await asyncio.to_thread(_open, name, engine)
                self._translators.draft_tokenizers[name] = checkpoint.tokenizer
                grammars = await stack.enter_async_context(
                    running_grammars(checkpoint.tokenizer, size, quick_only=True)
                )
                self.worker.drafters[name] = await asyncio.to_thread(
                    self._load, name, checkpoint, engine, grammars
                )
            await self._lifecycle.set_ready(True)
            await self.worker.run()

    def _next_engine(self) -> EngineSettings:
        """The settings for the next draft to load."""
        engine, count = self._settings.engine, len(set(self._settings.models))
        return replace(
            engine,
            kv_cache_share=engine.kv_cache_share / count,
            # A GPU's share counts all that the process holds, the drafts loaded so far included.
            gpu_memory_utilization=engine.gpu_memory_utilization * (len(self.worker.drafters) + 1) / count,
            kv_cache_memory_bytes=engine.kv_cache_memory_bytes and engine.kv_cache_memory_bytes // count,
        )

    def _load(self, name: str, checkpoint: Checkpoint, engine: EngineSettings, grammars: Grammars) -> Drafter:
        runner = load_runner(checkpoint, engine, draft=True)
        metrics = DraftMetrics(self._metrics, name)
        return Drafter(name, runner, checkpoint.vocabulary, measure_cost(runner), engine, metrics, grammars)


def _open(name: str, engine: EngineSettings) -> tuple[Checkpoint, int]:
    """With its tokenizer read, and the number of its tokens."""
    checkpoint = Checkpoint(name, engine)
    return checkpoint, len(checkpoint.vocabulary.tokens)


def run(settings: ProposerSettings, server: ServerSettings) -> None:
    volunteer_for_oom_kill()  # losing a proposer costs only speed
    run_service(partial(Proposer, settings), server)
