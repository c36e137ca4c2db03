"""The public gRPC API, paceline.v1.GenerationService."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from typing import Any, TypeAlias, TypeVar

import grpc
from google.protobuf.message import Message

from paceline.v1 import generation_pb2 as pb
from paceline_gateway.access.admission import Admission
from paceline_gateway.call import REQUEST_ID_KEY, Call, request_id
from paceline_gateway.metrics import GatewayMetrics
from paceline_gateway.service import FAULT, GatewayService
from paceline_services.errors import RequestError, abort, internal
from paceline_services.serving.request_parsing import read_request
from paceline_services.telemetry.tracing import TRACEPARENT_KEY

logger = logging.getLogger(__name__)

Context: TypeAlias = grpc.aio.ServicerContext[Any, Any]
M = TypeVar("M", bound=Message)


class GenerationApi:
    """Served through `add_undecoded`, so a request is read and parsed only after its API key is checked."""

    def __init__(self, service: GatewayService, admission: Admission, metrics: GatewayMetrics) -> None:
        self._service = service
        self._admission = admission
        self._metrics = metrics

    async def Generate(self, _: object, context: Context) -> bytes:
        async with (
            self._serve("Generate", context) as call,
            self._admission.admit(call.method, call.key),
            self._read(call, context, pb.GenerateStreamRequest) as request,  # same fields as GenerateRequest
        ):
            response = await self._service.generate(call, request)
            await _send_headers(context, call)
            return response

    async def GenerateStream(self, _: object, context: Context) -> None:
        async with (
            self._serve("GenerateStream", context) as call,
            self._admission.admit(call.method, call.key) as timed_write,
            self._read(call, context, pb.GenerateStreamRequest) as request,
        ):
            begun = False

            async def deliver(part: bytes) -> None:
                nonlocal begun
                if not begun:
                    begun = True
                    await _send_headers(context, call)
                with _client_present():
                    await timed_write(context.write(part))

            await self._service.stream(call, request, deliver)

    async def Tokenize(self, _: object, context: Context) -> pb.TokenizeResponse:
        async with (
            self._serve("Tokenize", context) as call,
            self._admission.admit(call.method, call.key),
            self._read(call, context, pb.TokenizeRequest) as request,
        ):
            response = await self._service.tokenize(call, request)
            await _send_headers(context, call)
            return response

    async def Detokenize(self, _: object, context: Context) -> pb.DetokenizeResponse:
        async with (
            self._serve("Detokenize", context) as call,
            self._admission.admit(call.method, call.key),
            self._read(call, context, pb.DetokenizeRequest) as request,
        ):
            response = await self._service.detokenize(call, request)
            await _send_headers(context, call)
            return response

    async def ListModels(self, _: object, context: Context) -> pb.ListModelsResponse:
        async with (
            self._serve("ListModels", context) as call,
            self._read(call, context, pb.ListModelsRequest),
        ):
            return pb.ListModelsResponse(models=self._service.models(call.key))

    async def GetStatus(self, _: object, context: Context) -> pb.GetStatusResponse:
        async with self._serve("GetStatus", context) as call, self._read(call, context, pb.GetStatusRequest):
            return pb.GetStatusResponse(verifiers=await self._service.statuses(call.key))

    @asynccontextmanager
    async def _read(self, call: Call, context: Context, kind: type[M]) -> AsyncIterator[M]:
        """The request counts against its tenant's budget until the block ends."""
        with self._admission.bodies.account(call.key.tenant) as charge:
            try:
                request = await read_request(context, kind, charge)
            except RequestError as error:
                self._metrics.count_request(call.method, "", call.key.team, error.status)
                raise
            yield request

    @asynccontextmanager
    async def _serve(self, method: str, context: Context) -> AsyncIterator[Call]:
        """Authenticates the caller, yields the Call, and turns any failure into a gRPC status."""
        metadata = dict(tuple(context.invocation_metadata() or ())[::-1])  # a repeated key's first value wins
        trailers = []
        until_sent = ExitStack()  # gRPC sends a whole answer only after the method has returned it
        context.add_done_callback(lambda _: until_sent.close())  # type: ignore[arg-type]
        try:
            key = self._admission.identify(method, str(metadata.get("authorization", "")))
            call = Call(
                method=method,
                key=key,
                request_id=request_id(metadata.get(REQUEST_ID_KEY)),
                traceparent=str(metadata.get(TRACEPARENT_KEY, "")),
                seconds_left=context.time_remaining,
                charge_answer=until_sent.enter_context(self._admission.answers.account(key.tenant)),
            )
            trailers.append((REQUEST_ID_KEY, call.request_id))  # a call may fail before its headers
            yield call
        except RequestError as error:
            await abort(context, error, *trailers)
        except grpc.aio.BaseError:  # gRPC has ended the call itself
            raise
        except Exception:
            logger.exception("a gRPC request failed")
            await abort(context, internal(FAULT), *trailers)


async def _send_headers(context: Context, call: Call) -> None:
    """Call this only once there is output: a gRPC client no longer retries after it receives headers."""
    with _client_present():
        await context.send_initial_metadata([(REQUEST_ID_KEY, call.request_id)])


@contextmanager
def _client_present() -> Iterator[None]:
    try:
        yield
    except grpc.aio.InternalError:  # A write found that the client has gone.
        raise asyncio.CancelledError from None
