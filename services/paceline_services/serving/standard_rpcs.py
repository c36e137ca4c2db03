"""gRPC's health and reflection services. They need no key, so their requests are parsed as untrusted."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any, TypeAlias

import grpc
from grpc_health.v1 import health, health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from paceline_services.errors import RequestError, abort
from paceline_services.serving.request_parsing import add_undecoded, decode, read_request

Context: TypeAlias = grpc.aio.ServicerContext[Any, Any]


def add_health(servicer: health.aio.HealthServicer, server: grpc.aio.Server) -> None:
    add_undecoded(_Health(servicer), server, health_pb2.DESCRIPTOR.services_by_name["Health"])


def add_reflection(service_names: Sequence[str], server: grpc.aio.Server) -> None:
    service = reflection_pb2.DESCRIPTOR.services_by_name["ServerReflection"]
    add_undecoded(_Reflection(service_names), server, service)


class _Health:
    def __init__(self, servicer: health.aio.HealthServicer) -> None:
        self._servicer = servicer

    async def Check(self, _: object, context: Context) -> Any:
        async with _refusing(context):
            return await self._servicer.Check(
                await read_request(context, health_pb2.HealthCheckRequest), context
            )

    async def Watch(self, _: object, context: Context) -> None:
        async with _refusing(context):
            await self._servicer.Watch(await read_request(context, health_pb2.HealthCheckRequest), context)


class _Reflection:
    def __init__(self, service_names: Sequence[str]) -> None:
        self._servicer = reflection.aio.ReflectionServicer(service_names)

    async def ServerReflectionInfo(
        self, stream: AsyncIterator[bytes], context: Context
    ) -> AsyncIterator[Any]:
        requests = (await decode(data, reflection_pb2.ServerReflectionRequest) async for data in stream)
        async with _refusing(context):
            async for response in self._servicer.ServerReflectionInfo(requests, context):
                yield response


@asynccontextmanager
async def _refusing(context: Context) -> AsyncIterator[None]:
    try:
        yield
    except RequestError as error:
        await abort(context, error)
