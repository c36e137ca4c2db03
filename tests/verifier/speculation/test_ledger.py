import pytest

from paceline_engine.cost import StepCost
from paceline_verifier.api.speculation_status import speculation_status
from paceline_verifier.speculation.ledger import Ledger

COST = StepCost(floor=1.0, per_row=1 / 8)


def figures(source):
    return source.rounds, source.acceptance_rate, source.tokens_per_round, source.estimated_speedup


def test_sources_that_share_a_round_each_get_their_own_tokens_and_costs():
    ledger = Ledger()
    ledger.waited("a", "small", 0.3, in_vain=False)
    ledger.step_started(["a"], token_seconds=1.0, node_seconds=0.05)
    ledger.verified("a", ("small", "small", "lookup", "small"), [0, 1, 2])
    ledger.waited("a", "small", 0.5, in_vain=True)
    ledger.step_started(["a"], token_seconds=1.0, node_seconds=0.0)
    ledger.close("a")
    status = speculation_status(ledger, COST)
    lookup, small = status.sources
    assert figures(lookup) == pytest.approx((1, 1, 2, 3 / 2.05))
    assert figures(small) == pytest.approx((1, 2 / 3, 3, 4 / 2.95))
    assert figures(status.total) == pytest.approx((1, 3 / 4, 4, 5 / 3))  # five tokens in three seconds
    assert (lookup.missed_deadlines, small.missed_deadlines) == (0, 1)


def test_a_running_request_shows_nothing_even_when_another_ends():
    ledger = Ledger()
    ledger.step_started(["running", "ended"], 1.0, 0.0)
    ledger.verified("running", ("lookup",), [0])
    assert not speculation_status(ledger, COST).total.HasField("estimated_speedup")
    ledger.close("ended")
    status = speculation_status(ledger, COST)
    assert (list(status.sources), status.total.rounds, status.total.estimated_speedup) == ([], 0, 1)


def test_a_draft_that_was_never_worth_asking_is_listed_with_its_cost():
    ledger = Ledger()
    ledger.quoted("large", 3.0, 0.25)
    (large,) = speculation_status(ledger, COST).sources
    assert (large.name, large.step_seconds, large.delay_seconds) == ("large", 3.0, 0.25)
    assert not large.HasField("acceptance_rate")


@pytest.mark.parametrize(
    "cost",
    [COST, StepCost(1.0, 1.0), StepCost(1.0, 1 / 300), StepCost(1.0, 0.01, in_experts=0.9, experts_used=0.1)],
)
def test_cheap_rows_are_those_of_the_largest_step_within_one_and_a_half_times_the_smallest(cost):
    rows = speculation_status(Ledger(), cost).cheap_rows
    assert cost.seconds(rows) <= 1.5 * cost.seconds(1) < cost.seconds(rows + 1)
