"""The stream to one proposer: connecting, reading, writing and probing."""

import asyncio
import itertools
import logging
import time
from collections.abc import Callable
from contextlib import suppress

import grpc

from paceline.internal.v1 import draft_pb2 as pb
from paceline.internal.v1 import draft_pb2_grpc
from paceline.v1 import generation_pb2 as public
from paceline_engine.cost import StepCost
from paceline_services.network.placement import compete
from paceline_services.protocol.drafts import name_clashes
from paceline_verifier.metrics import VerifierMetrics
from paceline_verifier.speculation.remote.handshake import Call, Refused, Target, shake_hands
from paceline_verifier.speculation.remote.health import LinkHealth
from paceline_verifier.speculation.remote.opening import Opening
from paceline_verifier.speculation.remote.validation import plausible_seconds, read_cost

log = logging.getLogger(__name__)

_HANDSHAKE_SECONDS = 30.0
_RETRY_SECONDS, _RETRY_REFUSED_SECONDS = 0.25, 5.0
_LARGE_MESSAGE_BYTES = 4 << 20
_OPENINGS_BYTES = 256 << 10  # a message takes no further session's opening once it has this much of them
_SILENT_ATTEMPTS = 240  # about a minute: a proposer that starts with us may take that long to load

# Called with each of a session's replies, and with None when the stream ends.
Listener = Callable[[pb.TreeReply | None], None]


