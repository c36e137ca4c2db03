"""Each round: which draft models to ask, for what, and how long to wait."""

import logging
from dataclasses import dataclass

from paceline.internal.v1 import draft_pb2 as pb
from paceline_engine.cost import StepCost
from paceline_services.protocol.drafts import MAX_TREE_NODES
from paceline_verifier.settings import VerifierSettings
from paceline_verifier.speculation import budget
from paceline_verifier.speculation.budget import Forecast
from paceline_verifier.speculation.guesses import Guesses
from paceline_verifier.speculation.remote.link import ProposerLink
from paceline_verifier.speculation.remote.validation import shape_parents

log = logging.getLogger(__name__)

_PROBE_SHARE = 0.01  # of the time in steps
_PROBE_TOKENS, _PROBE_DEPTH = 32, 3
_PREFILL_SHARE = 0.02  # of the target's prefill, that a draft's may take with no promise of a return
_WINDOW_LOSS = 0.1  # the part of a step that a token loses when its draft lacks the early context
_USELESS_BELOW, _USEFUL_ABOVE, _GOOD = 0.15, 0.4, 0.9
_CATCH_UP_SHARE = 0.5  # of what a draft is expected to save, that reading the context may cost
_WAIT_SHARE = 0.75  # of --max-draft-wait, that it may be expected to take
_FREE = StepCost(1e-9, 1e-12)
_AHEAD_ENOUGH, _OTHERS_ENOUGH = 0.7, 0.85
_DEADLINE_FACTOR, _DEADLINE_SLACK = 3.0, 0.02


@dataclass(frozen=True)
class Candidate:
    """A sequence that could use a draft model, and where."""

    guesses: Guesses
    draft: str
    link: ProposerLink
    have: tuple[float, ...]  # the values of the nodes that it has already

    @property
    def backlog(self) -> int:
        """The tokens that the draft must read before it can guess, if it has none of them cached."""
        session = self.guesses.session(self.draft)
        known = session.confirmed if session and session.link is self.link else 0
        return len(self.guesses.sequence.tokens) - known

    @property
    def behind(self) -> bool:
        """Whether it has more to read than one round could have committed."""
        return self.backlog > 2 + self.guesses.sequence.request.max_depth

    @property
    def acceptance(self) -> float:
        return self.guesses.calibration(self.draft).first_child_rate

    @property
    def kind(self) -> tuple[str, bool]:
        """Acceptance is learned for each draft, and apart for greedy and for sampled requests."""
        return self.draft, self.guesses.sequence.request.sampling.greedy

    @property
    def cost(self) -> StepCost:
        return self.link.costs[self.draft]


@dataclass(frozen=True)
class Order:
    candidate: Candidate
    limits: pb.TreeLimits
    deadline: float  # seconds from now
    max_catch_up: int = 0
    afresh: bool = False  # in a new session, which reads the whole context


