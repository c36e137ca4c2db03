"""The gateway's channel to one verifier, and that verifier's latest status."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Iterator
from contextlib import ExitStack, contextmanager
from typing import TypeVar

import grpc

from paceline.internal.v1 import verifier_pb2, verifier_pb2_grpc
from paceline.v1 import generation_pb2 as pb
from paceline_gateway.fleet.routing import Replica
from paceline_services.serving.tally import Tally

logger = logging.getLogger(__name__)

C = TypeVar("C", bound=grpc.aio.Call)

_HEARTBEAT_SHARE = 0.4  # the heartbeat interval, as a fraction of the timeout
# The most calls that may await the verifier's first reply. gRPC has one event queue per process, so a larger
# burst would delay health checks and status polls on both sides. The per-tenant limit keeps one tenant's
# burst from blocking the others.
_MAX_UNACKNOWLEDGED, _MAX_UNACKNOWLEDGED_PER_TENANT = 16, 8


class VerifierLink:
    """Its calls fail with AioRpcError: UNAVAILABLE, if the verifier is silent for `timeout` seconds."""

    def __init__(self, address: str, channel: grpc.aio.Channel, timeout: float) -> None:
        self.address = address
        self.status = pb.VerifierStatus(address=address, detail="connecting")
        self.instance = ""
        self.capacity = self._request_version = 0
        self.recoveries = 0
        # A status poll after a broken call. While it runs, the verifier gets no new request.
        self.rechecking: asyncio.Task[None] | None = None
        self._channel = channel
        self._stub = verifier_pb2_grpc.VerifierServiceStub(channel)
        self._timeout = timeout
        self._silence = f"no answer within {timeout:g} s (--verifier-timeout)"
        self._heartbeats = 0
        self._closing = False
        self._calls: set[grpc.aio.Call] = set()
        self._requests = Tally()
        # By tenant, the generations that have had no token yet.
        self._unanswered: defaultdict[str, Tally] = defaultdict(Tally)
        self._window = asyncio.Semaphore(_MAX_UNACKNOWLEDGED)
        self._tenant_windows: defaultdict[str, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(_MAX_UNACKNOWLEDGED_PER_TENANT)
        )
        # Other gateways' requests are known only from polls; our own are counted as they happen.
        self._other_gateways_load = 0
        self._last_used = 0.0

    def replica(self) -> Replica:
        return Replica(
            address=self.address,
            model=self.status.model,
            ready=self.status.ready and not self.rechecking,
            load=self._other_gateways_load + self._requests.count,
            last_used=self._last_used,
            fingerprint=self.status.fingerprint,
            instance=self.instance,
            recoveries=self.recoveries,
            aliases=tuple(self.status.aliases),
            request_version=self._request_version,
        )

    def full_for(self, tenant: str) -> bool:
        """Whether the tenant's calls still awaiting a token fill the verifier. Asking is slow in a burst."""
        return 0 < self.capacity <= self._unanswered[tenant].count

    async def generate(
        self, request: verifier_pb2.GenerateRequest, seconds_left: float | None
    ) -> AsyncGenerator[verifier_pb2.GenerateResponse, None]:
        """Closing the generator cancels the call, which frees the request."""
        request.heartbeat_seconds = self._timeout * _HEARTBEAT_SHARE
        with self._in_use(), ExitStack() as unanswered, ExitStack() as unacknowledged:
            unanswered.enter_context(self._unanswered[request.tenant].hold())
            for window in (self._tenant_windows[request.tenant], self._window):
                await window.acquire()
                unacknowledged.callback(window.release)
            if not self.status.ready:  # it was lost during the wait
                raise _unavailable(self.status.detail)
            with self._open(self._stub.Generate(request, timeout=seconds_left)) as call:
                async for reply in call:
                    unacknowledged.close()
                    # Only heartbeats prove liveness: a slow client may read buffered tokens after a freeze.
                    if reply.HasField("response"):
                        unanswered.close()
                    else:
                        self._heartbeats += 1
                    yield reply

    async def tokenize(
        self, request: verifier_pb2.TokenizeRequest, seconds_left: float | None
    ) -> pb.TokenizeResponse:
        with self._in_use(), self._open(self._stub.Tokenize(request, timeout=seconds_left)) as call:
            return (await call).response

    async def detokenize(
        self, request: verifier_pb2.DetokenizeRequest, seconds_left: float | None
    ) -> pb.DetokenizeResponse:
        with self._in_use(), self._open(self._stub.Detokenize(request, timeout=seconds_left)) as call:
            return (await call).response

    async def refresh(self) -> None:
        """Ask the verifier for its status. One that does not answer is not ready."""
        heartbeats = self._heartbeats
        try:
            reply = await self._stub.GetStatus(verifier_pb2.GetStatusRequest(), timeout=self._timeout)
            status, self.instance, self.capacity = reply.status, reply.instance, reply.places
            self._request_version = reply.request_version
        except grpc.aio.AioRpcError as error:
            status = pb.VerifierStatus(
                model=self.status.model, aliases=self.status.aliases, detail=f"unreachable: {error.details()}"
            )
            if error.code() is grpc.StatusCode.UNIMPLEMENTED:
                status.detail = "the server at this address is not a Paceline verifier"
            elif error.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
                if self._heartbeats > heartbeats:  # it is busy, and the poll is queued behind requests
                    return
                status.detail = self._silence
                for call in list(self._calls):
                    call.cancel()
        status.address = self.address
        if status.ready and not self.status.ready:
            self.recoveries += 1
            logger.info("verifier %s is ready with %s", self.address, status.model)
        elif self.status.ready and not status.ready:
            logger.warning("verifier %s is not ready: %s", self.address, status.detail)
        self.status = status
        self._other_gateways_load = max(
            0, status.running_requests + status.waiting_requests - self._requests.count
        )

    def recheck(self, cause: str) -> None:
        """Polls the verifier at once after a call broke off, and routes nothing to it meanwhile."""

        async def check() -> None:
            try:
                await self.refresh()
            finally:
                self.rechecking = None

        if not (self.rechecking or self._closing):
            if self.status.ready:
                logger.warning("lost a call to verifier %s: %s", self.address, cause)
            self.rechecking = asyncio.create_task(check())

    async def close(self) -> None:
        """Let open calls finish first: a draining verifier leaves DNS before its streams end."""
        self._closing = True
        try:
            while self._requests.count:
                await self.refresh()  # cancels the calls if the verifier has frozen
                await self._requests.wait_idle(self._timeout * _HEARTBEAT_SHARE)
        finally:
            await self._channel.close(grace=self._timeout)

    @contextmanager
    def _in_use(self) -> Iterator[None]:
        self._last_used = time.monotonic()
        with self._requests.hold():
            yield

    @contextmanager
    def _open(self, call: C) -> Iterator[C]:
        self._calls.add(call)
        try:
            yield call
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if task is None or task.cancelling():
                raise
            # `refresh` cancelled the call because the verifier is silent. The task itself was not cancelled.
            raise _unavailable(self._silence) from None
        finally:
            call.cancel()
            self._calls.remove(call)


def _unavailable(cause: str) -> grpc.aio.AioRpcError:
    return grpc.aio.AioRpcError(grpc.StatusCode.UNAVAILABLE, grpc.aio.Metadata(), grpc.aio.Metadata(), cause)
