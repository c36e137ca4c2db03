"""The public gRPC API, paceline.v1.GenerationService."""

import asyncio
import re
import time
import uuid
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Any, TypeAlias

import grpc

from paceline.internal.v1 import verifier_pb2
from paceline.v1 import generation_pb2 as pb
from paceline_gateway.fleet import Fleet, is_verifier_loss
from paceline_gateway.generation import generate_on, join_parts, prepare
from paceline_gateway.link import VerifierLink
from paceline_gateway.metrics import GatewayMetrics
from paceline_gateway.routing import prefix_key
from paceline_services.errors import RequestError, abort, invalid_argument, relay, unavailable
from paceline_services.lifecycle import Lifecycle
from paceline_services.validation import validate_generate, validate_tokenize

Context: TypeAlias = grpc.aio.ServicerContext[Any, Any]

_REQUEST_ID_KEY = "x-request-id"
_REQUEST_ID = re.compile("[ -~]{1,128}")


class GenerationApi:
    def __init__(self, fleet: Fleet, lifecycle: Lifecycle, metrics: GatewayMetrics) -> None:
        self._fleet = fleet
        self._lifecycle = lifecycle
        self._metrics = metrics

    async def Generate(self, unary: pb.GenerateRequest, context: Context) -> pb.GenerateResponse:
        request = pb.GenerateStreamRequest.FromString(unary.SerializeToString())
        async with self._serve("Generate", request.model, context) as model:
            validate_generate(request)
            prepared = prepare(request, _request_id(context), model)

            # The client sees nothing until the end, so a verifier lost at any point can be replaced.
            async def attempt(link: VerifierLink) -> pb.GenerateResponse:
                async with aclosing(generate_on(link, prepared, context.time_remaining())) as parts:
                    return join_parts([part async for part in parts])

            response = await self._fleet.call(model, attempt, prefix_key(request))
            await context.send_initial_metadata([(_REQUEST_ID_KEY, prepared.request_id)])
            return response

    async def GenerateStream(self, request: pb.GenerateStreamRequest, context: Context) -> None:
        arrival = time.monotonic()
        async with self._serve("GenerateStream", request.model, context) as model:
            validate_generate(request)
            prepared = prepare(request, _request_id(context), model)

            async def attempt(link: VerifierLink) -> None:
                delivered = False
                try:
                    async with aclosing(generate_on(link, prepared, context.time_remaining())) as parts:
                        async for part in parts:
                            if not delivered:
                                delivered = True
                                self._metrics.time_to_first_token.labels(model).observe(
                                    time.monotonic() - arrival
                                )
                                # Not sooner: gRPC clients stop retrying a call once they have its headers.
                                await context.send_initial_metadata([(_REQUEST_ID_KEY, prepared.request_id)])
                            await context.write(part)
                except grpc.aio.AioRpcError as error:
                    if delivered and is_verifier_loss(error):
                        raise unavailable(f"the verifier was lost mid-answer: {error.details()}") from error
                    raise

            await self._fleet.call(model, attempt, prefix_key(request))

    async def Tokenize(self, request: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        async with self._serve("Tokenize", request.model, context) as model:
            validate_tokenize(request)
            prepared = verifier_pb2.TokenizeRequest(request=request)
            prepared.request.model = model

            async def attempt(link: VerifierLink) -> pb.TokenizeResponse:
                return (await link.stub.Tokenize(prepared, timeout=context.time_remaining())).response

            return await self._fleet.call(model, attempt)

    async def ListModels(self, request: pb.ListModelsRequest, context: Context) -> pb.ListModelsResponse:
        ready = [status for status in self._fleet.statuses() if status.ready]
        response = pb.ListModelsResponse()
        for model in sorted({status.model for status in ready}):
            replicas = [status for status in ready if status.model == model]
            response.models.add(
                id=model,
                max_model_len=min(status.max_model_len for status in replicas),
                has_chat_template=all(status.has_chat_template for status in replicas),
            )
        return response

    async def GetStatus(self, request: pb.GetStatusRequest, context: Context) -> pb.GetStatusResponse:
        await self._fleet.refresh()
        return pb.GetStatusResponse(verifiers=self._fleet.statuses())

    @asynccontextmanager
    async def _serve(self, method: str, requested_model: str, context: Context) -> AsyncIterator[str]:
        """Admit a request and yield its model; then count it, and turn a failure into the call's status."""
        arrival = time.monotonic()
        model, code = "", grpc.StatusCode.UNKNOWN
        try:
            with self._lifecycle.admit(), self._metrics.open_requests.track_inprogress():
                model = self._fleet.resolve_model(requested_model)
                yield model
            code = grpc.StatusCode.OK
            self._metrics.e2e_latency.labels(method, model).observe(time.monotonic() - arrival)
        except RequestError as error:
            code = error.status
            await abort(context, error)
        except grpc.aio.AioRpcError as error:
            code = error.code()
            await relay(context, error)
        except asyncio.CancelledError:
            expired = context.time_remaining() == 0
            code = grpc.StatusCode.DEADLINE_EXCEEDED if expired else grpc.StatusCode.CANCELLED
            raise
        except grpc.aio.InternalError:  # A write found that the client has gone.
            code = grpc.StatusCode.CANCELLED
            raise asyncio.CancelledError from None
        finally:
            self._metrics.requests.labels(method, model, code.name).inc()


def _request_id(context: Context) -> str:
    for key, value in context.invocation_metadata() or ():
        if key == _REQUEST_ID_KEY and value:
            if not isinstance(value, str) or not _REQUEST_ID.fullmatch(value):
                raise invalid_argument(_REQUEST_ID_KEY, "must be at most 128 printable ASCII characters")
            return value
    return uuid.uuid4().hex
