import pytest

from paceline_engine.drafting.calibration import CLASSES, Calibration, node_class
from paceline_engine.tree import ROOT, Tree

GUESS = Tree((1, 2), (ROOT, ROOT), (0.85, 0.12))


def taught(tokens, tree=GUESS):
    calibration = Calibration()
    for token in tokens:
        calibration.observe(tree, [token])
    return calibration


def test_every_probability_has_a_class_and_every_class_is_used():
    classes = {node_class(step / 100, first) for step in range(101) for first in (True, False)}
    assert classes == set(range(CLASSES))


def test_at_first_a_draft_is_taken_at_its_word():
    assert Calibration().chances(GUESS) == pytest.approx(GUESS.probabilities, abs=0.06)


def test_chances_approach_what_is_observed():
    assert taught([1, 2, 1, 3] * 100).chances(GUESS) == pytest.approx([0.5, 0.25], abs=0.05)


def test_a_source_that_turns_useless_and_then_useful_is_noticed():
    history = [1] * 300 + [3] * 40
    assert taught(history).chances(GUESS)[0] < 0.35
    assert taught(history + [1] * 40).chances(GUESS)[0] > 0.7


def test_nodes_under_a_rejected_one_teach_nothing():
    chain, calibration = Tree((1, 2), (ROOT, 0), (0.85, 0.35)), Calibration()
    calibration.observe(chain, [3, 2])
    assert calibration.table == taught([3], chain.select([0])).table


def test_ageing_gives_a_failed_source_another_chance():
    calibration = taught([3] * 100)
    before = calibration.chances(GUESS)[0]
    calibration.age()
    assert calibration.chances(GUESS)[0] > 2 * before


def test_giving_no_guess_counts_as_a_miss():
    calibration = Calibration()
    for _ in range(50):
        calibration.observe_nothing()
    assert calibration.first_child_rate < 0.1


def test_a_hard_passage_hardly_moves_the_lasting_rate():
    calibration = taught([1, 1, 1, 3] * 75 + [3] * 12)
    assert calibration.first_child_rate < 0.45
    assert calibration.lasting_rate == pytest.approx(0.7, abs=0.03)
