"""Which draft models to ask each round, for what, and how long to wait. Every function here is pure.

`python -m benchmarks.simulator` shows what a change does to speed.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from paceline_engine.cost import StepCost
from paceline_engine.drafting.growth import Limits
from paceline_engine.tree import MAX_TREE_NODES
from paceline_verifier.settings import VerifierSettings
from paceline_verifier.speculation import budget
from paceline_verifier.speculation.budget import Forecast
from paceline_verifier.speculation.snapshot import Candidate, Order, Quote, Snapshot

# A tree is waited for this many times as long as it should take, plus these seconds.
_DEADLINE_FACTOR, _DEADLINE_SLACK = 3.0, 0.02
# A draft's prefill may take this part of the time that drafting should save, and of --max-draft-wait.
_CATCH_UP_SHARE, _WAIT_SHARE = 0.5, 0.75
_LEAST_CONTEXT = 32  # tokens; a draft that may read fewer is not worth asking
# A draft that does not pay is probed, in this part of the steps' time, if it would pay at this acceptance.
_PROBE_SHARE, _PROBE_HOPE, _PROBE_DEPTH = 0.01, 0.9, 3
# A draft's cost is learned only from its steps, so one that seems too slow is still probed this often.
_RETIMING_SECONDS = 60.0
_USELESS_BELOW, _USEFUL_ABOVE = 0.15, 0.4  # of acceptance
_FREE = StepCost(1e-9, 1e-12)

Kind = tuple[str, bool]  # see `Candidate.kind`


@dataclass(frozen=True)
class State:
    """What the policy remembers between rounds."""

    probe_allowance: float = 0.0  # seconds
    since_probe: float = 0.0  # seconds of steps
    typical_answer: float = 48.0  # tokens
    probed: tuple[Kind, ...] = ()  # the most recent last
    useless: frozenset[Kind] = frozenset()

    @classmethod
    def at_start(cls, max_wait: float) -> "State":
        """A probe is due at once: a draft is often timed while the target loads on the same cores."""
        return cls(probe_allowance=max_wait, since_probe=_RETIMING_SECONDS)

    def after_step(self, seconds: float, max_wait: float) -> "State":
        allowance = min(self.probe_allowance + _PROBE_SHARE * seconds, max_wait)
        return replace(self, probe_allowance=allowance, since_probe=self.since_probe + seconds)

    def after_answer(self, produced: int, *, cut: bool) -> "State":
        """An answer that was cut short shows only that answers are at least that long."""
        if cut and produced <= self.typical_answer:
            return self
        return replace(self, typical_answer=self.typical_answer + 0.3 * (produced - self.typical_answer))


def plan(snapshot: Snapshot, state: State) -> tuple[list[Order], State]:
    """Gives each sequence the draft that should raise tokens a second the most, if any does."""
    candidates = [each for each in snapshot.candidates if not each.quote.has_tree_ahead]
    if snapshot.settings.speculation_budget == "fixed":
        return [_fixed_order(snapshot, each) for each in candidates], state

    state = replace(state, useless=_useless(snapshot.candidates, state.useless))
    if not candidates:
        return [], state
    rate = budget.best_yield(_values(snapshot), snapshot.cost).rate  # of going ahead without asking
    orders: dict[int, Order] = {}
    unused = []
    for whole_group in _groups(snapshot, state, candidates):
        if group := [each for each in whole_group if each.index not in orders]:
            expected = _forecast(snapshot, group)
            if expected.rate > rate * budget.MARGIN:
                orders |= _orders(snapshot, state, group, expected, rate)
                continue
        unused.append(whole_group)

    if not (probe := _probe(snapshot, state, unused, rate)):
        return list(orders.values()), state
    others = (kind for kind in state.probed if kind != probe.candidate.kind)
    # The whole allowance goes, or time saved up under load would later be spent on a burst of probes.
    return [*orders.values(), probe], replace(
        state, probe_allowance=0.0, since_probe=0.0, probed=(*others, probe.candidate.kind)
    )


def may_work_ahead(quote: Quote, settings: VerifierSettings) -> bool:
    return quote.works_ahead and (not quote.competes or settings.speculate_ahead == "on")


def plan_ahead(snapshot: Snapshot, state: State, step_seconds: float) -> list[Order]:
    """Work for draft models to do while the target's step runs: reading context, and the next trees."""
    settings, orders = snapshot.settings, []
    known: dict[object, Order | None] = {}  # a forecast covers the whole batch, so like candidates share one
    for each in snapshot.candidates:
        sequence, quote = each.sequence, each.quote
        drafting = settings.speculate_ahead != "off" and sequence.gets_token
        delays_first_token = quote.competes and not sequence.produced
        if (
            may_work_ahead(quote, settings)
            and not delays_first_token
            and (drafting or _is_behind(snapshot, each))
        ):
            if (key := (each.kind, quote.host, sequence.max_depth)) not in known:
                known[key] = _order_ahead(snapshot, state, each)
            if order := known[key]:
                seconds = max(0.0, step_seconds - quote.overhead) if drafting else 0.0
                orders.append(Order(each, order.limits, order.shape, seconds))
    return orders


