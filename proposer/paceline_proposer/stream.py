"""One verifier's stream after the handshake: its sessions, and its messages as plain data."""

import asyncio
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from paceline.internal.v1 import draft_pb2 as pb
from paceline_engine.drafting.calibration import CLASSES
from paceline_engine.drafting.goals import AheadGoal, Goal
from paceline_engine.drafting.growth import Limits
from paceline_engine.drafting.rejection import DrawnGoal
from paceline_engine.drafting.session import DraftSession, Options
from paceline_engine.drafting.translation.reader import Reader
from paceline_engine.drafting.translation.session import TranslatedSession
from paceline_engine.grammar.masks import Grammars
from paceline_engine.sampling.processors import LogitsProcessors, Penalties
from paceline_engine.sampling.sampler import Sampling
from paceline_engine.tree import MAX_TREE_NODES, Tree
from paceline_proposer.drafter import Drafter, ScheduledSession
from paceline_proposer.handshake import Terms
from paceline_proposer.metrics import ProposerMetrics
from paceline_services.protocol.drafts import extend_hash
from paceline_services.telemetry.request_records import RequestRecord

_MAX_CHILDREN = 16


@dataclass(frozen=True)
class _Translating:
    """A session that opens once its prompt has been translated."""

    reader: Reader
    slices: Iterator[int]
    requests: list[pb.TreeRequest]  # the one that opens it, and those that have come since


class Stream:
    """Its methods run between steps. Replies wait in `outbox`; a session's newer one replaces its older."""

    def __init__(
        self, terms: Terms, metrics: ProposerMetrics, later: Callable[[Callable[[], None]], None]
    ) -> None:
        """`later` calls a function after the next step."""
        self._terms = terms
        self._metrics = metrics
        self._sessions: dict[int, tuple[Drafter, ScheduledSession]] = {}
        self._records: dict[int, RequestRecord] = {}  # of the sessions that serve a request
        self._translating: dict[int, _Translating] = {}  # in the order of their turns
        self._later = later
        self._slice_is_due = False
        self.outbox: dict[int, pb.TreeReply] = {}
        self.has_replies = asyncio.Event()

    def apply(self, work: pb.Work) -> None:
        for request in work.requests:
            self._take(request)
        for number in work.closed_sessions:
            self._close(number)

    def close(self) -> None:
        for number in [*self._sessions, *self._translating]:
            self._close(number)

    def _take(self, request: pb.TreeRequest) -> None:
        number, given = request.session, request.open
        if request.HasField("open"):
            self._close(number)
        if min(request.tokens, default=0) < 0:
            self._refuse(number)
        elif number in self._translating:
            self._translating[number].requests.append(request)
        elif request.HasField("open") and (translator := self._terms.translators.get(given.draft)):
            reader = Reader(translator, self._terms.drafters[given.draft].runner.max_model_len)
            slices = reader.reading(request.tokens[: given.prompt_length])
            self._translate_slice(number, _Translating(reader, slices, [request]))
        else:
            self._serve(request)

    def _translate_slice(self, number: int, prompt: _Translating) -> None:
        """A long prompt would hold up every session, so the rest of it waits until after a step."""
        if next(prompt.slices, 0):
            self._translating[number] = prompt
        else:
            for request in prompt.requests:
                self._serve(request, prompt.reader)
        if self._translating and not self._slice_is_due:
            self._slice_is_due = True
            self._later(self._next_slice)

    def _next_slice(self) -> None:
        self._slice_is_due = False
        if self._translating:
            number = next(iter(self._translating))
            self._translate_slice(number, self._translating.pop(number))

    def _serve(self, request: pb.TreeRequest, reader: Reader | None = None) -> None:
        try:
            self._request(request, reader)
        except ValueError:
            self._refuse(request.session)

    def _refuse(self, number: int) -> None:
        self._close(number)
        self._reply(pb.TreeReply(session=number, outcome=pb.TREE_OUTCOME_DECLINED))

    def _request(self, request: pb.TreeRequest, reader: Reader | None) -> None:
        number, goal = request.session, _goal(request)
        if request.HasField("open"):
            self._open(number, request, reader)
        _, scheduled = self._sessions.get(number, (None, None))
        if (
            scheduled
            and scheduled.session.known_length == request.known_length
            and request.known_length + len(request.tokens)
        ):
            tokens = list(request.tokens)
            scheduled.prefix_hash = extend_hash(scheduled.prefix_hash, tokens)
            scheduled.session.advance(tokens, goal)
        else:
            self._close(number)
            self._reply(pb.TreeReply(session=number, outcome=pb.TREE_OUTCOME_UNKNOWN_SESSION))

    def _open(self, number: int, request: pb.TreeRequest, reader: Reader | None) -> None:
        drafter = self._terms.drafters.get(request.open.draft)
        if not drafter:
            raise ValueError("the draft is not on offer")
        session = self._new_session(drafter, request, reader)
        scheduled = ScheduledSession(
            session, self, partial(self._deliver, number), partial(self._declined, number)
        )
        drafter.sessions[scheduled] = None
        self._sessions[number] = drafter, scheduled
        if request.open.request_id:
            record = self._records[number] = RequestRecord(
                "draft", request.open.request_id, request.open.traceparent
            )
            record.fields |= {"model": drafter.name, "trees": 0}

    def _new_session(self, drafter: Drafter, request: pb.TreeRequest, reader: Reader | None) -> DraftSession:
        given, size = request.open, self._terms.vocabulary_size
        if not reader:
            return drafter.new_session(_options(request, drafter.grammars), size)
        # A grammar describes bytes, so it holds for the draft too, unless it names the target's token ids.
        options = _options(request, None if "<[" in given.grammar else drafter.grammars)
        return TranslatedSession(drafter.runner, drafter.allocator, options, size, reader, given.end_tokens)

    def _close(self, number: int) -> None:
        self._translating.pop(number, None)
        if number in self._sessions:
            drafter, scheduled = self._sessions.pop(number)
            drafter.close(scheduled)
            self._end_record(number, "OK")

    def _end_record(self, number: int, code: str) -> None:
        if record := self._records.pop(number, None):
            record.fields["code"] = code
            record.end()

    def _deliver(self, number: int) -> None:
        drafter, scheduled = self._sessions[number]
        session = scheduled.session
        assert session.goal
        tree, distributions = session.proposal()
        self._metrics.trees.labels(drafter.name).inc()
        if record := self._records.get(number):
            record.fields["trees"] = int(record.fields["trees"]) + 1
        self._reply(
            pb.TreeReply(
                session=number,
                outcome=pb.TREE_OUTCOME_OK,
                prefix_length=session.known_length,
                prefix_hash=scheduled.prefix_hash,
                tree=pb.DraftTree(tokens=tree.tokens, parents=tree.parents, probabilities=tree.probabilities),
                ahead=not session.goal.awaited,
                compute_seconds=session.goal.compute_seconds,
                distributions=[
                    pb.Distribution(tokens=row.tokens, weights=row.weights) for row in distributions
                ],
            )
        )

    def _declined(self, number: int) -> None:
        del self._sessions[number]
        self._end_record(number, "DECLINED")
        self._reply(pb.TreeReply(session=number, outcome=pb.TREE_OUTCOME_DECLINED))

    def _reply(self, reply: pb.TreeReply) -> None:
        self.outbox[reply.session] = reply
        self.has_replies.set()


