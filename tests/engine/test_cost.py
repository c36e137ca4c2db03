import pytest

from paceline_engine.cost import StepCost, measure_cost
from tests.engine.running import load
from tests.tiny import byte_tokenizer, save_tiny


def test_a_few_rows_are_free_and_many_cost_in_proportion():
    cost = StepCost(floor=0.125, per_row=1 / 64)
    assert cost.seconds(1) == pytest.approx(0.125, rel=0.02)
    assert cost.seconds(640) == pytest.approx(10, rel=0.02)
    assert (cost.free_rows, cost.rows_within(1)) == (8, 64)


def test_both_limits_are_learned_from_steps():
    truth, cost = StepCost(0.1, 0.01), StepCost(0.03, 0.02)
    for rows in [1, 4, 60] * 100:
        cost.observe(rows, truth.seconds(rows))
    assert (cost.floor, cost.per_row) == pytest.approx((0.1, 0.01), rel=0.05)


@pytest.mark.parametrize("seconds", [0, 1000])
def test_one_freak_step_changes_little(seconds):
    cost = StepCost(0.1, 0.01)
    cost.observe(1, seconds)
    assert cost.seconds(1) == pytest.approx(0.1, rel=0.2)


def test_a_model_with_a_very_short_context_can_be_measured(tmp_path):
    cost = measure_cost(load(save_tiny(tmp_path, "gpt2", max_position_embeddings=8)))
    assert 0 < cost.seconds(1) < cost.seconds(1000)


def test_more_rows_read_more_experts_until_all_are_read(tmp_path):
    cost = measure_cost(load(save_tiny(tmp_path, "mixtral", num_local_experts=8, num_experts_per_tok=2)))
    experts = 2 * 8 * 3 * 64 * 100
    others = 2 * 64 * (64 + 32 + 32 + 64) + 64 * len(byte_tokenizer())
    assert (cost.in_experts, cost.experts_used) == pytest.approx((experts / (experts + others), 0.25))
    sparse = StepCost(floor=1.0, per_row=1e-12, in_experts=1.0, experts_used=0.25)
    assert [sparse.seconds(rows) for rows in (1, 2, 100)] == pytest.approx([1, 1.75, 4])


def test_the_row_that_opens_a_tile_costs_most():
    cost = StepCost(floor=0.1, per_row=0.02, tile_rows=6)
    added = {rows: cost.seconds(rows) - cost.seconds(rows - 1) for rows in range(2, 19)}
    assert sorted(added, key=added.get)[-2:] == [7, 13]
    assert min(added.values()) > 0
    assert cost.seconds(600) == StepCost(floor=0.1, per_row=0.02).seconds(600)
