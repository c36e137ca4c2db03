"""Requests for a gateway's gRPC stub, and ways to read its calls."""

import grpc
import pytest

from paceline.v1 import generation_pb2 as pb

HELLO = pb.GenerateRequest(prompt="hello")
STREAM_HELLO = pb.GenerateStreamRequest(prompt="hello")


async def failure(call):
    with pytest.raises(grpc.aio.AioRpcError) as raised:
        await call
    return raised.value


async def read_all(call):
    return [part async for part in call]
