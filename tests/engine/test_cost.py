from types import SimpleNamespace

import pytest

from paceline_engine.batch import Span
from paceline_engine.cost import StepCost, measure_cost
from tests.engine.running import load
from tests.tiny import byte_tokenizer, save_tiny


def test_a_few_rows_are_free_and_many_cost_in_proportion():
    cost = StepCost(floor=0.125, per_row=1 / 64)
    assert cost.seconds(1) == pytest.approx(0.125, rel=0.02)
    assert cost.seconds(640) == pytest.approx(10, rel=0.02)
    assert (cost.free_rows, cost.prefill_rows(1)) == (8, 64)


def step(rows, context=0, sequences=1):
    return [Span([0] * rows, context, ())] * sequences


def test_both_limits_are_learned_from_steps():
    truth, cost = StepCost(0.1, 0.01), StepCost(0.03, 0.02)
    for rows in [1, 4, 60] * 100:
        cost.observe(step(rows), truth.seconds(rows))
    assert (cost.floor, cost.per_row) == pytest.approx((0.1, 0.01), rel=0.05)


def test_each_buckets_time_is_learned_from_its_steps():
    times = {1: 0.010, 8: 0.010, 16: 0.016, 32: 0.017, 128: 0.040}  # no roofline has this shape
    cost = StepCost(0.02, 0.0002, buckets=dict.fromkeys(times, 1.0))
    for rows, bucket in [(1, 1), (5, 8), (9, 16), (32, 32), (40, 128)] * 100:
        cost.observe(step(rows), times[bucket])
    assert [cost.seconds(rows) for rows in (1, 2, 16, 17, 128)] == pytest.approx([*times.values()], rel=0.01)
    assert [cost.rows_alike(rows) for rows in (1, 8, 20, 128)] == [7, 8, 12, 1]


def test_the_terms_follow_the_bucket_in_use():
    cost = StepCost(0.001, 1e-6, buckets={1: 1.0, 4: 1.0, 8: 1.0})
    for _ in range(100):
        cost.observe(step(4), 0.002)
    assert cost.floor == pytest.approx(0.002, rel=0.02)


def test_long_contexts_are_learned_without_changing_what_short_ones_cost():
    truth, cost = StepCost(0.1, 0.01, 1e-5, 2e-6), StepCost(0.1, 0.01, 3e-6, 4e-7)
    steps = [step(1), step(40), step(1, 20_000), step(8, 20_000), step(1, 4000, 8), step(200, 9000)]
    for spans in steps * 60:
        cost.observe(spans, truth.seconds_of(spans))
    assert truth.seconds_of(step(1, 20_000)) == pytest.approx(0.34, rel=0.01)
    assert [cost.seconds_of(spans) for spans in steps] == pytest.approx(
        [truth.seconds_of(spans) for spans in steps], rel=0.05
    )


def test_a_cost_for_each_sequence_is_not_mistaken_for_attention():
    truth, cost = StepCost(0.08, 0.006, 4e-6, 3e-7), StepCost(0.08, 0.006, 4e-6, 3e-7)
    for spans in [step(1, 100), step(1, 100, 16), step(64)] * 2000:
        cost.observe(spans, truth.seconds_of(spans) + 0.003 * len(spans))
    assert (cost.per_cached, cost.per_attended) == pytest.approx(
        (truth.per_cached, truth.per_attended), rel=0.1
    )


@pytest.mark.parametrize("start", [0, 30_000])
def test_a_prefill_chunk_takes_the_time_that_it_was_sized_for(start):
    cost = StepCost(0.01, 0.001, per_attended=1e-6)
    rows = cost.prefill_rows(2.0, start)
    assert cost.prefill_seconds(rows, start) <= 2.0 < cost.prefill_seconds(rows + 1, start)
    assert cost.seconds_of(step(rows, start)) == pytest.approx(2.0, rel=0.02)


@pytest.mark.parametrize("seconds", [0, 1000])
def test_one_freak_step_changes_little(seconds):
    cost = StepCost(0.1, 0.01)
    cost.observe(step(1), seconds)
    assert cost.seconds(1) == pytest.approx(0.1, rel=0.2)


@pytest.mark.parametrize("steps", [[step(200)], [step(1), step(1)]])
def test_costs_timed_on_a_busy_machine_give_way_to_a_wide_step_or_two_narrow_ones(steps):
    truth, cost = StepCost(0.1, 0.01, 1e-6, 1e-7), StepCost(0.4, 0.04, 4e-6, 4e-7)
    for spans in steps:
        cost.observe(spans, truth.seconds_of(spans))
    far = step(len(steps[0][0].tokens), 20_000)
    assert cost.seconds_of(steps[0]) == pytest.approx(truth.seconds_of(steps[0]), rel=0.1)
    assert cost.seconds_of(far) < 1.5 * truth.seconds_of(far)


@pytest.mark.parametrize(("context", "widest"), [(8, 8), (64, 24)])
def test_measuring_finds_a_models_costs_within_its_context(tmp_path, monkeypatch, context, widest):
    runner = load(save_tiny(tmp_path, "gpt2", max_position_embeddings=context))
    run, truth, rows, clock = runner.run, StepCost(0.1, 0.03), [], SimpleNamespace(now=0.0)

    def timed(spans):
        rows.append(len(spans[0].tokens))
        clock.now += truth.seconds(rows[-1]) + (len(rows) == 1)  # the first step is cold
        return run(spans)

    monkeypatch.setattr(runner, "run", timed)
    monkeypatch.setattr("paceline_engine.cost.time", SimpleNamespace(perf_counter=lambda: clock.now))
    cost = measure_cost(runner)
    assert max(rows) == widest
    assert (cost.floor, cost.per_row) == pytest.approx((0.1, 0.03), rel=0.02)
    # Two layers of keys and values, 64 wide, in fp32.
    assert cost.per_cached == pytest.approx(cost.floor * (2 * 2 * 64 * 4) / runner.weight_bytes)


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
