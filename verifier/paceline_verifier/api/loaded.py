"""A verifier whose model has loaded: its parts, and a request's way through them up to the decoder."""

import logging
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial

import grpc

from paceline.internal.v1 import verifier_pb2
from paceline.v1 import generation_pb2 as pb
from paceline_engine.grammar.masks import Grammars
from paceline_services.errors import RequestError, internal
from paceline_verifier.api.resuming import cannot_continue, replay, replay_grammars
from paceline_verifier.core.fairness import TenantThreads
from paceline_verifier.core.loop import EngineLoop
from paceline_verifier.inputs.admission import Admission
from paceline_verifier.inputs.compiling import Compiled, compile_grammar
from paceline_verifier.inputs.prompter import Prompter, is_long
from paceline_verifier.sequence import Sequence
from paceline_verifier.speculation.remote.proposers import Proposers

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Loaded:
    prompter: Prompter
    grammars: Grammars
    admission: Admission
    decoder: EngineLoop
    proposers: Proposers
    fingerprint: str
    threads: TenantThreads = field(default_factory=TenantThreads)

    async def admit(self, call: verifier_pb2.GenerateRequest, cleanup: ExitStack) -> list[Sequence]:
        """One for each choice, with any delivered tokens replayed. Raises RequestError.

        The caller closes `cleanup` when the request ends.
        """
        resuming = call.HasField("resume")
        if resuming and call.resume.admitted.fingerprint != self.fingerprint:
            raise cannot_continue("its fingerprint differs")
        drafts = self.proposers.known_drafts(call.request.speculation.drafts)
        in_thread = partial(self.threads.run, call.tenant, long=is_long(call.request))
        try:
            compiled = await compile_grammar(self.grammars, call, cleanup, in_thread)
            sequences = await in_thread(partial(self._sequences, call, drafts, compiled))
            if resuming:
                await replay_grammars(sequences, call.resume)
                size = self.decoder.runner.vocabulary_size
                await in_thread(partial(replay, sequences, call.resume, size))
            return sequences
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

    def token_bytes(self, token: int) -> bytes:
        known = self.grammars.compiler.token_bytes
        return (known and known[token]) or self.prompter.decode([token], special_tokens=True).encode()

    def status(self) -> pb.VerifierStatus:
        """The fields that only a loaded verifier has."""
        runner, scheduler, pages = self.decoder.runner, self.decoder.scheduler, self.decoder.allocator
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
            kv_bytes_used=(pages.used + pages.idle) * runner.pool.page_bytes,
            weight_bytes=runner.weight_bytes,
            proposers=self.proposers.statuses(),
        )

    def _sequences(
        self, call: verifier_pb2.GenerateRequest, drafts: set[str], compiled: Compiled | None
    ) -> list[Sequence]:
        return self.decoder.sequences(self.admission.admit(call, drafts, compiled))
