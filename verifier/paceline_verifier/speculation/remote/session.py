"""One sequence's conversation with one draft model on one proposer."""

import asyncio
import hashlib
import logging
import time
from collections import deque
from dataclasses import dataclass

from paceline.internal.v1 import draft_pb2 as pb
from paceline_engine.tree import Distribution, Tree, depths
from paceline_services.protocol.drafts import EMPTY_PREFIX_HASH, MAX_TREE_NODES, extend_hash
from paceline_verifier.metrics import VerifierMetrics
from paceline_verifier.request import Request
from paceline_verifier.sequence import Sequence
from paceline_verifier.speculation.remote.link import ProposerLink
from paceline_verifier.speculation.remote.opening import Opening
from paceline_verifier.speculation.remote.validation import BadReply, read_distributions, read_tree

log = logging.getLogger(__name__)

_FULL_SECONDS = 1.0
_PREFIXES_KEPT = 8


@dataclass
class Question:
    """A request that expects one reply."""

    length: int
    limits: pb.TreeLimits
    sent_at: float
    answered: asyncio.Future[None]
    late: bool = False


class Session:
    """`tree` always hangs from the sequence's last token. Once `ended`, a session is never used again."""

    def __init__(
        self,
        link: ProposerLink,
        draft: str,
        sequence: Sequence,
        vocabulary_size: int,
        metrics: VerifierMetrics,
    ) -> None:
        self.link = link
        self._draft = draft
        self._sequence = sequence
        self._vocabulary_size = vocabulary_size
        self._metrics = metrics
        self._number = link.open(self._receive)
        self._sent = 0
        self._prefixes = deque([(0, EMPTY_PREFIX_HASH)], maxlen=_PREFIXES_KEPT)
        self.confirmed = 0  # the longest prefix that the proposer has answered for
        self.skipped = 0  # tokens of the context that the draft was told not to read
        self.question: Question | None = None
        self.tree = Tree()
        self.drawn_from: list[Distribution] = []
        self.drafted_ahead = False  # whether `tree` came unasked
        self.ended = False

    def ask(self, limits: pb.TreeLimits, max_catch_up: int = 0) -> None:
        answered = asyncio.get_running_loop().create_future()
        self.question = Question(len(self._sequence.tokens), limits, time.monotonic(), answered)
        if 0 < max_catch_up < len(self._sequence.tokens) - self.confirmed:
            self.skipped = len(self._sequence.tokens) - max_catch_up
        self._send(pb.TreeRequest(limits=limits, max_catch_up=max_catch_up))

    def ask_ahead(self, limits: pb.TreeLimits, verifying: Tree, seconds: float) -> None:
        tree = pb.DraftTree(tokens=verifying.tokens, parents=verifying.parents)
        self._send(pb.TreeRequest(limits=limits, ahead=pb.Ahead(verifying=tree, seconds=seconds)))

    def follow(self, committed: list[int]) -> None:
        self.tree = Tree() if self.drawn_from else self.tree.after(committed)
        self.drawn_from = []

    def end(self) -> None:
        self.ended = True
        self.link.close(self._number)
        self._settle()

    def _send(self, request: pb.TreeRequest) -> None:
        request.session, request.known_length = self._number, self._sent
        (known, prefix_hash), opening = self._prefixes[-1], None
        if not self._sent:
            choice = self._sequence.request
            opening = choice.opening or Opening(choice.prompt, choice.penalties, choice.end_tokens)
            known, prefix_hash = len(choice.prompt), opening.prompt_hash
            request.open.CopyFrom(_options(self._draft, choice))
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
            self.link.missed()
            self.end()
        self._metrics.draft_replies.labels(outcome).inc()

    def _take(self, reply: pb.TreeReply) -> str:
        if reply.outcome == pb.TREE_OUTCOME_UNKNOWN_SESSION:
            self.link.missed()
            self.end()
            return "unknown_session"
        if reply.outcome == pb.TREE_OUTCOME_DECLINED:
            self.link.full_until = time.monotonic() + _FULL_SECONDS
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
        tree, since = read_tree(reply.tree, self._vocabulary_size, limit), self._sequence.tokens[length:]
        if question and question.limits.branching:
            rows = read_distributions(
                reply.distributions, tree, question.limits.branching, self._vocabulary_size
            )
            # A draw holds only for the round that asked for it.
            self.tree, self.drawn_from = (Tree(), []) if question.late or since else (tree, rows)
        elif not self._sequence.request.rejection:
            self.tree = tree.after(since)
        backlog = length - max(self.confirmed, self.skipped)
        self.confirmed, self.drafted_ahead = length, reply.ahead
        if not question:
            return "ahead"
        own = self.link.own_seconds(self._draft, 1 + max(depths(tree.parents), default=0), max(0, backlog))
        self.link.answered(reply, time.monotonic() - question.sent_at, own, on_time=not question.late)
        self._settle()
        return "late" if question.late else "on_time"

    def _settle(self) -> None:
        if self.question:
            self.question.answered.set_result(None)
            self.question = None


def _options(draft: str, request: Request) -> pb.SessionOptions:
    """Those that the request's Opening lacks."""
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
