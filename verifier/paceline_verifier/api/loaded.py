"""A verifier whose model has loaded: its parts, and a request's way through them up to the loop."""

import logging
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial

import grpc

from paceline.internal.v1 import verifier_pb2
from paceline.v1 import generation_pb2 as pb
from paceline_engine.grammar.masks import Grammars
from paceline_services.errors import RequestError, internal
from paceline_verifier.api.places import Places
from paceline_verifier.api.resuming import cannot_continue, replay, replay_grammars
from paceline_verifier.api.speculation_status import speculation_status
from paceline_verifier.core.fairness import TenantThreads
from paceline_verifier.core.loop import EngineLoop
from paceline_verifier.inputs.admission import Admission, Prompt
from paceline_verifier.inputs.grammars.compiling import Compiled, compile_grammar
from paceline_verifier.inputs.long_texts import SHORT_BYTES
from paceline_verifier.inputs.prompter import Prompter, is_long
from paceline_verifier.outputs.processor import OutputProcessor
from paceline_verifier.request import Request
from paceline_verifier.sequence import Sequence
from paceline_verifier.speculation.remote.proposers import Proposers
from paceline_verifier.speculation.speculator import SourceFactories

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Loaded:
    prompter: Prompter
    grammars: Grammars
    admission: Admission
    places: Places
    loop: EngineLoop
    proposers: Proposers
    fingerprint: str
    threads: TenantThreads = field(default_factory=TenantThreads)

    async def admit(
        self, call: verifier_pb2.GenerateRequest, cleanup: ExitStack
    ) -> tuple[list[Sequence], SourceFactories]:
        """A sequence for each choice, with any delivered tokens replayed. Raises RequestError.

        The caller closes `cleanup` when the request ends.
        """
        resuming = call.HasField("resume")
        if resuming and call.resume.admitted.fingerprint != self.fingerprint:
            raise cannot_continue("its fingerprint differs")
        named = call.request.speculation.drafts
        sources = self.loop.speculator.source_names() | self.proposers.known_drafts(named)
        in_thread = partial(self.threads.run, call.tenant, long=is_long(call.request))
        try:
            prompt = await in_thread(partial(self.admission.prompt, call))
            compiled = await compile_grammar(
                self.grammars, call, prompt.style, prompt.answer, cleanup, in_thread
            )
            sequences, factories = await in_thread(partial(self._prepare, call, prompt, sources, compiled))
            if resuming:
                await replay_grammars(sequences, call.resume)
                size = self.loop.runner.vocabulary_size
                await in_thread(partial(replay, sequences, call.resume, size))
            return sequences, factories
        except RequestError as error:
            if resuming and error.status is grpc.StatusCode.INVALID_ARGUMENT:  # the first verifier took it
                raise cannot_continue(error.message) from error
            raise
        except Exception as error:
            log.exception("request %s failed in admission", call.request_id)
            raise internal("the verifier failed on this request") from error

    async def tokenize(self, call: verifier_pb2.TokenizeRequest) -> list[int]:
        """Raises RequestError."""
        work = partial(self.admission.tokenize, call.request)
        return await self.threads.run(call.tenant, work, long=is_long(call.request))

    async def detokenize(self, call: verifier_pb2.DetokenizeRequest) -> str:
        """Raises RequestError."""
        work = partial(self.admission.detokenize, call.request)
        return await self.threads.run(call.tenant, work, long=call.ByteSize() > SHORT_BYTES)

    def token_bytes(self, token: int) -> bytes:
        known = self.grammars.compiler.token_bytes
        return (known and known[token]) or self.prompter.decode([token], special_tokens=True).encode()

    def status(self) -> pb.VerifierStatus:
        """The fields that only a loaded verifier has."""
        runner, scheduler, pages = self.loop.runner, self.loop.scheduler, self.loop.allocator
        pool, speculator = runner.pool, self.loop.speculator
        sizes = {pages: pool.page_bytes, pages.sliding: pool.sliding_bytes, pages.states: pool.state_bytes}
        return pb.VerifierStatus(
            max_model_len=runner.max_model_len,
            has_chat_template=self.prompter.has_chat_template,
            backend=runner.backend.description,
            fingerprint=self.fingerprint,
            running_requests=len(scheduler.running),
            waiting_requests=len(scheduler.waiting),
            kv_pages_used=pages.used,
            kv_pages_cached=pages.idle,
            kv_pages_total=pages.total,
            kv_bytes_used=sum((each.used + each.idle) * size for each, size in sizes.items()),
            weight_bytes=runner.weight_bytes,
            proposers=self.proposers.statuses(),
            speculation=speculation_status(speculator.ledger, self.loop.cost, speculator.source_names()),
            sliding_pages_used=pages.sliding.used,
            sliding_pages_total=pages.sliding.total,
            recurrent_states_used=pages.states.used,
            recurrent_states_total=pages.states.total,
        )

    def sequences(self, choices: list[Request]) -> list[Sequence]:
        """The loop knows nothing of them until `generating`, so any thread may make and replay them."""
        sequences: list[Sequence] = []
        decode = self.prompter.decoder(in_chat=choices[0].chat, shown=choices[0].shown_tokens)
        for request in choices:
            table = self.loop.allocator.table(request.cache_salt, len(request.prompt))
            output = OutputProcessor(request, decode)
            sequences.append(Sequence(request, table, output, sequences[0] if sequences else None))
        return sequences

    def _prepare(
        self, call: verifier_pb2.GenerateRequest, prompt: Prompt, sources: set[str], compiled: Compiled | None
    ) -> tuple[list[Sequence], SourceFactories]:
        choices = self.admission.admit(call, prompt, sources, compiled)
        return self.sequences(choices), self.loop.speculator.prepare(choices[0])
