"""The public gRPC API, paceline.v1.GenerationService."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any, TypeAlias

import grpc

from paceline.v1 import generation_pb2 as pb
from paceline_gateway.core import REQUEST_ID_KEY, Call, Core, request_id
from paceline_services.errors import RequestError, abort, relay

Context: TypeAlias = grpc.aio.ServicerContext[Any, Any]


class GenerationApi:
    def __init__(self, core: Core) -> None:
        self._core = core

    async def Generate(self, unary: pb.GenerateRequest, context: Context) -> pb.GenerateResponse:
        request = pb.GenerateStreamRequest.FromString(unary.SerializeToString())
        async with _serve("Generate", context) as call:
            response = await self._core.generate(call, request)
            with _client_present():
                await context.send_initial_metadata([(REQUEST_ID_KEY, call.request_id)])
            return response

    async def GenerateStream(self, request: pb.GenerateStreamRequest, context: Context) -> None:
        async with _serve("GenerateStream", context) as call:
            begun = False

            async def deliver(part: pb.GenerateStreamResponse) -> None:
                nonlocal begun
                with _client_present():
                    if not begun:
                        begun = True
                        # Not sooner: gRPC clients stop retrying a call once they have its headers.
                        await context.send_initial_metadata([(REQUEST_ID_KEY, call.request_id)])
                    await context.write(part)

            await self._core.stream(call, request, deliver)

    async def Tokenize(self, request: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        async with _serve("Tokenize", context) as call:
            return await self._core.tokenize(call, request)

    async def ListModels(self, request: pb.ListModelsRequest, context: Context) -> pb.ListModelsResponse:
        return pb.ListModelsResponse(models=self._core.models())

    async def GetStatus(self, request: pb.GetStatusRequest, context: Context) -> pb.GetStatusResponse:
        return pb.GetStatusResponse(verifiers=await self._core.statuses())


@asynccontextmanager
async def _serve(method: str, context: Context) -> AsyncIterator[Call]:
    """Describe the call to the core, and turn a failure into its status."""
    given = next((value for key, value in context.invocation_metadata() or () if key == REQUEST_ID_KEY), None)
    try:
        yield Call(method=method, request_id=request_id(given), seconds_left=context.time_remaining)
    except RequestError as error:
        await abort(context, error)
    except grpc.aio.AioRpcError as error:
        await relay(context, error)


@contextmanager
def _client_present() -> Iterator[None]:
    try:
        yield
    except grpc.aio.InternalError:  # A write found that the client has gone.
        raise asyncio.CancelledError from None
