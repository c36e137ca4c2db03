"""The drafting policy, on snapshots made by hand."""

import random
from dataclasses import replace

import pytest

from paceline_engine.cost import StepCost
from paceline_verifier.settings import VerifierSettings
from paceline_verifier.speculation.policy import State, plan, plan_ahead
from paceline_verifier.speculation.snapshot import Candidate, Quote, SequenceState, Snapshot

TARGET = StepCost(floor=0.1, per_row=0.018)  # five rows cost about what one does
DRAFT = StepCost(floor=0.005, per_row=0.001)
SEQUENCE = SequenceState(produced=10, remaining=500, max_depth=16)
SURE = tuple(0.98**depth for depth in range(1, 9))


def candidate(index=0, draft="draft", acceptance=0.75, sequence=SEQUENCE, **quote):
    return Candidate(
        index=index,
        sequence=sequence,
        draft=draft,
        quote=Quote(**({"host": draft, "cost": DRAFT, "competes": True} | quote)),
        acceptance=acceptance,
        lasting_acceptance=acceptance,
    )


def snapshot(*candidates, prefill_rows=0, cost=TARGET, **settings):
    sequences = list({each.index: each.sequence for each in candidates}.values())
    return Snapshot(VerifierSettings(model="target", **settings), cost, sequences, candidates, prefill_rows)


def orders(*candidates, state=None, **options):
    return plan(snapshot(*candidates, **options), state or State())[0]


def test_a_good_draft_is_asked_for_about_the_cheap_rows_and_waited_for_briefly():
    (order,) = orders(candidate())
    assert (order.limits.cheap_nodes, order.max_catch_up, order.probe) == (4, 0, False)
    assert 3 * DRAFT.floor < order.seconds < TARGET.floor


@pytest.mark.parametrize(
    "unpaying",
    [
        candidate(acceptance=0.02),
        candidate(cost=TARGET),
        candidate(overhead=1.0),
        candidate(sequence=replace(SEQUENCE, values=SURE)),
        candidate(has_tree_ahead=True),
        candidate(cost=replace(DRAFT, per_cached=1e-5), context=30_000),
    ],
    ids=["useless", "slow", "far away", "lookup is sure", "it drafted ahead", "slow at this context"],
)
def test_a_draft_that_cannot_pay_is_not_asked(unpaying):
    assert orders(unpaying) == []


def test_nothing_is_asked_when_other_sequences_or_a_prefill_use_the_cheap_rows():
    assert len(orders(*map(candidate, range(2)))) == 2
    assert orders(*map(candidate, range(16))) == orders(candidate(), prefill_rows=20) == []


def test_a_long_context_that_only_adds_a_fixed_time_makes_a_slow_draft_pay():
    slow, cost = candidate(cost=TARGET), replace(TARGET, per_cached=2e-5)
    assert [len(orders(slow, cost=cost.at([context]))) for context in (100, 30_000)] == [0, 1]


def test_each_sequence_gets_the_best_draft_that_it_may_use():
    asked = orders(candidate(0, "poor", 0.6), candidate(0, "good", 0.8), candidate(1, "poor", 0.6))
    assert [(each.candidate.index, each.candidate.draft) for each in asked] == [(0, "good"), (1, "poor")]


def test_one_hard_passage_does_not_change_the_draft():
    usual = replace(candidate(0, "usual", 0.55), lasting_acceptance=0.8)
    assert orders(candidate(0, "other", 0.65), usual)[0].candidate.draft == "usual"


def test_a_draft_stays_useless_until_it_has_clearly_improved():
    state, found = State(), []
    for acceptance in (0.3, 0.1, 0.3, 0.5):
        state = plan(snapshot(candidate(acceptance=acceptance)), state)[1]
        found.append(("draft", True) in state.useless)
    assert found == [False, True, True, False]


def test_failing_at_sampled_requests_does_not_cost_greedy_ones_the_draft():
    sampled = candidate(1, acceptance=0.01, sequence=replace(SEQUENCE, greedy=False))
    assert [each.candidate.index for each in orders(candidate(), sampled)] == [0]