def _options(request: pb.TreeRequest, grammars: Grammars | None) -> Options:
    given, asked = request.open, request.open.penalties
    penalties = Penalties(
        asked.repetition_penalty or 1.0,
        asked.presence_penalty,
        asked.frequency_penalty,
        dict(asked.logit_bias),
        asked.min_tokens,
    )
    in_range = 0 <= given.temperature < math.inf and 0 < given.top_p <= 1 and 0 <= given.min_p <= 1
    if not in_range or min([0, *given.end_tokens, *asked.logit_bias]) < 0:
        raise ValueError("the session's options are out of range")
    # Sessions under one salt share a worker: if one of them kills it, the others only guess less well.
    grammar = grammars.open(given.grammar, given.cache_salt) if grammars and given.grammar else None
    return Options(
        Sampling(given.temperature, given.top_k, given.top_p, given.noise_key, given.min_p),
        LogitsProcessors(penalties, request.tokens[: given.prompt_length], given.end_tokens, grammar),
        given.prompt_length,
        given.cache_salt,
    )


def _goal(request: pb.TreeRequest) -> Goal:
    given = request.limits
    if len(given.calibration) not in (0, CLASSES) or not all(
        0 <= chance <= 1 for chance in given.calibration
    ):
        given.ClearField("calibration")  # of a release with other classes; the draft's probabilities are used
    level = nodes = 1
    for children in given.branching:
        level *= children
        nodes += level
        if not children or nodes > MAX_TREE_NODES:
            raise ValueError("the tree's shape is out of range")
    limits = Limits(
        max_depth=min(given.max_depth, MAX_TREE_NODES),
        max_nodes=min(given.max_nodes, MAX_TREE_NODES),
        max_children=min(given.max_children, _MAX_CHILDREN),
        min_value=given.min_value,
        min_gain=given.min_gain,
        calibration=tuple(given.calibration),
        branching=tuple(given.branching),
        cheap_nodes=given.cheap_nodes,
        marginal_value=given.dear_value,
    )
    if not request.HasField("ahead"):
        return (DrawnGoal if limits.branching else Goal)(limits, request.max_catch_up)
    verifying = request.ahead.verifying
    if len(verifying.tokens) != len(verifying.parents):
        raise ValueError("the tree's lists differ in length")
    tree = Tree(tuple(verifying.tokens), tuple(verifying.parents))
    deadline = time.monotonic() + request.ahead.seconds
    return AheadGoal(limits, request.max_catch_up, verifying=tree, deadline=deadline)
