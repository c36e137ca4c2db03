"""The gateway's channel to one verifier, and what it last heard on it."""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

import grpc

from paceline.internal.v1 import verifier_pb2, verifier_pb2_grpc
from paceline.v1 import generation_pb2 as pb
from paceline_gateway.routing import Replica

logger = logging.getLogger(__name__)

# Generous: a verifier that is merely busy must not be taken out of service.
_STATUS_TIMEOUT = 5.0


class VerifierLink:
    def __init__(self, address: str, channel: grpc.aio.Channel) -> None:
        self.address = address
        self.status = pb.VerifierStatus(address=address, detail="connecting")
        self._channel = channel
        self.stub = verifier_pb2_grpc.VerifierServiceStub(self._channel)
        self._open_calls = 0
        self._idle = asyncio.Event()
        self._idle.set()
        # Other gateways' requests are known only from polls; our own are counted as they happen.
        self._foreign_load = 0
        self._last_used = 0.0

    def replica(self) -> Replica:
        return Replica(
            address=self.address,
            model=self.status.model,
            ready=self.status.ready,
            load=self._foreign_load + self._open_calls,
            last_used=self._last_used,
        )

    @contextmanager
    def in_use(self) -> Iterator[None]:
        self._open_calls += 1
        self._last_used = time.monotonic()
        self._idle.clear()
        try:
            yield
        finally:
            self._open_calls -= 1
            if not self._open_calls:
                self._idle.set()

    async def refresh(self) -> None:
        """Ask the verifier for its status. One that does not answer is not ready."""
        try:
            reply = await self.stub.GetStatus(verifier_pb2.GetStatusRequest(), timeout=_STATUS_TIMEOUT)
            status = reply.status
        except grpc.aio.AioRpcError as error:
            status = pb.VerifierStatus(model=self.status.model, detail=_why_silent(error))
        status.address = self.address
        if status.ready and not self.status.ready:
            logger.info("verifier %s is ready with %s", self.address, status.model)
        elif self.status.ready and not status.ready:
            logger.warning("verifier %s is not ready: %s", self.address, status.detail)
        self.status = status
        self._foreign_load = max(0, status.running_requests + status.waiting_requests - self._open_calls)

    async def close(self) -> None:
        """Let open calls finish first: a draining verifier leaves DNS before its streams end."""
        try:
            await self._idle.wait()
        finally:
            await self._channel.close(grace=_STATUS_TIMEOUT)


def _why_silent(error: grpc.aio.AioRpcError) -> str:
    match error.code():
        case grpc.StatusCode.UNIMPLEMENTED:
            return "the server at this address is not a Paceline verifier"
        case grpc.StatusCode.DEADLINE_EXCEEDED:
            return f"no answer within {_STATUS_TIMEOUT:g} s"
        case _:
            return f"unreachable: {error.details()}"
