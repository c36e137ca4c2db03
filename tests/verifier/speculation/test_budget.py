import itertools
import random
from dataclasses import replace

import pytest

from paceline_engine.cost import StepCost
from paceline_verifier.speculation.budget import MARGIN, best_yield, forecast, share_rows, typical_values

TARGET = StepCost(floor=0.1, per_row=0.018)  # five rows cost about what one does
DRAFT = StepCost(floor=0.005, per_row=0.0015)


def plain_rate(batch):
    return batch / TARGET.seconds(batch)


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.parametrize("bucketed", [False, True])
def test_the_chosen_nodes_are_the_best_of_all_choices_across_the_batch(seed, bucketed):
    rng = random.Random(seed)
    values = [sorted((rng.random() for _ in range(rng.randrange(5))), reverse=True) for _ in range(3)]
    cost = StepCost(0.1, rng.choice([0.005, 0.015, 0.04]), tile_rows=rng.choice([1, 3, 6]))
    if bucketed:
        cost = replace(cost, tile_rows=1, buckets={4: 1.0, 8: 0.9, 16: 0.7})

    def rate(counts):
        gain = sum(sum(nodes[:count]) for nodes, count in zip(values, counts, strict=True))
        return (3 + gain / MARGIN) / cost.seconds(3 + sum(counts))

    best = max(map(rate, itertools.product(*(range(len(nodes) + 1) for nodes in values))))
    assert best_yield(values, cost).rate == pytest.approx(best)
    assert rate(share_rows(values, cost, best, rows=3, spare=100)) == pytest.approx(best)


def test_rows_go_to_the_sequence_that_is_surer():
    values = [[0.2, 0.1, 0.05], [0.95, 0.9, 0.85]]
    assert share_rows(values, TARGET, best_yield(values, TARGET).rate, rows=2, spare=100) == [0, 3]


def test_a_step_never_takes_more_than_its_spare_tokens():
    assert share_rows([[1.0] * 8, [1.0] * 8], TARGET, rate=0, rows=2, spare=3) in ([3, 0], [0, 3])


def test_a_step_full_of_prefill_takes_only_nodes_that_are_worth_a_whole_row():
    values = [[0.9, 0.3, 0.2]]
    rate = best_yield(values, TARGET).rate
    assert share_rows(values, TARGET, rate, rows=1, spare=9) == [3]
    assert share_rows(values, TARGET, rate, rows=100, spare=9) == [1]


def test_depth_falls_to_nothing_as_the_load_rises():
    nodes = [len(forecast([()] * batch, 0.75, 16, TARGET, DRAFT, 0.0).values) for batch in (1, 2, 4, 16)]
    assert nodes == sorted(nodes, reverse=True)
    assert (nodes[0] >= 4, nodes[-1]) == (True, 0)
    assert forecast([()] * 16, 0.75, 16, TARGET, DRAFT, 0.0).rate < plain_rate(16)


@pytest.mark.parametrize(
    ("acceptance", "draft", "overhead", "pays"),
    [
        (0.75, DRAFT, 0.0, True),
        (0.01, DRAFT, 0.0, False),
        (0.75, TARGET, 0.0, False),
        (0.75, DRAFT, 1.0, False),
    ],
    ids=["good", "useless", "as slow as the target", "far away"],
)
def test_asking_pays_only_for_a_good_cheap_near_draft(acceptance, draft, overhead, pays):
    assert (forecast([()], acceptance, 16, TARGET, draft, overhead).rate > plain_rate(1) * MARGIN) == pays


def test_a_sequence_with_a_sure_lookup_gains_nothing_by_waiting():
    have = [[0.98**depth for depth in range(1, 9)]]
    assert forecast(have, 0.75, 16, TARGET, DRAFT, 0.0).rate < best_yield(have, TARGET).rate


@pytest.mark.parametrize("acceptance", [0.0, 0.1, 0.5, 0.9, 1.0])
def test_a_typical_tree_promises_what_a_draft_of_that_acceptance_delivers(acceptance):
    """The tree has a first and a second guess at each level, and continues only under the first."""
    dice, accepted, rounds = random.Random(0), 0, 20_000
    for _ in range(rounds):
        for _ in range(4):
            if dice.random() >= acceptance:
                accepted += dice.random() < acceptance * 2 / 3
                break
            accepted += 1
    values = typical_values(acceptance, 4)
    assert values == sorted(values, reverse=True)
    assert sum(values) == pytest.approx(accepted / rounds, abs=0.03)


def test_a_long_context_makes_rows_dearer_and_trees_smaller():
    cost = StepCost(0.1, 0.005, per_cached=1e-7, per_attended=2e-6)
    values = [[0.8**depth for depth in range(1, 17)]]
    assert best_yield(values, cost.at([30_000])).nodes < best_yield(values, cost.at([30])).nodes / 2


def test_a_tree_must_pay_for_the_experts_that_it_touches():
    sparse = StepCost(floor=0.1, per_row=0.001, in_experts=0.9, experts_used=0.25)
    unsure, sure = [[0.4, 0.2]], [[0.5] * 20]
    assert best_yield(unsure, StepCost(0.1, 0.001)).nodes == 2
    assert best_yield(unsure, sparse).nodes == 0
    # Its first nodes lose, and its later ones find their experts already read.
    best = best_yield(sure, sparse)
    assert share_rows(sure, sparse, best.rate, rows=1, spare=99) == [best.nodes] == [20]
