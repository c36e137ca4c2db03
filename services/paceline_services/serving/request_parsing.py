"""Parses untrusted gRPC requests within limits, with errors that name the field at fault."""

import asyncio
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import grpc
from google.protobuf.descriptor import Descriptor, ServiceDescriptor
from google.protobuf.message import DecodeError, Message

from paceline_services.errors import RequestError, invalid_argument

M = TypeVar("M", bound=Message)

# Parsing holds the GIL, and a 2-byte empty submessage takes 100 bytes of memory, so fields are counted first.
# A packed list counts as one field, and its numbers count toward MAX_NUMBERS.
MAX_FIELDS, MAX_NUMBERS = 1 << 18, 6 << 20
_UNCHECKED_BYTES = 32 * 1024
_CONTINUING = bytes(range(128, 256))  # every byte of a varint but its last
_FIELDS_PER_ITERATION = 512
_MESSAGE_SECONDS = 120
# Protobuf's wire types.
_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 3: 0, 4: 0, 5: 4}


def add_undecoded(servicer: object, server: grpc.aio.Server, service: ServiceDescriptor) -> None:
    """Register a servicer whose methods read and parse their own request, by calling `read_request`.

    gRPC parses a unary request before the method can check anything, and answers a malformed one with
    UNKNOWN. So each method is registered as client-streaming, which is identical on the wire.
    """
    handlers: dict[str, grpc.RpcMethodHandler[Any, Any]] = {}
    for method in service.methods:
        if not hasattr(servicer, method.name):  # gRPC then answers UNIMPLEMENTED
            continue
        handler = (
            grpc.stream_stream_rpc_method_handler
            if method.server_streaming
            else grpc.stream_unary_rpc_method_handler
        )
        handlers[method.name] = handler(getattr(servicer, method.name), response_serializer=_serialize)
    # Generic handlers would share one queue, in which a health check waits behind a burst of requests.
    server.add_registered_method_handlers(service.full_name, handlers)


def _serialize(response: Message | bytes) -> bytes:
    return response if isinstance(response, bytes) else response.SerializeToString()


async def read_request(
    context: grpc.aio.ServicerContext[Any, Any], kind: type[M], charge: Callable[[int], None] | None = None
) -> M:
    """Raises RequestError. So may `charge`, which is told the request's size before it is decoded."""
    try:
        async with asyncio.timeout(_MESSAGE_SECONDS):
            data = await context.read()
    except TimeoutError:
        message = f"the request did not arrive within {_MESSAGE_SECONDS:g} s"
        raise RequestError(grpc.StatusCode.DEADLINE_EXCEEDED, None, message) from None
    if not isinstance(data, bytes):
        raise _refusal("the call ended without a request")
    if charge:
        charge(len(data))
    return await decode(data, kind)


async def decode(data: bytes, kind: type[M]) -> M:
    """Raises RequestError."""
    if len(data) > _UNCHECKED_BYTES:
        await _check(data, kind)
    try:
        return kind.FromString(data)
    except DecodeError:
        await _check(data, kind)  # names the field, if one is at fault
        raise _malformed() from None


async def _check(data: bytes, kind: type[Message]) -> None:
    descriptor = cast(Descriptor, kind.DESCRIPTOR)
    numbers = 0
    for count, packed in enumerate(_walk(memoryview(data), descriptor, ""), 1):
        if (numbers := numbers + packed) > MAX_NUMBERS:
            raise _refusal(f"the request has more than {MAX_NUMBERS:,} token ids")
        if count > MAX_FIELDS:
            raise _refusal(f"the request has more than {MAX_FIELDS:,} fields and list items")
        if count % _FIELDS_PER_ITERATION == 0:
            await asyncio.sleep(0)


def _walk(data: memoryview, descriptor: Descriptor, path: str) -> Iterator[int]:
    """Yields 0 for each field at any depth, and the length of each packed list. Raises if it is malformed.

    The recursion is bounded, because no request type contains itself.
    """
    position = 0
    seen: dict[str, int] = {}
    while position < len(data):
        yield 0
        tag, position = _varint(data, position)
        if (wire_type := tag & 7) == _VARINT:
            _, position = _varint(data, position)
        elif wire_type in _FIXED_BYTES:
            position += _FIXED_BYTES[wire_type]
        elif wire_type == _LENGTH_DELIMITED:
            length, start = _varint(data, position)
            if (position := start + length) > len(data):
                raise _malformed()
            if field := descriptor.fields_by_number.get(tag >> 3):
                index = seen[field.name] = seen.get(field.name, -1) + 1
                name = f"{path}{field.name}[{index}]" if field.is_repeated else path + field.name
                if field.message_type:
                    yield from _walk(data[start:position], field.message_type, f"{name}.")
                elif field.type == field.TYPE_STRING:
                    _check_text(data[start:position], name)
                elif field.is_packed:
                    yield len(bytes(data[start:position]).translate(None, _CONTINUING))
        else:
            raise _malformed()


def _varint(data: memoryview, start: int) -> tuple[int, int]:
    """Its value, and the position after it."""
    value = 0
    for index, byte in enumerate(data[start : start + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, start + index + 1
    raise _malformed()


def _check_text(data: memoryview, field: str) -> None:
    try:
        str(data, "utf-8")
    except UnicodeDecodeError as error:
        raise invalid_argument(field, f"is not valid UTF-8 at byte {error.start}") from None


def _malformed() -> RequestError:
    return _refusal("the request is not a valid protobuf message of this method's type")


def _refusal(message: str) -> RequestError:
    return RequestError(grpc.StatusCode.INVALID_ARGUMENT, None, message)
