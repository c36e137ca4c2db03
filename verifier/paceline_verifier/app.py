"""Puts the verifier together."""

import asyncio
import secrets
from dataclasses import replace
from functools import cache, partial

from paceline.internal.v1 import verifier_pb2, verifier_pb2_grpc
from paceline.v1 import generation_pb2 as pb
from paceline_engine.cost import StepCost, measure_cost
from paceline_engine.errors import ModelError
from paceline_engine.grammar.masks import Grammars, running_grammars
from paceline_engine.host_limits import usable_cores
from paceline_engine.loading.checkpoint import Checkpoint
from paceline_engine.loading.loader import follow_steps, load_runner
from paceline_engine.parallel.config import SINGLE_RANK, ParallelConfig
from paceline_engine.parallel.group import Group
from paceline_engine.runner import Runner
from paceline_engine.vocabulary import tokenizer_json
from paceline_services.errors import RequestError
from paceline_services.network.discovery import follow_addresses, resolve_host
from paceline_services.network.placement import own_placement
from paceline_services.network.subset import stable_subset
from paceline_services.serving.process import run_service
from paceline_services.serving.server import Server
from paceline_services.settings import ServerSettings
from paceline_verifier.api.failures import as_error
from paceline_verifier.api.loaded import Loaded
from paceline_verifier.api.places import Places
from paceline_verifier.api.service import VerifierApi
from paceline_verifier.core.loop import EngineLoop
from paceline_verifier.fingerprint import fingerprint
from paceline_verifier.inputs.admission import Admission
from paceline_verifier.inputs.prompter import Prompter
from paceline_verifier.metrics import VerifierMetrics
from paceline_verifier.settings import VerifierSettings
from paceline_verifier.speculation.heads.drafter import HeadDrafter, start_drafter
from paceline_verifier.speculation.heads.source import head_provider
from paceline_verifier.speculation.remote.handshake import Target
from paceline_verifier.speculation.remote.proposers import Proposers
from paceline_verifier.speculation.remote.source import remote_provider
from paceline_verifier.speculation.sources import local_providers
from paceline_verifier.speculation.speculator import Speculator

_DISCOVERY_SECONDS = 2.0


class Verifier:
    def __init__(self, settings: VerifierSettings, server: Server, group: Group | None = None) -> None:
        self._settings = settings
        self._group = group
        self._lifecycle = server.lifecycle
        self._credentials = server.peer_credentials
        name = settings.served_model_name or settings.model
        self._metrics = VerifierMetrics(server.registry, name)
        self.api = VerifierApi(name, settings.served_model_aliases, server.lifecycle)
        server.add_servicer(
            self.api,
            verifier_pb2_grpc.add_VerifierServiceServicer_to_server,
            verifier_pb2.DESCRIPTOR.services_by_name["VerifierService"],
        )

    async def run(self) -> None:
        checkpoint, prompter = await asyncio.to_thread(self._open)
        async with running_grammars(checkpoint.tokenizer, len(checkpoint.vocabulary.tokens)) as grammars:
            model = await asyncio.to_thread(self._load, checkpoint)
            await self._serve(self._assemble(checkpoint, prompter, grammars, *model))

    async def _serve(self, loaded: Loaded) -> None:
        resolve = stable_subset(resolve_host, self._settings.max_proposers, secrets.token_bytes(16))
        tasks = [
            asyncio.create_task(loaded.loop.run()),
            asyncio.create_task(self._warm_up(loaded)),
            asyncio.create_task(
                follow_addresses(
                    self._settings.proposers,
                    loaded.proposers.follow,
                    interval=_DISCOVERY_SECONDS,
                    resolve=resolve,
                )
            ),
        ]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    def _open(self) -> tuple[Checkpoint, Prompter]:
        checkpoint = Checkpoint(self._settings.model, self._settings.engine)
        return checkpoint, Prompter(checkpoint, self._settings)

    def _load(self, checkpoint: Checkpoint) -> tuple[Runner, StepCost, HeadDrafter | None, str]:
        engine, wanted = self._settings.engine, self._settings.head
        idle = not (self._settings.num_speculative_tokens or wanted.required)
        runner = load_runner(checkpoint, engine, group=self._group, head=None if idle else wanted)
        cost = measure_cost(runner)
        head = start_drafter(runner, cost, checkpoint.vocabulary.added, wanted)
        return runner, cost, head, fingerprint(checkpoint, engine, runner.backend)

    def _assemble(
        self,
        checkpoint: Checkpoint,
        prompter: Prompter,
        grammars: Grammars,
        runner: Runner,
        cost: StepCost,
        head: HeadDrafter | None,
        fingerprint: str,
    ) -> Loaded:
        settings, metrics, size = self._settings, self._metrics, runner.vocabulary_size
        placement = own_placement(runner.backend.threads, runner.backend.gpu, usable_cores())
        providers = local_providers(settings) + ([head_provider(head)] if head else [])
        target = Target(
            settings.model,
            checkpoint.vocabulary,
            size,
            placement,
            settings.drafts,
            settings.translate_drafts,
            cache(partial(tokenizer_json, checkpoint.tokenizer)),
            frozenset(name for provider in providers for name in provider.names()),
        )
        proposers = Proposers(target, settings.max_draft_wait, metrics, self._credentials)
        providers += [remote_provider(proposers)] if settings.proposers else []
        speculator = Speculator(providers, cost, size, settings, metrics)
        loop = EngineLoop(runner, cost, speculator, settings, self._lifecycle.watching, metrics, head)
        self._lifecycle.at_drain_end.append(partial(loop.hand_back, "the verifier is shutting down"))
        places = Places(settings.engine.max_num_seqs + settings.max_waiting_requests, loop.scheduler, metrics)
        admission = Admission(prompter, size, runner.max_model_len, settings)
        return Loaded(prompter, grammars, admission, places, loop, proposers, fingerprint)

    async def _warm_up(self, loaded: Loaded) -> None:
        """Ready only once a request has gone the whole way."""
        try:
            await _try_request(loaded)
        except RequestError as error:
            raise ModelError(
                f"cannot serve {self._settings.model}: in the warm-up, {error.message}"
            ) from error
        self.api.loaded = loaded
        await self._lifecycle.set_ready(True)


async def _try_request(loaded: Loaded) -> None:
    """Raises RequestError if it is refused, or fails."""
    message = pb.GenerateStreamRequest(
        tokens=pb.TokenIds(ids=[0]),
        sampling=pb.SamplingOptions(max_tokens=2),
        speculation=pb.SpeculationOptions(enabled=False),
    )
    call = verifier_pb2.GenerateRequest(request=message)
    (request,) = loaded.admission.admit(call, loaded.admission.prompt(call), ())
    (sequence,) = loaded.sequences([replace(request, counted=False)])
    with loaded.loop.generating([sequence], {}):
        while not sequence.finish_reason:
            await sequence.changed.wait()
            sequence.changed.clear()
    if sequence.failure:
        raise as_error(sequence.failure)


def run(settings: VerifierSettings, server: ServerSettings, parallel: ParallelConfig = SINGLE_RANK) -> None:
    group = Group(parallel)
    if parallel.rank:
        follow_steps(settings.model, settings.engine, group)
    try:
        run_service(partial(Verifier, settings, group=group), server)
    finally:
        group.leave()