def _groups(snapshot: Snapshot, state: State, candidates: list[Candidate]) -> list[list[Candidate]]:
    """Each draft's candidates, best draft first. A kind of request that it fails at is a group of its own."""
    groups: dict[tuple[str, bool], list[Candidate]] = {}
    for each in candidates:
        groups.setdefault((each.draft, each.kind in state.useless), []).append(each)

    def promise(group: list[Candidate]) -> float:
        """Not by recent acceptance: a hard passage is hard for every draft, and a change costs a prefill."""
        return _forecast(snapshot, group, fmean(each.lasting_acceptance for each in group)).rate

    return sorted(groups.values(), key=promise, reverse=True) if len(groups) > 1 else list(groups.values())


def _orders(
    snapshot: Snapshot, state: State, group: list[Candidate], expected: Forecast, rate: float
) -> dict[int, Order]:
    """By sequence, for a draft that should raise the batch's tokens a second from `rate`."""
    rows = snapshot.rows
    saving = (1 / rate - 1 / expected.rate) * rows / len(group)  # seconds, for each token of these sequences
    min_gain = expected.rate / rows * _draft_cost(snapshot, group).seconds(rows)  # that pays for a draft step
    orders = {}
    for each in group:
        limit = _catch_up_limit(snapshot, state, each, saving) if _is_behind(snapshot, each) else 0
        if limit is not None:
            reading = rows * _reading_seconds(each.quote, limit or each.quote.backlog)
            order = _tree_order(snapshot, each, expected, min_gain)
            seconds = _deadline(snapshot, expected.seconds + reading)
            orders[each.index] = Order(each, order.limits, order.shape, seconds, limit)
    return orders


def _catch_up_limit(snapshot: Snapshot, state: State, candidate: Candidate, saving: float) -> int | None:
    """How many of the context's last tokens a draft that is behind may read. None: do not ask it."""
    sequence, quote = candidate.sequence, candidate.quote
    if quote.works_ahead and not quote.competes:
        # It catches up on its own cores while decoding goes on, so only a short wait is worth it.
        return quote.backlog if _reading_seconds(quote, quote.backlog) <= snapshot.cost.floor / 2 else None
    # An answer that has outlasted the typical one is expected to run as long again.
    left = min(sequence.remaining, max(sequence.produced, state.typical_answer - sequence.produced))
    seconds = min(_CATCH_UP_SHARE * saving * left, _longest_prefill(snapshot))
    tokens = min(quote.cost.prefill_rows(seconds), quote.backlog)
    return tokens if tokens >= min(quote.backlog, _LEAST_CONTEXT) else None


