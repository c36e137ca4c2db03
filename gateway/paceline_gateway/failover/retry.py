"""Retries a request on other verifiers, until one finishes it or none is left."""

import asyncio
import logging
import random
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

import grpc

from paceline.v1 import generation_pb2 as pb
from paceline_gateway.failover.progress import Progress
from paceline_gateway.failover.suspects import REMEMBERED_SECONDS, Content, Record, Suspects
from paceline_gateway.fleet.link import VerifierLink
from paceline_gateway.fleet.registry import Fleet
from paceline_gateway.fleet.routing import Replica, choose_replica
from paceline_gateway.metrics import GatewayMetrics
from paceline_services.errors import RequestError, internal, read_error, unavailable, verifier_full
from paceline_services.protocol.versions import REQUEST_VERSION

logger = logging.getLogger(__name__)

T = TypeVar("T")

_LOST = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)
_PAUSE_SECONDS = 0.25, 0.75  # jittered, so that a lost verifier's streams do not all retry at once


@dataclass(kw_only=True)
class RetryState:
    """What the retry loop knows about one request."""

    request_id: str
    model: str
    prefix: bytes = b""
    newer_field: str = ""  # one that a verifier of the first release would ignore
    # As the client sent it. Both are None for a call that generates nothing.
    request: pb.GenerateStreamRequest | None = None
    progress: Progress | None = None
    # Reset whenever the request makes progress. `tried`: the (address, instance) pairs that failed it.
    # `full`: refusals by address. `lost_instances`: verifiers lost while running it, before a new token.
    tried: set[tuple[str, str]] = field(default_factory=set)
    full: dict[str, RequestError] = field(default_factory=dict)
    lost_instances: set[str] = field(default_factory=set)
    # Of `tried`, those that failed it once, with their count of recoveries then. If the same instance
    # recovers, it was only unreachable, and gets a second try.
    excused: dict[tuple[str, str], int] = field(default_factory=dict)
    waiting_since: float | None = None
    last_failure: str = ""

    def may_try(self, replica: Replica) -> bool:
        key = replica.address, replica.instance
        if self.newer_field and replica.request_version < REQUEST_VERSION:
            return False
        return key not in self.tried or self.excused.get(key, replica.recoveries) < replica.recoveries

    @cached_property
    def content(self) -> Content | None:
        return Content(self.request) if self.request else None


