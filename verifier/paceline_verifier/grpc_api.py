"""VerifierService: what gateways call."""

import asyncio
from dataclasses import dataclass
from typing import Any, TypeAlias

import grpc
import psutil

from paceline.internal.v1 import verifier_pb2
from paceline.v1 import generation_pb2 as pb
from paceline_services.errors import RequestError, abort, unavailable
from paceline_services.lifecycle import Lifecycle
from paceline_services.validation import validate_generate, validate_tokenize
from paceline_verifier.admission import Admission
from paceline_verifier.decoder import Decoder
from paceline_verifier.proposers import Proposers
from paceline_verifier.responses import Responses

Context: TypeAlias = grpc.aio.ServicerContext[Any, Any]


@dataclass(frozen=True)
class Loaded:
    admission: Admission
    decoder: Decoder
    proposers: Proposers


class VerifierApi:
    def __init__(self, model: str, lifecycle: Lifecycle) -> None:
        self._model = model
        self._lifecycle = lifecycle
        self._process = psutil.Process()
        self.loaded: Loaded | None = None

    async def Generate(self, call: verifier_pb2.GenerateRequest, context: Context) -> None:
        try:
            with self._lifecycle.admit():
                loaded = self._serving(call.request.model)
                validate_generate(call.request)
                choices = await asyncio.to_thread(
                    loaded.admission.admit,
                    call,
                    loaded.proposers.known_drafts(call.request.speculation.drafts),
                )
                self._serving(call.request.model)  # a step may have stalled meanwhile
                with loaded.decoder.generating(choices) as sequences:
                    token_bytes, spans = (
                        loaded.admission.prompter.token_bytes,
                        call.request.speculation.return_spans,
                    )
                    async for response in Responses(sequences, token_bytes, spans=spans):
                        await context.write(verifier_pb2.GenerateResponse(response=response))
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
        return verifier_pb2.GetStatusResponse(status=status)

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