class ProposerLink:
    def __init__(self, address: str, target: Target, max_wait: float, metrics: VerifierMetrics) -> None:
        self.address = address
        self.target = target
        self.max_wait = max_wait
        self.metrics = metrics
        self.status = public.ProposerStatus(address=address, state=public.PROPOSER_STATE_CONNECTING)
        self.costs: dict[str, StepCost] = {}  # of the drafts that can be used now
        self.context_lengths: dict[str, int] = {}
        self.translated: frozenset[str] = frozenset()  # the drafts that have another tokenizer
        self.competes = False  # for this verifier's cores
        self.heard = False  # whether a handshake has ever ended, either way
        self.health = LinkHealth(time.monotonic())
        self._foreign_sessions = 0
        self._numbers = itertools.count(1)
        self._listeners: dict[int, Listener] = {}
        self._work = pb.Work()
        # The sessions that the proposer has yet to hear of, with their requests so far.
        self._unopened: dict[int, tuple[Opening, list[pb.TreeRequest]]] = {}
        self._has_work = asyncio.Event()

    def report(self) -> public.ProposerStatus:
        status = public.ProposerStatus()
        status.CopyFrom(self.status)
        if self.costs and not self.health.responsive:
            status.detail = "set aside for now: its drafts come late or are malformed"
        return status

    @property
    def load(self) -> int:
        return self._foreign_sessions + len(self._listeners)

    def open(self, listener: Listener) -> int:
        number = next(self._numbers)
        self._listeners[number] = listener
        return number

    def send(self, request: pb.TreeRequest, opening: Opening | None = None) -> None:
        """`opening` is the rest of a session's first request."""
        if opening:
            self._unopened[request.session] = opening, [request]
        elif request.session in self._unopened:
            self._unopened[request.session][1].append(request)
        else:
            self._work.requests.append(request)
        self._has_work.set()

    def close(self, number: int) -> None:
        if self._listeners.pop(number, None) and not self._unopened.pop(number, None):
            self._work.closed_sessions.append(number)
            self._has_work.set()

    def window(self, draft: str, tokens: int) -> int:
        """How many of a context's last tokens the draft can attend to."""
        return min(tokens, self.context_lengths.get(draft) or tokens)

    def own_seconds(self, draft: str, steps: int, backlog: int, context: int) -> float:
        """The most that such work should take at the proposer's reported costs, beside our other sessions."""
        sessions = len(self._listeners)
        cost = self.costs[draft].at([self.window(draft, context)] * sessions)
        return (
            steps * cost.seconds(max(2 * sessions, cost.free_rows))
            + 2 * backlog * sessions * cost.row_seconds
        )

    async def run(self, channel: grpc.aio.Channel) -> None:
        stub = draft_pb2_grpc.ProposerServiceStub(channel)
        for attempt in itertools.count(1):
            state, detail = await self._attempt(stub.Draft())
            refused = state == public.PROPOSER_STATE_REFUSED
            if refused:
                self.metrics.handshakes.labels("refused").inc()
            if refused and detail != self.status.detail:
                log.error("serving without proposer %s (FAILED_PRECONDITION): %s", self.address, detail)
            elif self.status.state == public.PROPOSER_STATE_READY:
                log.warning("lost proposer %s: %s", self.address, detail)
            elif attempt == _SILENT_ATTEMPTS and not self.heard:
                log.warning("proposer %s has not answered yet: %s", self.address, detail)
            self.heard |= refused
            self.status = public.ProposerStatus(address=self.address, state=state, detail=detail)
            await asyncio.sleep(_RETRY_REFUSED_SECONDS if refused else _RETRY_SECONDS)

    async def _attempt(self, call: Call) -> tuple["public.ProposerState.ValueType", str]:
        try:
            await self._converse(call)
            return public.PROPOSER_STATE_UNREACHABLE, "it ended the stream"
        except Refused as error:
            return public.PROPOSER_STATE_REFUSED, str(error)
        except TimeoutError:
            return public.PROPOSER_STATE_UNREACHABLE, f"no handshake within {_HANDSHAKE_SECONDS:g} s"
        except (grpc.aio.AioRpcError, asyncio.InvalidStateError):  # the latter: a write to an ended call
            code, detail = await call.code(), await call.details()
            if code == grpc.StatusCode.UNIMPLEMENTED:
                return public.PROPOSER_STATE_REFUSED, "the server at this address is not a Paceline proposer"
            refused = code == grpc.StatusCode.FAILED_PRECONDITION
            return public.PROPOSER_STATE_REFUSED if refused else public.PROPOSER_STATE_UNREACHABLE, detail
        finally:
            call.cancel()
            self.costs = {}
            listeners, self._listeners, self._work = self._listeners, {}, pb.Work()
            self._unopened.clear()
            for listener in listeners.values():
                listener(None)

    async def _converse(self, call: Call) -> None:
        async with asyncio.timeout(_HANDSHAKE_SECONDS):
            offer, agreement = await shake_hands(call, self.target)
        wanted = self.target.wanted_drafts
        agreed = [name for name in agreement.drafts if not wanted or name in wanted]
        clashes = name_clashes(agreed, self.target.own_sources)
        if not (drafts := [name for name in agreed if name not in self.target.own_sources]):
            raise Refused("; ".join(clashes) or "the proposer agreed to none of the wanted drafts")
        agreement.warnings.extend(clashes)
        self.metrics.handshakes.labels("accepted").inc()
        self.competes = compete(self.target.placement, offer.placement)
        self.context_lengths = {draft.name: draft.context_length for draft in offer.drafts}
        self.translated = frozenset(agreement.translated)
        self.heard, self.health = True, LinkHealth(time.monotonic())
        self._note_load(agreement.load, drafts)
        self.status = public.ProposerStatus(
            address=self.address,
            state=public.PROPOSER_STATE_READY,
            drafts=drafts,
            translated_drafts=[name for name in drafts if name in self.translated],
            detail="\n".join(agreement.warnings),
        )
        names = (f"{name} (translated)" if name in self.translated else name for name in drafts)
        log.info("proposer %s drafts with %s", self.address, ", ".join(names))
        for warning in agreement.warnings:
            log.warning("proposer %s: %s", self.address, warning)

        helpers = [asyncio.create_task(self._write(call)), asyncio.create_task(self._probe_forever())]
        try:
            while isinstance(message := await call.read(), pb.DraftResponse):
                self._note_load(message.results.load, drafts)
                for reply in message.results.replies:
                    if listener := self._listeners.get(reply.session):
                        listener(reply)
        finally:
            for helper in helpers:
                helper.cancel()
            await asyncio.gather(*helpers, return_exceptions=True)

    def _note_load(self, load: pb.Load, drafts: list[str]) -> None:
        self._foreign_sessions = max(0, load.sessions - len(self._listeners))
        self.costs = {name: read_cost(load.costs[name]) for name in drafts}

    async def _write(self, call: Call) -> None:
        while True:
            await self._has_work.wait()
            self._has_work.clear()
            work = self._take_work()
            while work.ByteSize() > _LARGE_MESSAGE_BYTES and len(work.requests) > 1:
                await call.write(pb.DraftRequest(work=pb.Work(requests=[work.requests.pop(0)])))
            await call.write(pb.DraftRequest(work=work))

    def _take_work(self) -> pb.Work:
        """Long prompts go out a few at a time, so that the open sessions do not wait behind all of them."""
        work, self._work, size = self._work, pb.Work(), 0
        while self._unopened and size < _OPENINGS_BYTES:
            opening, (first, *later) = self._unopened.pop(next(iter(self._unopened)))
            request = work.requests.add()
            request.MergeFromString(opening.message)
            request.MergeFrom(first)
            work.requests.extend(later)
            size += len(opening.message) + first.ByteSize()
        if self._unopened:
            self._has_work.set()
        return work

    async def _probe_forever(self) -> None:
        """Measures a proposer that no request is waiting for, so that no request pays for finding out."""
        responsive = True
        while True:
            await asyncio.sleep(self.health.probe_pause)
            if responsive and not self.health.responsive:
                log.warning(
                    "proposer %s is late or sends bad drafts; decoding goes on without it", self.address
                )
            if self.health.needs_probe:
                self.health.probed(await self._probe(), time.monotonic())
            responsive = self.health.responsive

    async def _probe(self) -> float | None:
        """The overhead of one small request, or None if it fails."""
        replies: asyncio.Queue[pb.TreeReply | None] = asyncio.Queue()
        number, start = self.open(replies.put_nowait), time.monotonic()
        options = pb.SessionOptions(draft=next(iter(self.costs)), top_p=1)
        limits = pb.TreeLimits(max_depth=1, max_nodes=1, max_children=1)
        self.send(pb.TreeRequest(session=number, open=options, tokens=[0], limits=limits))
        try:
            with suppress(TimeoutError):
                reply = await asyncio.wait_for(replies.get(), self.max_wait)
                if reply and reply.outcome == pb.TREE_OUTCOME_OK:
                    return overhead_of(
                        reply, time.monotonic() - start, self.own_seconds(options.draft, 1, 0, 1)
                    )
            return None
        finally:
            self.close(number)


def overhead_of(reply: pb.TreeReply, seconds: float, own_seconds: float) -> float:
    """For a reply that took `seconds`. Compute time past `own_seconds` went to others, so it counts."""
    return max(0.0, seconds - min(plausible_seconds(reply.compute_seconds), own_seconds))
