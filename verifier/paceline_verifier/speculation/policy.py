"""Which draft models to ask each round, for what, and how long to wait. Every function here is pure.

`python -m benchmarks.simulator` shows what a change does to speed.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from paceline_engine.cost import StepCost
from paceline_engine.drafting.growth import Limits
from paceline_engine.tree import MAX_TREE_NODES
from paceline_verifier.speculation import budget
from paceline_verifier.speculation.budget import Forecast
from paceline_verifier.speculation.snapshot import Candidate, Order, Snapshot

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
_AHEAD_SHARE = 0.85
_SIT_OUT_ROWS = 2

Kind = tuple[str, bool]  # see `Candidate.kind`


@dataclass(frozen=True)
class State:
    """What the policy remembers between rounds."""

    probe_allowance: float = 0.0  # seconds
    typical_answer: float = 48.0  # tokens
    probed: tuple[Kind, ...] = ()  # the most recent last
    useless: frozenset[Kind] = frozenset()

    def after_step(self, seconds: float, max_wait: float) -> "State":
        return replace(self, probe_allowance=min(self.probe_allowance + _PROBE_SHARE * seconds, max_wait))

    def after_answer(self, produced: int, *, cut: bool) -> "State":
        """An answer that was cut short shows only that answers are at least that long."""
        if cut and produced <= self.typical_answer:
            return self
        return replace(self, typical_answer=self.typical_answer + 0.3 * (produced - self.typical_answer))


@dataclass(frozen=True)
class Plan:
    orders: Sequence[Order]
    state: State
    sitting_out: frozenset[int] = frozenset()  # sequences that skip the step, so that it need not wait


def plan(snapshot: Snapshot, state: State) -> Plan:
    """Asks for the trees that should raise tokens a second, and spends a little on measuring the others."""
    if snapshot.settings.speculation_budget == "fixed":
        wanted = (each for each in snapshot.candidates if not each.offer.has_tree_ahead)
        return Plan([_fixed_order(snapshot, each) for each in wanted], state)

    state = replace(state, useless=_useless(snapshot.candidates, state.useless))
    now = budget.best_yield(_values(snapshot), snapshot.cost).rate
    # Requests of a kind that a draft fails at are judged apart, so that the other kind keeps the draft.
    groups: dict[tuple[str, bool], list[Candidate]] = {}
    for each in snapshot.candidates:
        groups.setdefault((each.draft, each.kind in state.useless), []).append(each)
    ranked = list(groups.values())
    if len(ranked) > 1:
        # By lasting acceptance: a hard passage is hard for every draft, and changing drafts costs a prefill.
        ranked.sort(
            key=lambda group: -_forecast(snapshot, group, _mean(e.lasting_acceptance for e in group)).rate
        )

    orders: list[Order] = []
    unused = []
    for group in ranked:
        expected = _forecast(snapshot, group)
        pays = expected.rate > now * budget.MARGIN
        new = _orders(snapshot, state, group, expected, now, orders) if pays else []
        orders += new
        if not pays or (not new and group[0].acceptance < _USEFUL_ABOVE):
            unused.append(group)
    if probe := _probe(snapshot, state, unused, now):
        orders.append(probe)
        # All of the allowance, or time saved up under load would later go on a burst of probes.
        others = (kind for kind in state.probed if kind != probe.candidate.kind)
        state = replace(state, probe_allowance=0.0, probed=(*others, probe.candidate.kind))
    return Plan(orders, state, _sitting_out(snapshot, orders))


def plan_ahead(snapshot: Snapshot, state: State, step_seconds: float) -> list[Order]:
    """Work for draft models to do while the target's step runs: reading context, and the next trees."""
    mode, orders = snapshot.settings.speculate_ahead, []
    known: dict[object, Order | None] = {}  # a forecast covers the whole batch, so like candidates share one
    for each in snapshot.candidates:
        sequence, offer = each.sequence, each.offer
        drafting = mode != "off" and sequence.sampling
        has_cores = not offer.competes or (mode == "on" and sequence.produced)
        if offer.works_ahead and has_cores and (drafting or _is_behind(snapshot, each)):
            if (key := (each.kind, offer.host, sequence.max_depth)) not in known:
                known[key] = _order_ahead(snapshot, state, each)
            if order := known[key]:
                seconds = max(0.0, _AHEAD_SHARE * step_seconds - offer.overhead) if drafting else 0.0
                orders.append(replace(order, candidate=each, seconds=seconds))
    return orders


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
    empty, offer = [()] * len(snapshot.sequences), candidate.offer
    cost, overhead = (
        (offer.cost, offer.overhead) if snapshot.settings.speculate_ahead == "off" else (_FREE, 0.0)
    )
    depth = candidate.sequence.max_depth
    expected = budget.forecast(empty, candidate.acceptance, depth, snapshot.cost, cost, overhead)
    if expected.rate <= budget.best_yield(empty, snapshot.cost).rate * budget.MARGIN:
        return None
    return _tree_order(snapshot, candidate, expected, min_gain=0.0)