def test_probes_take_a_hundredth_of_the_time_and_go_to_each_draft_in_turn():
    both, state, probed = snapshot(candidate(0, "a", 0.02), candidate(0, "b", 0.02)), State(), []
    for _ in range(1000):
        asked, state = plan(both, state.after_step(TARGET.floor, 2.0))
        probed += [each.candidate.draft for each in asked if each.probe]
    assert probed == ["a", "b"] * (len(probed) // 2) + ["a"] * (len(probed) % 2)
    assert len(probed) * 4 * DRAFT.floor == pytest.approx(1000 * TARGET.floor / 100, rel=0.1)


def test_no_probe_is_made_where_even_a_good_draft_would_not_pay():
    assert orders(candidate(acceptance=0.02, cost=TARGET), state=State(probe_allowance=2.0)) == []


def test_a_draft_that_seems_too_slow_is_timed_again_at_the_start_and_once_a_minute():
    slow, state, probes = snapshot(candidate(cost=TARGET)), State.at_start(2.0), []
    for second in range(130):
        asked, state = plan(slow, state)
        probes += [second for each in asked if each.probe]
        state = state.after_step(1.0, 2.0)
    assert probes == [0, 60, 120]


def test_a_probe_is_given_the_time_that_its_context_takes():
    cost, state = replace(DRAFT, per_cached=1e-6), State(probe_allowance=2.0)
    (order,) = orders(candidate(acceptance=0.02, cost=cost, context=30_000), state=state)
    assert order.seconds > 2 * 4 * cost.at([30_000]).seconds(1)


def test_on_shared_cores_a_draft_reads_as_much_of_a_prompt_as_the_answer_should_repay():
    def read(remaining, typical=48.0):
        behind = candidate(sequence=replace(SEQUENCE, produced=1, remaining=remaining), backlog=5000)
        return [each.max_catch_up for each in orders(behind, state=State(typical_answer=typical))]

    assert read(1) == []
    assert 32 <= read(4)[0] < read(20)[0] < read(500, typical=500)[0] == 1500  # 3/4 of --max-draft-wait
    assert read(500, typical=5) == read(4)


def test_with_cores_of_its_own_a_draft_catches_up_in_the_background_and_is_not_waited_for():
    behind = snapshot(candidate(backlog=5000, competes=False), speculate_ahead="off")
    assert plan(behind, State())[0] == []
    assert [each.seconds for each in plan_ahead(behind, State(), 0.1)] == [0]


@pytest.mark.parametrize(
    ("mode", "quote", "drafts"),
    [
        ("auto", {"competes": False}, True),
        ("auto", {}, False),
        ("on", {}, True),
        ("off", {"competes": False}, False),
        ("on", {"works_ahead": False}, False),
    ],
)
def test_drafting_ahead_follows_the_setting_and_ends_in_time_for_the_next_step(mode, quote, drafts):
    asked = plan_ahead(snapshot(candidate(overhead=0.02, **quote), speculate_ahead=mode), State(), 0.1)
    assert [each.seconds for each in asked] == pytest.approx([0.08] * drafts)


def test_an_answer_that_was_cut_short_never_lowers_the_typical_length():
    assert State().after_answer(5, cut=True) == State()
    assert (
        State().after_answer(5, cut=False).typical_answer
        < 48
        < State().after_answer(99, cut=True).typical_answer
    )


def test_the_fixed_budget_asks_every_draft_whatever_it_costs():
    asked = orders(candidate(0, "a", 0.0), candidate(0, "b", cost=TARGET), speculation_budget="fixed")
    assert [each.limits.max_depth for each in asked] == [16, 16]


def test_any_snapshot_gets_orders_within_its_limits_and_the_same_ones_again():
    placed = 0
    for seed in range(300):
        dice = random.Random(seed)
        sequences = [
            SequenceState(
                produced=dice.randint(1, 99),
                remaining=(left := dice.randint(2, 40)),
                max_depth=min(16, left - 1),
            )
            for _ in range(dice.randint(1, 4))
        ]
        drafts = {
            name: StepCost(*(10 ** dice.uniform(-6, -1.5) for _ in range(2)), 1e-7, 1e-8) for name in "ab"
        }
        candidates = [
            candidate(
                index,
                name,
                dice.random(),
                each,
                cost=cost,
                competes=dice.random() < 0.5,
                backlog=dice.choice([1, 5, 900]),
                context=900,
            )
            for index, each in enumerate(sequences)
            for name, cost in drafts.items()
        ]
        shown, state = snapshot(*candidates, max_draft_wait=dice.choice([0.001, 2])), State(dice.random())
        asked, after = plan(shown, state)
        assert (asked, after) == plan(shown, state)
        assert len({(each.candidate.index, each.candidate.draft) for each in asked}) == len(asked)
        for order in asked:
            assert 0 < order.seconds <= shown.settings.max_draft_wait
            assert 1 <= order.shape[0] <= order.limits.max_depth <= order.candidate.sequence.max_depth
        placed += len(asked)
    assert placed > 300