def _tree_order(snapshot: Snapshot, candidate: Candidate, expected: Forecast, min_gain: float) -> Order:
    nodes, width = len(expected.values), snapshot.settings.speculative_width
    limits = Limits(
        max_depth=candidate.sequence.max_depth,
        # Room beyond the typical tree, for the rounds in which the draft is sure.
        max_nodes=min(2 * nodes + 2, MAX_TREE_NODES),
        max_children=width,
        min_gain=min_gain,
        calibration=candidate.calibration,
        cheap_nodes=nodes,
        marginal_value=min(1.0, expected.rate * snapshot.cost.row_seconds),
    )
    depth = min(expected.depth, limits.max_depth, max(1, nodes))
    return Order(candidate, limits, (depth, min(width, max(1, nodes // depth))), 0.0)


def _fixed_order(snapshot: Snapshot, candidate: Candidate) -> Order:
    """The deepest tree that the settings allow, whether it pays or not."""
    depth, width = candidate.sequence.max_depth, snapshot.settings.speculative_width
    limits = Limits(max_depth=depth, max_nodes=min(depth * min(width, 2), MAX_TREE_NODES), max_children=width)
    shape = min(depth, MAX_TREE_NODES // 4), min(width, 2)
    return Order(candidate, limits, shape, snapshot.settings.max_draft_wait)


def _order_ahead(snapshot: Snapshot, state: State, candidate: Candidate) -> Order | None:
    """None if this draft's trees would not pay in a batch of this size, even when made in the background."""
    if snapshot.settings.speculation_budget == "fixed":
        return _fixed_order(snapshot, candidate)
    if candidate.kind in state.useless:
        return None
    cost, overhead = _FREE, 0.0
    if snapshot.settings.speculate_ahead == "off":  # it only reads ahead, and its trees will be waited for
        cost, overhead = _draft_cost(snapshot, [candidate]), candidate.quote.overhead
    empty, depth = [()] * len(snapshot.sequences), candidate.sequence.max_depth
    expected = budget.forecast(empty, candidate.acceptance, depth, snapshot.cost, cost, overhead)
    if expected.rate <= budget.best_yield(empty, snapshot.cost).rate * budget.MARGIN:
        return None
    return _tree_order(snapshot, candidate, expected, min_gain=0.0)


def _probe(snapshot: Snapshot, state: State, unused: list[list[Candidate]], rate: float) -> Order | None:
    """A short chain from the draft that has gone untried the longest, to see whether it has improved."""
    hoped_cost = _FREE if state.since_probe >= _RETIMING_SECONDS else None
    hopeful = [
        group[0]
        for group in unused
        if state.probe_allowance > group[0].quote.cost.floor
        and _probe_seconds(group[0]) <= snapshot.settings.max_draft_wait  # the most that can be saved up
        and _forecast(snapshot, group, _PROBE_HOPE, hoped_cost).rate > rate * budget.MARGIN
    ]
    if not hopeful:
        return None
    candidate = min(
        hopeful, key=lambda each: state.probed.index(each.kind) if each.kind in state.probed else -1
    )
    depth, seconds = min(_PROBE_DEPTH, candidate.sequence.max_depth), _probe_seconds(candidate)
    if seconds > state.probe_allowance:
        return None
    limits = Limits(max_depth=depth, max_nodes=depth, max_children=1)
    return Order(candidate, limits, (depth, 1), _deadline(snapshot, seconds), _LEAST_CONTEXT, probe=True)


def _probe_seconds(candidate: Candidate) -> float:
    depth, quote = min(_PROBE_DEPTH, candidate.sequence.max_depth), candidate.quote
    cost = quote.cost.at([quote.context if quote.backlog <= _LEAST_CONTEXT else _LEAST_CONTEXT])
    return quote.overhead + cost.seconds(min(quote.backlog, _LEAST_CONTEXT)) + depth * cost.seconds(1)


def _forecast(
    snapshot: Snapshot, group: list[Candidate], acceptance: float = 0.0, draft_cost: StepCost | None = None
) -> Forecast:
    """Of asking one draft for these candidates, at their own acceptance and cost unless these are given."""
    asked = {each.index for each in group}
    return budget.forecast(
        [each.sequence.values for each in group],
        acceptance or fmean(each.acceptance for each in group),
        max(each.sequence.max_depth for each in group),
        snapshot.cost,
        draft_cost or _draft_cost(snapshot, group),
        group[0].quote.overhead,
        others=[values for index, values in enumerate(_values(snapshot)) if index not in asked],
    )


def _values(snapshot: Snapshot) -> budget.Values:
    """Each row of prefill counts as a sequence without a draft: it too waits, and it too takes a row."""
    return [each.values for each in snapshot.sequences] + [()] * snapshot.prefill_rows


def _draft_cost(snapshot: Snapshot, group: Sequence[Candidate]) -> StepCost:
    """A draft that is far behind on shared cores will read, and so attend to, only the context's end."""
    cost = group[0].quote.cost
    most = cost.prefill_rows(_longest_prefill(snapshot))
    quotes = (each.quote for each in group)
    return cost.at(
        [
            min(each.context, most) if each.competes and each.backlog > most else each.context
            for each in quotes
        ]
    )


def _reading_seconds(quote: Quote, tokens: int) -> float:
    """For the last `tokens` of the backlog. If that is not all of it, the draft forgets what came before."""
    return quote.cost.prefill_seconds(
        tokens, max(0, quote.context - tokens) if tokens >= quote.backlog else 0
    )


def _longest_prefill(snapshot: Snapshot) -> float:
    """Seconds for one sequence's draft. The batch shares the wait."""
    return _WAIT_SHARE * snapshot.settings.max_draft_wait / snapshot.rows


def _is_behind(snapshot: Snapshot, candidate: Candidate) -> bool:
    """Whether the draft has more to read than one round could have committed."""
    return candidate.quote.backlog > 2 + snapshot.settings.num_speculative_tokens


def _useless(candidates: Iterable[Candidate], before: frozenset[Kind]) -> frozenset[Kind]:
    rates = {each.kind: each.acceptance for each in candidates}
    failing = {kind for kind, rate in rates.items() if rate < _USELESS_BELOW}
    return (before | failing) - {kind for kind, rate in rates.items() if rate > _USEFUL_ABOVE}


def _deadline(snapshot: Snapshot, expected_seconds: float) -> float:
    return min(_DEADLINE_FACTOR * expected_seconds + _DEADLINE_SLACK, snapshot.settings.max_draft_wait)