def _orders(
    snapshot: Snapshot,
    state: State,
    group: list[Candidate],
    expected: Forecast,
    now: float,
    placed: list[Order],
) -> list[Order]:
    """For one draft that pays. `now` is the batch's tokens a second without it."""
    lacking = [each for each in group if _lacks_tree(each, expected)]
    if 0 < len(lacking) < len(group):
        expected = _forecast(snapshot, lacking)
    if not lacking or expected.rate <= now * budget.MARGIN:
        return []
    rows, max_wait = len(snapshot.sequences) + snapshot.prefill_rows, snapshot.settings.max_draft_wait
    saving = (1 / now - 1 / expected.rate) * rows / len(lacking)  # seconds for each token of such a sequence
    min_gain = expected.rate / rows * _draft_cost(lacking).seconds(rows)  # what one draft step must add
    orders = []
    for each in lacking:
        if _adds_no_wait(each, expected, placed) and (reading := _catch_up(snapshot, state, each, saving)):
            tokens, max_catch_up, afresh = reading
            seconds = min(
                _deadline(expected.seconds + rows * each.offer.cost.prefill_seconds(tokens)), max_wait
            )
            order = _tree_order(snapshot, each, expected, min_gain)
            orders.append(replace(order, seconds=seconds, max_catch_up=max_catch_up, afresh=afresh))
    return orders


def _catch_up(
    snapshot: Snapshot, state: State, candidate: Candidate, saving: float
) -> tuple[int, int, bool] | None:
    sequence, offer, cost = candidate.sequence, candidate.offer, candidate.offer.cost
    rows = len(snapshot.sequences) + snapshot.prefill_rows
    longest = _WAIT_SHARE * snapshot.settings.max_draft_wait / rows
    if not _is_behind(snapshot, candidate):
        lost = _WINDOW_LOSS * snapshot.cost.floor * min(sequence.produced, sequence.remaining)
        afresh = bool(offer.skipped and min(lost, longest) > cost.prefill_seconds(sequence.length))
        return sequence.length if afresh else offer.backlog, 0, afresh
    if offer.works_ahead and not offer.competes:
        return (
            None
            if cost.prefill_seconds(offer.backlog) > snapshot.cost.floor / 2
            else (offer.backlog, 0, False)
        )
    left = min(sequence.remaining, max(sequence.produced, state.typical_answer - sequence.produced))
    seconds = _CATCH_UP_SHARE * saving * left + _PREFILL_SHARE * sequence.prefilled * snapshot.cost.per_row
    most = min(cost.prefill_rows(min(seconds, longest)), offer.backlog)
    return None if most < min(offer.backlog, _PROBE_TOKENS) else (most, most, False)


