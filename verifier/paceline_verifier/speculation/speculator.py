"""Gets drafts for each step: looks text up, asks proposers, waits, and shares out the step's rows."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Mapping
from functools import partial

from paceline.internal.v1 import draft_pb2 as pb
from paceline_engine.cost import StepCost
from paceline_engine.drafting.calibration import Calibration
from paceline_verifier.metrics import VerifierMetrics
from paceline_verifier.sequence import Sequence
from paceline_verifier.settings import VerifierSettings
from paceline_verifier.speculation import budget
from paceline_verifier.speculation.draft import Draft
from paceline_verifier.speculation.guesses import Calibrations, Guesses
from paceline_verifier.speculation.policy import AdaptivePolicy, Candidate, FixedPolicy, Order
from paceline_verifier.speculation.remote.proposers import Proposers
from paceline_verifier.speculation.remote.session import Session

# Drafting ahead stops this far into the step, so that the proposer is free if all its guesses miss.
_AHEAD_SHARE = 0.85
_LOST_AFTER = 2  # longest waits


class Speculator:
    def __init__(
        self,
        proposers: Proposers,
        cost: StepCost,
        vocabulary_size: int,
        settings: VerifierSettings,
        metrics: VerifierMetrics,
    ) -> None:
        self._proposers = proposers
        self._cost = cost
        self._vocabulary_size = vocabulary_size
        self._settings = settings
        self._metrics = metrics
        self._fixed = settings.speculation_budget == "fixed"
        self._policy = FixedPolicy(settings) if self._fixed else AdaptivePolicy(settings, cost)
        self._calibrations: Calibrations = defaultdict(Calibration)
        self._guesses: dict[Sequence, Guesses] = {}
        self._waited = 0.0
        self._token_seconds = 0.0  # what a token would cost without drafts, in the latest step

    def add(self, sequence: Sequence) -> None:
        if sequence.request.max_depth:
            self._guesses[sequence] = Guesses(
                sequence, self._calibrations, lookup=self._settings.prompt_lookup
            )

    def remove(self, sequence: Sequence) -> None:
        self._policy.finished(sequence.produced, cut=sequence.finish_reason not in ("stop", "tool_calls"))
        if guesses := self._guesses.pop(sequence, None):
            guesses.end()

    async def gather(self, decoding: list[Sequence], prefill: int) -> set[Sequence]:
        """Gets the next step's drafts. Returns the sequences that sit it out while theirs are made.

        The step's `prefill` rows count as sequences without a draft: they too wait, and they too need rows.
        """
        speculating = [self._guesses[each] for each in decoding if each in self._guesses and each.max_depth]
        self._waited = 0.0
        if not speculating:
            return set()
        for guesses in speculating:
            guesses.look_up()
        have = {each.sequence: each.merged(keep_all=False).values for each in speculating}
        offers = [
            candidates
            for draft in self._proposers.drafts()
            if (
                candidates := [
                    found
                    for each in speculating
                    if (found := self._candidate(each, draft, have[each.sequence]))
                ]
            )
        ]
        batch = [have.get(each, ()) for each in decoding] + [()] * prefill
        orders = self._policy.orders(offers, batch) if offers else []
        for candidates in offers:
            for candidate in candidates:
                candidate.link.wanted_at = time.monotonic()
        for order in orders:
            self._place(order)

        resting = {order.candidate.guesses for order in orders if not order.candidate.link.competes}
        ready = [have.get(each, ()) for each in decoding if self._guesses.get(each) not in resting]
        ready_rows = len(ready) + budget.best_yield(ready, self._cost).nodes if resting and ready else 0
        # A step of the others alone must be large enough to use the time that it takes to read the weights.
        if self._fixed or len(resting) == len(decoding) or ready_rows < 2 * self._cost.free_rows:
            resting = set()
        resting = {each for each in resting if not each.rested}
        for guesses in speculating:
            guesses.rested = guesses in resting
        await self._wait([order for order in orders if order.candidate.guesses not in resting])
        return {each.sequence for each in resting}

    def choose(self, plan: Mapping[Sequence, int], spare: int) -> dict[Sequence, Draft]:
        """The nodes to verify, at most `spare` in all, with pages reserved for them."""
        decoding = [each for each in plan if each.produced and each.uncached == 1]
        drafts = [
            self._guesses[each].merged(keep_all=self._fixed) if each in self._guesses else Draft()
            for each in decoding
        ]
        values = [draft.values for draft in drafts]
        if not any(values):
            return {}
        rows = sum(plan.values())
        batch = [*values, *[()] * (rows - len(values))]
        rate = 0.0 if self._fixed else budget.best_yield(batch, self._cost, self._waited).rate
        counts = budget.share_rows(values, self._cost, rate, rows, spare)
        chosen = {}
        for sequence, draft, count in zip(decoding, drafts, counts, strict=True):
            # Only pages that are free: a draft never preempts a request.
            if count := min(count, sequence.table.reach - len(sequence.tokens)):
                sequence.table.reserve(len(sequence.tokens) + count)
                chosen[sequence] = draft.first(count)
        nodes = sum(len(draft.tree) for draft in chosen.values())
        self._metrics.spent.inc(max(0.0, self._cost.seconds(rows + nodes) - self._cost.seconds(rows)))
        self._token_seconds = self._cost.seconds(len(decoding)) / len(decoding)
        return chosen

    def look_ahead(
        self, plan: Mapping[Sequence, int], drafts: Mapping[Sequence, Draft], seconds: float
    ) -> None:
        """Puts proposers with cores of their own to work for the step after the one that is starting."""
        mode = self._settings.speculate_ahead
        # A forecast covers the whole batch, so candidates that are alike share one.
        known: dict[object, pb.TreeLimits | None] = {}
        for sequence, count in plan.items():
            guesses = self._guesses.get(sequence)
            if guesses is None or sequence.request.rejection or not sequence.max_depth:
                continue
            for draft in self._proposers.drafts():
                candidate = self._candidate(guesses, draft, ())
                if candidate is None or (
                    candidate.link.competes and not (mode == "on" and sequence.produced)
                ):
                    continue
                drafting = mode != "off" and count == sequence.uncached
                if not (drafting or candidate.behind):
                    continue
                kind = draft, candidate.link, sequence.request.sampling.greedy, sequence.max_depth
                if kind not in known:
                    known[kind] = self._policy.ahead_limits(candidate, len(plan))
                if limits := known[kind]:
                    time_allowed = _AHEAD_SHARE * seconds - candidate.link.overhead if drafting else 0.0
                    tree = drafts.get(sequence, Draft()).tree
                    self._session(candidate).ask_ahead(limits, tree, max(0.0, time_allowed))

    def stepped(self, seconds: float) -> None:
        self._policy.stepped(seconds)

    def follow(self, sequence: Sequence, committed: list[int]) -> None:
        if guesses := self._guesses.get(sequence):
            guesses.follow(committed)
            self._metrics.saved.inc(len(committed[1:]) * self._token_seconds)

    def _candidate(self, guesses: Guesses, draft: str, have: tuple[float, ...]) -> Candidate | None:
        """A session sticks to its replica for as long as that answers in time."""
        if not guesses.sequence.request.may_use(draft):
            return None
        session = guesses.session(draft)
        if session and session.link.responsive:
            if session.question is None:
                return Candidate(guesses, draft, session.link, have)
            if time.monotonic() - session.question.sent_at < _LOST_AFTER * self._settings.max_draft_wait:
                return None
            if not session.question.late:  # it was asked for a sequence that sat out, so nobody waited
                session.link.missed()
            session.end()  # the reply is lost
        link = self._proposers.choose(draft)
        return Candidate(guesses, draft, link, have) if link else None

    def _session(self, candidate: Candidate) -> Session:
        guesses, draft, link = candidate.guesses, candidate.draft, candidate.link
        if guesses.session(draft) is None:
            # The batch's earlier sessions have changed the loads.
            link = self._proposers.choose(draft) or link
        create = partial(Session, link, draft, guesses.sequence, self._vocabulary_size, self._metrics)
        return guesses.session_on(draft, link, create)

    def _place(self, order: Order) -> None:
        if order.afresh:
            order.candidate.guesses.sessions[order.candidate.draft].end()
        self._session(order.candidate).ask(order.limits, order.max_catch_up)

    async def _wait(self, orders: list[Order]) -> None:
        asked = [
            (order.candidate, order.candidate.guesses.sessions[order.candidate.draft]) for order in orders
        ]
        pending = [session.question.answered for _, session in asked if session.question]
        if not pending:
            return
        start = time.monotonic()
        await asyncio.wait(pending, timeout=max(order.deadline for order in orders))
        self._waited = time.monotonic() - start
        self._metrics.draft_wait.observe(self._waited)
        self._metrics.spent.inc(self._waited)
        late = set()
        for candidate, session in asked:
            if session.question:
                session.question.late = True
                late.add(session.link)
                self._metrics.missed_deadlines.inc()
            elif not (session.tree or session.ended):
                candidate.guesses.calibration(candidate.draft).observe_nothing()
        for link in late:
            link.missed()