class FixedPolicy:
    """Everything to the ceiling, every round."""

    def __init__(self, settings: VerifierSettings) -> None:
        self._settings = settings

    def orders(self, offers: list[list[Candidate]], have: budget.Values) -> list[Order]:
        wait = self._settings.max_draft_wait
        return [
            Order(each, self.ahead_limits(each, len(have)), wait)
            for candidates in offers
            for each in candidates
            if not ((session := each.guesses.session(each.draft)) and session.drafted_ahead and session.tree)
        ]

    def ahead_limits(self, candidate: Candidate, batch: int) -> pb.TreeLimits:
        depth, width = candidate.guesses.sequence.max_depth, self._settings.speculative_width
        limits = pb.TreeLimits(
            max_depth=depth, max_nodes=min(depth * min(width, 2), MAX_TREE_NODES), max_children=width
        )
        return _shaped(limits, candidate, min(depth, MAX_TREE_NODES // 4), min(width, 2))

    def stepped(self, seconds: float) -> None:
        """Nothing to learn."""

    def finished(self, produced: int, cut: bool) -> None:
        """Nothing to learn."""


class AdaptivePolicy:
    """Asks for what is expected to raise tokens a second, and spends a little on learning the rest."""

    def __init__(self, settings: VerifierSettings, cost: StepCost) -> None:
        self._settings = settings
        self._cost = cost
        self._allowance = 0.0  # seconds that probes may spend
        self._typical_answer = 48.0  # tokens
        self._probed: dict[tuple[str, bool], int] = {}
        self._useless: set[tuple[str, bool]] = set()  # by `Candidate.kind`

    def stepped(self, seconds: float) -> None:
        self._allowance = min(self._allowance + _PROBE_SHARE * seconds, self._settings.max_draft_wait)

    def finished(self, produced: int, cut: bool) -> None:
        """An answer that was cut short says only that answers are at least that long."""
        if not cut or produced > self._typical_answer:
            self._typical_answer += 0.3 * (produced - self._typical_answer)

    def orders(self, offers: list[list[Candidate]], have: budget.Values) -> list[Order]:
        """`offers` has each draft's candidates; `have` covers the whole decoding batch."""
        now = budget.best_yield(have, self._cost).rate
        offers = [part for candidates in offers for part in self._apart_if_useless(candidates)]
        if len(offers) > 1:
            offers = sorted(offers, key=lambda each: -self._promise(each, have))
        orders: list[Order] = []
        idle = []
        for candidates in offers:
            expected = self._forecast(candidates, have)
            pays = expected.rate > now * budget.MARGIN
            new = self._orders_of(candidates, expected, have, now, orders) if pays else []
            orders += new
            if not pays or (not new and candidates[0].acceptance < _USEFUL_ABOVE):
                idle.append(candidates)
        return orders + self._probe(idle, have, now)

    def ahead_limits(self, candidate: Candidate, batch: int) -> pb.TreeLimits | None:
        """None if this draft's trees would not pay in a batch of this size, even made in the background."""
        if candidate.kind in self._useless:
            return None
        empty, waiting = [()] * batch, self._settings.speculate_ahead == "off"
        cost, overhead = (candidate.cost, candidate.link.overhead) if waiting else (_FREE, 0.0)
        depth = candidate.guesses.sequence.max_depth
        expected = budget.forecast(empty, candidate.acceptance, depth, self._cost, cost, overhead)
        if expected.rate <= budget.best_yield(empty, self._cost).rate * budget.MARGIN:
            return None
        return self._limits(candidate, expected, min_gain=0.0)

    def _orders_of(
        self,
        candidates: list[Candidate],
        expected: Forecast,
        have: budget.Values,
        now: float,
        placed: list[Order],
    ) -> list[Order]:
        lacking = [each for each in candidates if _lacks(each, expected)]
        if 0 < len(lacking) < len(candidates):
            expected = self._forecast(lacking, have)
        if not lacking or expected.rate <= now * budget.MARGIN:
            return []
        # Seconds, for each token of one of these sequences.
        saving = (1 / now - 1 / expected.rate) * len(have) / len(lacking)
        return [
            order
            for each in lacking
            if self._adds(each, expected, placed)
            and (order := self._order(each, expected, saving, len(have)))
        ]

    def _forecast(
        self, candidates: list[Candidate], have: budget.Values, acceptance: float = 0.0
    ) -> Forecast:
        """Of asking for these candidates, at their own acceptance unless one is given."""
        asked, others = [each.have for each in candidates], list(have)
        for values in asked:
            others.remove(values)
        acceptance = acceptance or sum(each.acceptance for each in candidates) / len(candidates)
        depth, first = max(each.guesses.sequence.max_depth for each in candidates), candidates[0]
        return budget.forecast(asked, acceptance, depth, self._cost, first.cost, first.link.overhead, others)

    def _promise(self, candidates: list[Candidate], have: budget.Values) -> float:
        """Ranks drafts. A hard passage is hard for them all, and a change of draft costs a prefill."""
        rates = [each.guesses.calibration(each.draft).lasting_rate for each in candidates]
        return self._forecast(candidates, have, sum(rates) / len(rates)).rate

    def _adds(self, candidate: Candidate, expected: Forecast, orders: list[Order]) -> bool:
        """A second draft is asked only if it runs elsewhere and is done by the time that the first is."""
        others = [order for order in orders if order.candidate.guesses is candidate.guesses]
        return all(
            order.candidate.link is not candidate.link
            and not candidate.link.competes
            and _deadline(expected.seconds) <= order.deadline
            for order in others
        )

    def _order(self, candidate: Candidate, expected: Forecast, saving: float, batch: int) -> Order | None:
        sequence, cost = candidate.guesses.sequence, candidate.cost
        session, backlog = candidate.guesses.session(candidate.draft), candidate.backlog
        limits = self._limits(candidate, expected, min_gain=expected.rate / batch * cost.seconds(batch))
        produced, max_catch_up, afresh = sequence.produced, 0, False
        longest = _WAIT_SHARE * self._settings.max_draft_wait / batch
        if not candidate.behind:
            # Once what the missing context has cost would have paid for reading it, read it.
            lost = _WINDOW_LOSS * self._cost.floor * min(produced, sequence.remaining)
            afresh = bool(
                session and session.skipped and min(lost, longest) > len(sequence.tokens) * cost.per_row
            )
            backlog = len(sequence.tokens) if afresh else backlog
        elif not candidate.link.competes and not sequence.request.rejection:
            if backlog * cost.per_row > self._cost.floor / 2:
                return None  # it catches up on its own cores while decoding goes on
        else:
            left = min(sequence.remaining, max(produced, self._typical_answer - produced))
            prefilled = len(sequence.request.prompt) - (sequence.cached_tokens or 0)
            seconds = _CATCH_UP_SHARE * saving * left + _PREFILL_SHARE * prefilled * self._cost.per_row
            max_catch_up = min(cost.rows_within(min(seconds, longest)), backlog)
            if max_catch_up < min(backlog, _PROBE_TOKENS):
                return None
            backlog = min(backlog, max_catch_up)
        deadline = _deadline(expected.seconds + backlog * batch * cost.per_row)
        return Order(candidate, limits, min(deadline, self._settings.max_draft_wait), max_catch_up, afresh)

    def _limits(self, candidate: Candidate, expected: Forecast, min_gain: float) -> pb.TreeLimits:
        nodes = len(expected.values)
        limits = pb.TreeLimits(
            max_depth=candidate.guesses.sequence.max_depth,
            # Room beyond the typical tree, for the rounds in which the draft is sure.
            max_nodes=min(2 * nodes + 2, MAX_TREE_NODES),
            max_children=self._settings.speculative_width,
            min_value=expected.values[-1] / 2 if nodes else 0.5,
            min_gain=min_gain,
            calibration=candidate.guesses.calibration(candidate.draft).table,
            cheap_nodes=nodes,
            dear_value=min(1.0, expected.rate * self._cost.per_row),
        )
        depth = min(expected.depth, limits.max_depth, max(1, nodes))
        return _shaped(
            limits, candidate, depth, min(self._settings.speculative_width, max(1, nodes // depth))
        )

    def _probe(self, idle: list[list[Candidate]], have: budget.Values, now: float) -> list[Order]:
        """Tries the draft that has gone untried the longest, of those that would pay now if good."""
        poor = [
            candidates
            for candidates in idle
            if self._allowance > candidates[0].cost.floor
            and self._forecast(candidates, have, _GOOD).rate > now * budget.MARGIN
        ]
        if not poor:
            return []
        candidate = min(poor, key=lambda candidates: self._probed.get(candidates[0].kind, 0))[0]
        depth, cost = min(_PROBE_DEPTH, candidate.guesses.sequence.max_depth), candidate.cost
        seconds = (
            candidate.link.overhead + cost.seconds(min(candidate.backlog, _PROBE_TOKENS)) + depth * cost.floor
        )
        if seconds > self._allowance:
            return []
        self._allowance = 0.0  # or time saved up under load would go on a burst of probes
        self._probed[candidate.kind] = max(self._probed.values(), default=0) + 1
        candidate.guesses.calibration(candidate.draft).age()
        limits = _shaped(pb.TreeLimits(max_depth=depth, max_nodes=depth, max_children=1), candidate, depth, 1)
        return [
            Order(candidate, limits, min(_deadline(seconds), self._settings.max_draft_wait), _PROBE_TOKENS)
        ]

    def _apart_if_useless(self, candidates: list[Candidate]) -> list[list[Candidate]]:
        """Requests of a kind that a draft fails at are judged alone, so that only they go without it."""
        for each in {each.kind: each for each in candidates}.values():
            self._warn_if_useless(each)
        useless = [each for each in candidates if each.kind in self._useless]
        useful = [each for each in candidates if each.kind not in self._useless]
        return [part for part in (useful, useless) if part]

    def _warn_if_useless(self, candidate: Candidate) -> None:
        (draft, greedy), rate = candidate.kind, candidate.acceptance
        requests = "greedy requests" if greedy else "sampled requests"
        if rate < _USELESS_BELOW and candidate.kind not in self._useless:
            self._useless.add(candidate.kind)
            log.warning(
                "the draft %s is rarely right (%.0f%%) for %s; drafting backs off until it improves",
                draft,
                rate * 100,
                requests,
            )
        elif rate > _USEFUL_ABOVE and candidate.kind in self._useless:
            self._useless.remove(candidate.kind)
            log.info("the draft %s has improved for %s; drafting resumes", draft, requests)


def _lacks(candidate: Candidate, expected: Forecast) -> bool:
    """Not if the same draft has sent as good a tree ahead, or another source is far better."""
    session = candidate.guesses.session(candidate.draft)
    if session and session.confirmed == len(candidate.guesses.sequence.tokens) and not session.drafted_ahead:
        return False  # it was asked while the sequence sat a step out
    have, typical = sum(candidate.have[: len(expected.values)]), sum(expected.values)
    if session and session.drafted_ahead and session.tree:
        return have < _AHEAD_ENOUGH * typical
    return have < _OTHERS_ENOUGH * len(expected.values)


def _deadline(expected_seconds: float) -> float:
    return _DEADLINE_FACTOR * expected_seconds + _DEADLINE_SLACK


def _shaped(limits: pb.TreeLimits, candidate: Candidate, depth: int, width: int) -> pb.TreeLimits:
    """Under rejection sampling, fixes the tree's shape before anything is drawn: `width` chains."""
    if candidate.guesses.sequence.request.rejection:
        limits.branching.extend([width] + [1] * (depth - 1))
        limits.max_nodes = len(shape_parents(limits.branching))
    return limits
