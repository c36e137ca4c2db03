"""VerifierService: what gateways call."""

import asyncio
import secrets
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeAlias

import grpc
import psutil

from paceline.internal.v1 import verifier_pb2
from paceline.v1 import generation_pb2 as pb
from paceline_services.errors import RequestError, abort, unavailable
from paceline_services.protocol.validation import validate_detokenize, validate_generate, validate_tokenize
from paceline_services.protocol.versions import REQUEST_VERSION
from paceline_services.serving.lifecycle import Lifecycle
from paceline_services.telemetry.request_records import recording
from paceline_verifier.api.heartbeats import heartbeat_seconds, with_heartbeats
from paceline_verifier.api.loaded import Loaded
from paceline_verifier.api.response_stream import Responses
from paceline_verifier.api.resuming import admitted
from paceline_verifier.api.summary import summarizing

Context: TypeAlias = grpc.aio.ServicerContext[Any, Any]


class VerifierApi:
    def __init__(self, model: str, aliases: Sequence[str], lifecycle: Lifecycle) -> None:
        self._model, self._aliases = model, aliases
        self._lifecycle = lifecycle
        self._process = psutil.Process()
        self._instance = secrets.token_hex(8)
        self.loaded: Loaded | None = None
        # Done once the drain's time is up. The loop hands back only the requests that it has by then.
        self._drained: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        lifecycle.at_drain_end.append(self._end_admissions)

    async def Generate(self, call: verifier_pb2.GenerateRequest, context: Context) -> None:
        try:
            with (
                recording("verify", call.request_id, call.traceparent) as record,
                self._lifecycle.admit(),
                ExitStack() as cleanup,
            ):
                loaded = self._serving(call.request.model)
                validate_generate(call.request)
                with loaded.places.holding(call.request.sampling.n or 1, call.tenant, moved=call.moved):
                    admit = partial(loaded.admit, call, cleanup)
                    seconds = heartbeat_seconds(call)
                    prepared = await with_heartbeats(admit, context.write, seconds, until=self._drained)
                if prepared is None or self._drained.done():
                    raise unavailable("the verifier is shutting down")
                if not self._lifecycle.alive:
                    raise unavailable("the verifier has stalled")
                sequences, factories = prepared
                responses = Responses(sequences, call, loaded.token_bytes)
                queued = loaded.loop.scheduler.crowded
                with loaded.loop.generating(sequences, factories), summarizing(record, sequences):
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
            tokens = await loaded.tokenize(call)
        except RequestError as error:
            await abort(context, error)
        response = pb.TokenizeResponse(token_ids=tokens, max_model_len=loaded.loop.runner.max_model_len)
        return verifier_pb2.TokenizeResponse(response=response)

    async def Detokenize(
        self, call: verifier_pb2.DetokenizeRequest, context: Context
    ) -> verifier_pb2.DetokenizeResponse:
        try:
            loaded = self._serving(call.request.model)
            validate_detokenize(call.request)
            text = await loaded.detokenize(call)
        except RequestError as error:
            await abort(context, error)
        return verifier_pb2.DetokenizeResponse(response=pb.DetokenizeResponse(text=text))

    async def GetStatus(
        self, call: verifier_pb2.GetStatusRequest, context: Context
    ) -> verifier_pb2.GetStatusResponse:
        status = pb.VerifierStatus(
            ready=self._lifecycle.ready,
            detail=self._why_not_ready(),
            model=self._model,
            aliases=self._aliases,
            resident_memory_bytes=self._process.memory_info().rss,
        )
        places = 0
        if self.loaded:
            status.MergeFrom(self.loaded.status())
            places = min(self.loaded.places.total, 2**31 - 1)
        return verifier_pb2.GetStatusResponse(
            status=status, instance=self._instance, places=places, request_version=REQUEST_VERSION
        )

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