def _tree_order(snapshot: Snapshot, candidate: Candidate, expected: Forecast, min_gain: float) -> Order:
    nodes, width = len(expected.values), snapshot.settings.speculative_width
    limits = Limits(
        max_depth=candidate.sequence.max_depth,
        # Room beyond the typical tree, for the rounds in which the draft is sure.
        max_nodes=min(2 * nodes + 2, MAX_TREE_NODES),
        max_children=width,
        min_value=expected.values[-1] / 2 if nodes else 0.5,
        min_gain=min_gain,
        calibration=candidate.calibration,
        cheap_nodes=nodes,
        marginal_value=min(1.0, expected.rate * snapshot.cost.row_seconds),
    )
    depth = min(expected.depth, limits.max_depth, max(1, nodes))
    return Order(candidate, limits, (depth, min(width, max(1, nodes // depth))), 0.0)


def _probe(snapshot: Snapshot, state: State, unused: list[list[Candidate]], now: float) -> Order | None:
    """Tries the draft that has gone untried the longest, of those that would pay if they were good."""
    hopeful = [
        group[0]
        for group in unused
        if state.probe_allowance > group[0].offer.cost.floor
        and _forecast(snapshot, group, _GOOD).rate > now * budget.MARGIN
    ]
    if not hopeful:
        return None
    candidate = min(
        hopeful, key=lambda each: state.probed.index(each.kind) if each.kind in state.probed else -1
    )
    depth, offer = min(_PROBE_DEPTH, candidate.sequence.max_depth), candidate.offer
    seconds = (
        offer.overhead + offer.cost.seconds(min(offer.backlog, _PROBE_TOKENS)) + depth * offer.cost.floor
    )
    if seconds > state.probe_allowance:
        return None
    limits = Limits(max_depth=depth, max_nodes=depth, max_children=1)
    seconds = min(_deadline(seconds), snapshot.settings.max_draft_wait)
    return Order(candidate, limits, (depth, 1), seconds, _PROBE_TOKENS, probe=True)


def _sitting_out(snapshot: Snapshot, orders: list[Order]) -> frozenset[int]:
    """The sequences that wait for a draft with cores of its own, if the others fill a step without them."""
    waiting = {order.candidate.index for order in orders if not order.candidate.offer.competes}
    ready = [each.values for index, each in enumerate(snapshot.sequences) if index not in waiting]
    if not (waiting and ready):
        return frozenset()
    if len(ready) + budget.best_yield(ready, snapshot.cost).nodes < _SIT_OUT_ROWS * snapshot.cost.free_rows:
        return frozenset()
    return frozenset(index for index in waiting if not snapshot.sequences[index].sat_out)


def _forecast(snapshot: Snapshot, group: list[Candidate], acceptance: float = 0.0) -> Forecast:
    """Of asking one draft for these candidates, at their own acceptance unless one is given."""
    asked = {each.index for each in group}
    return budget.forecast(
        [each.sequence.values for each in group],
        acceptance or _mean(each.acceptance for each in group),
        max(each.sequence.max_depth for each in group),
        snapshot.cost,
        _draft_cost(group),
        group[0].offer.overhead,
        others=[values for index, values in enumerate(_values(snapshot)) if index not in asked],
    )


def _values(snapshot: Snapshot) -> budget.Values:
    """Each row of prefill counts as a sequence without a draft: it too waits, and it too takes a row."""
    return [each.values for each in snapshot.sequences] + [()] * snapshot.prefill_rows


def _draft_cost(group: list[Candidate]) -> StepCost:
    return group[0].offer.cost.at([each.sequence.length - each.offer.skipped for each in group])


def _useless(candidates: Sequence[Candidate], before: frozenset[Kind]) -> frozenset[Kind]:
    rates = {each.kind: each.acceptance for each in candidates}
    failing = {kind for kind, rate in rates.items() if rate < _USELESS_BELOW}
    return (before | failing) - {kind for kind, rate in rates.items() if rate > _USEFUL_ABOVE}


def _lacks_tree(candidate: Candidate, expected: Forecast) -> bool:
    """False if the draft has sent about as good a tree already, or another source is far better."""
    have = sum(candidate.sequence.values[: len(expected.values)])
    if candidate.offer.has_tree_ahead:
        return have < _AHEAD_ENOUGH * sum(expected.values)
    return not candidate.offer.answered and have < _OTHERS_ENOUGH * len(expected.values)


def _is_behind(snapshot: Snapshot, candidate: Candidate) -> bool:
    """Whether the draft has more to read than one round could have committed."""
    return candidate.offer.backlog > 2 + snapshot.settings.num_speculative_tokens


def _adds_no_wait(candidate: Candidate, expected: Forecast, placed: list[Order]) -> bool:
    """A sequence's second draft must run elsewhere, and be done by the time that its first is."""
    return all(
        order.candidate.offer.host != candidate.offer.host
        and not candidate.offer.competes
        and _deadline(expected.seconds) <= order.seconds
        for order in placed
        if order.candidate.index == candidate.index
    )


def _deadline(expected_seconds: float) -> float:
    return _DEADLINE_FACTOR * expected_seconds + _DEADLINE_SLACK


def _mean(numbers: Iterable[float]) -> float:
    listed = list(numbers)
    return sum(listed) / len(listed)
