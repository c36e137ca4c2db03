"""One sequence's conversation with one draft model on one proposer."""

import asyncio
import hashlib
import logging
import time
from collections import deque
from dataclasses import dataclass

from paceline.internal.v1 import draft_pb2 as pb
from paceline_engine.drafting.calibration import Calibration
from paceline_engine.drafting.growth import Limits
from paceline_engine.tree import MAX_TREE_NODES, Tree, depths
from paceline_services.protocol.drafts import EMPTY_PREFIX_HASH, extend_hash
from paceline_verifier.request import Request
from paceline_verifier.sequence import Sequence
from paceline_verifier.speculation.draft import Guess
from paceline_verifier.speculation.remote.link import ProposerLink, overhead_of
from paceline_verifier.speculation.remote.opening import Opening
from paceline_verifier.speculation.remote.validation import BadReply, read_tree
from paceline_verifier.speculation.snapshot import Order

log = logging.getLogger(__name__)

_LOST_AFTER = 2  # times --max-draft-wait
_PREFIXES_KEPT = 8


@dataclass
class Question:
    """A request that expects one reply."""

    length: int
    limits: Limits
    sent_at: float
    answered: asyncio.Future[None]
    late: bool = False


class Session:
    """`tree` always hangs from the sequence's last token. Once `ended`, a session is never used again."""

    works_ahead = True

    def __init__(self, link: ProposerLink, draft: str, sequence: Sequence, opening: Opening) -> None:
        self.link = link
        self._draft = draft
        self._sequence = sequence
        self._opening = opening
        self._number = link.open(self._receive)
        self._sent = 0
        self._prefixes = deque([(0, EMPTY_PREFIX_HASH)], maxlen=_PREFIXES_KEPT)
        self.confirmed = 0  # the longest prefix that the proposer has answered for
        self.skipped = 0  # tokens of the context that the draft was told not to read
        self.question: Question | None = None
        self.tree = Tree()
        self.drafted_ahead = False  # whether `tree` answers `ask_ahead`
        self.ended = False

    def limits_of(self, order: Order) -> Limits:
        return order.limits

    def ask(self, limits: Limits, max_catch_up: int = 0) -> asyncio.Future[None]:
        answered = asyncio.get_running_loop().create_future()
        self.question = Question(len(self._sequence.tokens), limits, time.monotonic(), answered)
        if 0 < max_catch_up < len(self._sequence.tokens) - self.confirmed:
            self.skipped = len(self._sequence.tokens) - max_catch_up
        self._send(pb.TreeRequest(limits=_limits(limits), max_catch_up=max_catch_up))
        return answered

    def ask_ahead(self, limits: Limits, verifying: Tree, seconds: float) -> None:
        tree = pb.DraftTree(tokens=verifying.tokens, parents=verifying.parents)
        self._send(pb.TreeRequest(limits=_limits(limits), ahead=pb.Ahead(verifying=tree, seconds=seconds)))

    def guess(self, calibration: Calibration) -> Guess:
        return Guess(self._draft, self.tree, calibration.chances(self.tree))

    def follow(self, committed: list[int]) -> None:
        self.tree = self.tree.after(committed)

    def give_up_waiting(self) -> None:
        """The reply is still used when it comes, as far as it agrees with what was committed meanwhile."""
        assert self.question
        self.question.late = True
        self.link.metrics.missed_deadlines.inc()
        self.link.health.missed(self.question.sent_at, time.monotonic())

    def end_if_lost(self) -> None:
        if self.question and time.monotonic() - self.question.sent_at >= _LOST_AFTER * self.link.max_wait:
            self.end()

    def end(self) -> None:
        self.ended = True
        self.link.close(self._number)
        self._settle()

    def _send(self, request: pb.TreeRequest) -> None:
        request.session, request.known_length = self._number, self._sent
        (known, prefix_hash), opening = self._prefixes[-1], None
        if not self._sent:
            opening = self._opening
            known, prefix_hash = len(self._sequence.request.prompt), opening.prompt_hash
            request.open.CopyFrom(_options(self._draft, self._sequence.request))
            if self._sequence.request.rejection and self._draft in self.link.translated:
                request.open.temperature = 0  # the target shares no noise, so the likeliest guess is the best
        tokens = self._sequence.tokens[known:]
        request.tokens.extend(tokens)
        self._sent = known + len(tokens)
        self._prefixes.append((self._sent, extend_hash(prefix_hash, tokens)))
        self.link.send(request, opening)

    def _receive(self, reply: pb.TreeReply | None) -> None:
        if reply is None:
            self.end()
            return
        try:
            outcome = self._take(reply)
        except BadReply as error:
            outcome = "invalid"
            log.warning("proposer %s sent a bad draft: %s", self.link.address, error)
            self.link.health.faulted()
            self.end()
        self.link.metrics.draft_replies.labels(outcome).inc()

    def _take(self, reply: pb.TreeReply) -> str:
        """Returns the outcome, as the metrics name it. Raises BadReply."""
        if reply.outcome == pb.TREE_OUTCOME_UNKNOWN_SESSION:
            self.link.health.faulted()
            self.end()
            return "unknown_session"
        if reply.outcome == pb.TREE_OUTCOME_DECLINED:
            self.link.health.declined(time.monotonic())
            self.end()
            return "declined"
        if reply.outcome != pb.TREE_OUTCOME_OK:
            raise BadReply("it has no outcome")
        length = reply.prefix_length
        if self._sent and length < self._prefixes[0][0]:
            return "stale"
        if not length or (length, reply.prefix_hash) not in self._prefixes:
            raise BadReply("it extends a prefix that was never sent")
        question = None if reply.ahead else self.question
        if length < self.confirmed or not (reply.ahead or (question and question.length == length)):
            return "stale"

        limit = question.limits.max_nodes if question else MAX_TREE_NODES
        tree = read_tree(reply.tree, self.link.target.vocabulary_size, limit)
        self._keep(reply, tree, question, self._sequence.tokens[length:])
        backlog = length - max(self.confirmed, self.skipped)
        self.confirmed, self.drafted_ahead = length, reply.ahead
        if not question:
            return "ahead"
        steps, now = 1 + max(depths(tree.parents), default=0), time.monotonic()
        own = self.link.own_seconds(self._draft, steps, max(0, backlog), length - self.skipped)
        overhead = overhead_of(reply, now - question.sent_at, own)
        self.link.health.answered(overhead, now, on_time=not question.late)
        self._settle()
        return "late" if question.late else "on_time"

    def _keep(self, reply: pb.TreeReply, tree: Tree, question: Question | None, since: list[int]) -> None:
        """`since` has the tokens that were committed after the prefix that the tree extends."""
        self.tree = tree.after(since)

    def _settle(self) -> None:
        if self.question:
            self.question.answered.set_result(None)
            self.question = None


def _limits(limits: Limits) -> pb.TreeLimits:
    fields = dict(vars(limits))
    return pb.TreeLimits(dear_value=fields.pop("marginal_value"), **fields)


def _options(draft: str, request: Request) -> pb.SessionOptions:
    """The options that differ between choices, or are quick to build. The Opening has the rest."""
    how = request.sampling
    return pb.SessionOptions(
        draft=draft,
        temperature=how.temperature,
        top_k=how.top_k,
        top_p=how.top_p,
        min_p=how.min_p,
        noise_key=how.key,
        cache_salt=hashlib.sha256(request.cache_salt.encode()).hexdigest(),
        grammar=request.draft_grammar,
        prompt_length=len(request.prompt),
        request_id=request.id,
        traceparent=request.traceparent,
    )