class Failover:
    def __init__(self, fleet: Fleet, metrics: GatewayMetrics, resume_wait: float) -> None:
        self._fleet = fleet
        self._metrics = metrics
        self._resume_wait = resume_wait
        self._suspects = Suspects()

    async def run(self, state: RetryState, attempt: Callable[[VerifierLink], Awaitable[T]]) -> T:
        """Calls `attempt` until it succeeds. Raises RequestError for a bad request or no usable verifier."""
        while True:
            link = await self._next_link(state)
            if (progress := state.progress) and link.full_for(progress.tenant) and not progress.was_admitted:
                state.full[link.address] = verifier_full(link.capacity)
                continue
            if state.last_failure:
                self._metrics.retries.labels(state.model).inc()
            instance = link.instance
            try:
                return await attempt(link)
            except grpc.aio.AioRpcError as failure:
                error = read_error(failure)
                if not self._note_failure(state, link, instance, error):
                    raise error from failure
            finally:
                content, progress = state.content, state.progress
                if content and progress and (progress.advanced or progress.complete):
                    self._suspects.clear(content)

    async def _next_link(self, state: RetryState) -> VerifierLink:
        rechecked = False
        while True:
            ready = self._ready(state.model)
            suspected = self._is_suspected(state, ready)
            replica = _choose(state, ready)
            if replica and not (suspected and len(ready) == 1):
                return self._fleet.link(replica.address)
            if not rechecked:
                await self._fleet.wait_for_rechecks()
                rechecked = True
                continue
            # Wait up to --resume-wait if the request is a suspect kept from the last verifier, or was already
            # admitted once and the others are full. In any other case, fail at once.
            was_admitted = state.progress and state.progress.was_admitted
            state.waiting_since = state.waiting_since or time.monotonic()
            may_wait = time.monotonic() - state.waiting_since < self._resume_wait
            if not (may_wait and (replica or (was_admitted and state.full))):
                raise _refusal(state, ready, last_verifier_withheld=replica is not None)
            await asyncio.sleep(random.uniform(*_PAUSE_SECONDS))
            state.full.clear()
            rechecked = False

    def _is_suspected(self, state: RetryState, ready: list[Replica]) -> bool:
        """Whether to keep the request from the last ready verifier. Raises RequestError after 2 crashes."""
        serving = {each.instance for each in ready}
        record = self._suspects.record(state.content) if state.content else Record()
        # An instance that is serving again did not crash: it was only unreachable.
        if len(crashed := record.lost - serving) > 1:
            message = (
                "two verifiers were lost while they worked on this request, so it is suspected of crashing "
                f"them; this gateway refuses it for {REMEMBERED_SECONDS // 60} minutes"
            )
            raise internal(message)
        # A client's own retry is still a suspect, unless the crashed verifier was the only one: a fleet of
        # one has only a last verifier, so it could never serve the retry.
        return bool(state.lost_instances - serving or (crashed and record.others_were_ready))

    def _ready(self, model: str) -> list[Replica]:
        return [each for each in self._fleet.replicas() if each.ready and each.model == model]

    def _note_failure(
        self, state: RetryState, link: VerifierLink, instance: str, error: RequestError
    ) -> bool:
        """Records a failed attempt, and returns whether to retry."""
        # A graceful refusal (full, draining) carries `retry_after`. A crash or a stall does not.
        graceful = error.retry_after is not None
        if error.status is grpc.StatusCode.RESOURCE_EXHAUSTED and graceful:
            state.full[link.address] = error
            return True
        if error.status not in _LOST:
            return False
        state.last_failure = error.message
        content, progress = state.content, state.progress
        if not graceful:
            link.recheck(error.message)
        state.excused.pop(key := (link.address, instance), None)
        if progress and progress.advanced:
            state.tried, state.full, state.lost_instances, state.waiting_since = set(), {}, set(), None
            if not graceful:  # perhaps only the connection broke, so this verifier stays eligible
                return True
        elif content and progress and progress.being_processed and not graceful:
            logger.warning("request %s may have brought down verifier %s", state.request_id, link.address)
            self._metrics.suspects.labels(state.model).inc()
            others_were_ready = any(each.instance != instance for each in self._ready(state.model))
            self._suspects.blame(content, instance, others_were_ready=others_were_ready)
            state.lost_instances.add(instance)
        if key not in state.tried:
            state.excused[key] = link.recoveries
        state.tried.add(key)
        return True


def _choose(state: RetryState, ready: list[Replica]) -> Replica | None:
    usable = [each for each in ready if state.may_try(each)]
    if progress := state.progress:
        alike = [each for each in usable if progress.continues_on(each.fingerprint)]
        usable = alike or (usable if progress.can_start_over else [])
    return choose_replica(state.model, usable, state.full, state.prefix)


def _refusal(state: RetryState, ready: list[Replica], *, last_verifier_withheld: bool) -> RequestError:
    model, progress = state.model, state.progress
    if state.newer_field and ready and all(each.request_version < REQUEST_VERSION for each in ready):
        problem = f"needs a newer verifier than those that serve {model}: upgrade them"
        return RequestError(
            grpc.StatusCode.FAILED_PRECONDITION, state.newer_field, f"{state.newer_field} {problem}"
        )
    if last_verifier_withheld:
        problem = (
            f"a verifier was lost while it worked on this request, so the last one of {model} is spared it"
        )
    elif state.full:
        return next(iter(state.full.values()))
    elif progress and not progress.can_start_over:
        problem = f"the verifier was lost mid-answer, and no other verifier of {model} "
        problem += "can continue its computation" if ready else "is ready"
    elif ready:
        problem = f"each ready verifier of {model} has already failed this request"
    else:
        problem = f"no verifier of {model} is ready"
    cause = f" (the last one tried said: {state.last_failure})" if state.last_failure else ""
    return unavailable(f"{problem}{cause}; `paceline status` says why")
