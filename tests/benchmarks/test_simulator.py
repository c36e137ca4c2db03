"""The policy's promises, in virtual time."""

from dataclasses import replace

import pytest

from benchmarks.simulator.replay import simulate
from benchmarks.simulator.scenarios import CPU, SCENARIOS
from benchmarks.simulator.traces import BUILT_IN, read_traces

TRACES = read_traces(BUILT_IN)


def speed_up(scenario):
    return (
        simulate(scenario, TRACES).tokens_per_second
        / simulate(scenario, TRACES, speculate=False).tokens_per_second
    )


def test_plain_decoding_takes_the_given_step_time_and_a_run_repeats_exactly():
    scenario = replace(SCENARIOS["one"], tasks=("editing",))
    plain = simulate(scenario, TRACES, speculate=False)
    assert plain.accepted_share == 0
    assert 1 / plain.tokens_per_second == pytest.approx(CPU.target.at([200]).seconds(1), rel=0.03)
    assert simulate(scenario, TRACES) == simulate(scenario, TRACES)


@pytest.mark.parametrize(
    ("name", "least"),
    [("one", 2.2), ("recovering", 1.5), ("useless", 0.98), ("sixteen", 0.99), ("long-short", 0.98)],
)
def test_speculation_gains_where_it_can_and_costs_next_to_nothing_elsewhere(name, least):
    assert speed_up(SCENARIOS[name]) > least


@pytest.mark.parametrize("name", ["target-timed-busy", "draft-timed-busy"])
def test_costs_that_were_timed_on_a_busy_machine_do_not_slow_the_first_answers(name):
    busy = replace(SCENARIOS[name], answer_tokens=32)
    calm = replace(busy, measured=None)
    assert simulate(busy, TRACES).tokens_per_second > 0.97 * simulate(calm, TRACES).tokens_per_second
