"""How much speculation pays: the arithmetic, with no model and no socket."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, zip_longest

from paceline_engine.cost import StepCost
from paceline_engine.drafting.calibration import second_chance

# Estimates are noisy, so speculation must promise this much more than it costs.
MARGIN = 1.03
# How independent two sources' errors are, from 0 to 1. They are mostly right in the same places.
_INDEPENDENCE = 0.5

Values = Sequence[Sequence[float]]  # for each sequence of a batch, its nodes' values, best first


@dataclass(frozen=True)
class Yield:
    rate: float  # expected tokens a second, for the whole batch
    nodes: int


def best_yield(values: Values, cost: StepCost, wait: float = 0.0) -> Yield:
    """The best that a round can do with these nodes, if it spends `wait` seconds on getting them."""
    batch = len(values)
    best = Yield(batch / (cost.seconds(batch) + wait), 0)
    gains = accumulate(sorted((value for nodes in values for value in nodes), reverse=True))
    for nodes, gain in enumerate(gains, 1):
        rate = (batch + gain / MARGIN) / (cost.seconds(batch + nodes) + wait)
        if rate > best.rate:
            best = Yield(rate, nodes)
        elif nodes >= best.nodes + cost.rows_alike(batch + best.nodes) and not cost.in_experts:
            break  # values only fall, so only a row that shares its cost with others could raise the rate
    return best


def share_rows(values: Values, cost: StepCost, rate: float, rows: int, spare: int) -> list[int]:
    """How many of each sequence's nodes to add to a step of `rows` rows, at most `spare` in all.

    A node is added if its value exceeds the tokens that its row's time would give at `rate` a second.
    """
    counts = [0] * len(values)
    ranked = sorted(((value, owner) for owner, nodes in enumerate(values) for value in nodes), reverse=True)
    gains = accumulate((value / MARGIN for value, _ in ranked[:spare]), initial=0.0)
    _, best = max((gain - rate * cost.seconds(rows + nodes), nodes) for nodes, gain in enumerate(gains))
    for _, owner in ranked[:best]:
        counts[owner] += 1
    return counts


def typical_values(acceptance: float, depth: int) -> list[float]:
    """The values to expect in a draft model's tree: a chain, with a runner-up at each position."""
    chain = [acceptance**level for level in range(depth + 1)]
    runners_up = [value * second_chance(acceptance) for value in chain[:-1]]
    return sorted(chain[1:] + runners_up, reverse=True)


def joined(have: Sequence[float], typical: Sequence[float]) -> Sequence[float]:
    """The values to expect once a typical tree is merged with the nodes at hand."""
    pairs = (sorted(pair) for pair in zip_longest(have, typical, fillvalue=0.0))
    return [high + _INDEPENDENCE * low * (1 - high) for low, high in pairs]


@dataclass(frozen=True)
class Forecast:
    """What asking one draft model for fresh trees would give."""

    rate: float
    depth: int
    values: Sequence[float]  # of one sequence's nodes that would be verified
    seconds: float  # until the trees arrive


def forecast(
    have: Values,
    acceptance: float,
    max_depth: int,
    cost: StepCost,
    draft_cost: StepCost,
    overhead: float,
    others: Values = (),
) -> Forecast:
    """Chooses the best depth. `others` are the batch's sequences that must wait too, but get no tree."""
    best = Forecast(0.0, 0, (), 0.0)
    for depth in range(1, max_depth + 1):
        typical, seconds = typical_values(acceptance, depth), overhead + depth * draft_cost.seconds(len(have))
        found = best_yield([*(joined(nodes, typical) for nodes in have), *others], cost, seconds)
        if found.rate <= best.rate:
            break
        best = Forecast(found.rate, depth, typical[: -(-found.nodes // len(have))], seconds)
    return best
