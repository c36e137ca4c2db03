"""VerifierService: what gateways call."""

import asyncio
import logging
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias, TypeVar

import grpc
import psutil

from paceline.internal.v1 import verifier_pb2
from paceline.v1 import generation_pb2 as pb
from paceline_services.errors import RequestError, abort, unavailable
from paceline_services.lifecycle import Lifecycle
from paceline_services.request_records import recording
from paceline_services.validation import validate_generate, validate_tokenize
from paceline_verifier.admission import Admission
from paceline_verifier.compiling import Compiled
from paceline_verifier.decoder import Decoder
from paceline_verifier.proposers import Proposers
from paceline_verifier.responses import Responses, Write, heartbeat_seconds
from paceline_verifier.resuming import admitted, cannot_continue, replay
from paceline_verifier.sequence import Sequence
from paceline_verifier.summary import summarizing

log = logging.getLogger(__name__)

T = TypeVar("T")
Context: TypeAlias = grpc.aio.ServicerContext[Any, Any]


@dataclass(frozen=True)
class Loaded:
    admission: Admission
    decoder: Decoder
    proposers: Proposers
    fingerprint: str


class VerifierApi:
    def __init__(self, model: str, lifecycle: Lifecycle) -> None:
        self._model = model
        self._lifecycle = lifecycle
        self._process = psutil.Process()
        self._instance = secrets.token_hex(8)
        self.loaded: Loaded | None = None
        # Done once the drain's time is up. The decoder hands back only the requests that it has by then.
        self._drained: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        lifecycle.at_drain_end.append(self._end_admissions)

    async def Generate(self, call: verifier_pb2.GenerateRequest, context: Context) -> None:
        try:
            with recording("verify", call.request_id, call.traceparent) as record, self._lifecycle.admit():
                loaded = self._serving(call.request.model)
                validate_generate(call.request)
                decoder = loaded.decoder
                with decoder.arriving(call.request.sampling.n or 1, moved=call.moved):
                    admit = partial(_admit, loaded, call)
                    seconds = heartbeat_seconds(call)
                    sequences = await _with_heartbeats(admit, context.write, seconds, until=self._drained)
                if sequences is None or self._drained.done():
                    raise unavailable("the verifier is shutting down")
                if not self._lifecycle.alive:
                    raise unavailable("the verifier has stalled")
                responses = Responses(sequences, call, loaded.admission.prompter.token_bytes)
                queued = decoder.scheduler.crowded
                with decoder.generating(sequences), summarizing(record, sequences):
                    terms = admitted(sequences[0].request, loaded.fingerprint)
                    await responses.send(context.write, terms, queued=queued)
        except RequestError as error:
            await abort(context, error)
        except grpc.aio.InternalError:  # a write found that the gateway has gone
            raise asyncio.CancelledError from None

    async def Tokenize(
        self, call: verifier_pb2.TokenizeRequest, context: Context
    ) -> verifier_pb2.TokenizeResponse:
        try:
            loaded = self._serving(call.request.model)
            validate_tokenize(call.request)
            tokens = await asyncio.to_thread(loaded.admission.tokenize, call.request)
        except RequestError as error:
            await abort(context, error)
        response = pb.TokenizeResponse(token_ids=tokens, max_model_len=loaded.decoder.runner.max_model_len)
        return verifier_pb2.TokenizeResponse(response=response)

    async def GetStatus(
        self, call: verifier_pb2.GetStatusRequest, context: Context
    ) -> verifier_pb2.GetStatusResponse:
        status = pb.VerifierStatus(
            ready=self._lifecycle.ready,
            detail=self._why_not_ready(),
            model=self._model,
            resident_memory_bytes=self._process.memory_info().rss,
        )
        if self.loaded:
            decoder = self.loaded.decoder
            runner, pages = decoder.runner, decoder.allocator
            status.MergeFrom(
                pb.VerifierStatus(
                    max_model_len=runner.max_model_len,
                    has_chat_template=self.loaded.admission.prompter.has_chat_template,
                    backend=runner.backend.description,
                    fingerprint=self.loaded.fingerprint,
                    running_requests=len(decoder.scheduler.running),
                    waiting_requests=len(decoder.scheduler.waiting),
                    kv_pages_used=pages.used,
                    kv_pages_cached=pages.idle,
                    kv_pages_total=pages.total,
                    kv_bytes_used=(pages.used + pages.idle) * runner.pool.page_bytes,
                    weight_bytes=runner.weight_bytes,
                    proposers=self.loaded.proposers.statuses(),
                )
            )
        places = min(self.loaded.decoder.places, 2**31 - 1) if self.loaded else 0
        return verifier_pb2.GetStatusResponse(status=status, instance=self._instance, places=places)

    def _end_admissions(self) -> None:
        if not self._drained.done():
            self._drained.set_result(None)

    def _why_not_ready(self) -> str:
        if self._lifecycle.ready:
            return ""
        if self._lifecycle.draining:
            return "shutting down"
        return "a step has stalled" if self._lifecycle.was_ready else "loading the model"

    def _serving(self, model: str) -> Loaded:
        if not (self.loaded and self._lifecycle.ready):
            raise unavailable(f"the verifier is not ready: {self._why_not_ready()}")
        if model not in ("", self._model):
            # Not NOT_FOUND: the address has a new owner, and the gateway may know another for that model.
            raise unavailable(f"this verifier serves {self._model}")
        return self.loaded


async def _admit(loaded: Loaded, call: verifier_pb2.GenerateRequest) -> list[Sequence]:
    resuming, drafts = call.HasField("resume"), loaded.proposers.known_drafts(call.request.speculation.drafts)
    if resuming and call.resume.admitted.fingerprint != loaded.fingerprint:
        raise cannot_continue("its fingerprint differs")

    def make(compiled: Compiled | None) -> list[Sequence]:
        sequences = loaded.decoder.sequences(loaded.admission.admit(call, drafts, compiled))
        if resuming:
            replay(sequences, call.resume, loaded.decoder.runner.vocabulary_size)
        return sequences

    try:
        return await asyncio.to_thread(make, await loaded.admission.compiler.compile(call.request))
    except RequestError as error:
        if resuming and error.status is grpc.StatusCode.INVALID_ARGUMENT:  # it passed on the first verifier
            raise cannot_continue(error.message) from error
        raise
    except Exception as error:
        log.exception("request %s failed in admission", call.request_id)
        raise RequestError(grpc.StatusCode.INTERNAL, None, "the verifier failed on this request") from error


async def _with_heartbeats(
    work: Callable[[], Awaitable[T]], write: Write, seconds: float | None, *, until: asyncio.Future[Any]
) -> T | None:
    """The first goes out before the work starts, so that the gateway knows whom to suspect of a crash.

    Returns None if `until` is done before the work.
    """
    if seconds:
        await write(verifier_pb2.GenerateResponse())
    working = asyncio.ensure_future(work())
    try:
        either = [working, until]
        while not (await asyncio.wait(either, timeout=seconds, return_when=asyncio.FIRST_COMPLETED))[0]:
            await write(verifier_pb2.GenerateResponse())
        return working.result() if working.done() else None
    finally:
        working.cancel()
