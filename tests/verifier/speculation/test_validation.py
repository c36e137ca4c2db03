import math
import random

import pytest

from paceline.internal.v1 import draft_pb2 as pb
from paceline_engine.drafting.rejection import shape_parents
from paceline_engine.tree import Tree, depths
from paceline_verifier.speculation.draft import Guess, merge
from paceline_verifier.speculation.remote.drawn import read_distributions
from paceline_verifier.speculation.remote.validation import (
    BadReply,
    read_cost,
    read_tree,
)

DRAWN = Tree((1, 1, 2), (-1, -1, 0), (0.5, 0.5, 0.5))
ROW = ([1, 2], [0.5, 0.5])


def read_rows(rows, tree=DRAWN):
    return read_distributions(
        [pb.Distribution(tokens=tokens, weights=weights) for tokens, weights in rows], tree, [2, 1], 100
    )


def test_a_tree_is_either_refused_or_safe_to_verify():
    passed = 0
    for seed in range(3000):
        dice = random.Random(seed)
        count = dice.randint(0, 5)
        lists = {
            "tokens": dice.choices(range(8), k=count),
            "parents": [dice.randrange(-1, node) for node in range(count)],
            "probabilities": dice.choices([0, 0.5, 1], k=count),
        }
        flaws = {"tokens": [-1, 8], "parents": [-2, count], "probabilities": [-0.1, 1.5, math.nan, math.inf]}
        if flawed := dice.choice([None, *lists]):
            at = dice.randint(0, count)  # at the end, it lengthens the list
            lists[flawed][at : at + 1] = [dice.choice(flaws[flawed])]
        if flawed or count > 4:
            with pytest.raises(BadReply):
                read_tree(pb.DraftTree(**lists), 8, 4)
        else:
            tree = read_tree(pb.DraftTree(**lists), 8, 4)
            assert list(tree.tokens) == lists["tokens"]
            assert max(depths(merge([Guess("", tree, tree.probabilities)], 2).tree.parents), default=0) <= 2
            passed += 1
    assert passed > 100


def test_a_node_cannot_be_its_own_parent():
    with pytest.raises(BadReply, match="parent"):
        read_tree(pb.DraftTree(tokens=[1], parents=[0], probabilities=[1]), 8, 4)


def test_a_shape_is_laid_out_breadth_first():
    assert shape_parents([2, 1, 2]) == (-1, -1, 0, 1, 2, 2, 3, 3)


def test_each_node_of_a_drawn_tree_gets_its_parents_row_and_the_tree_may_end_early():
    assert [row.tokens for row in read_rows([ROW, ([2], [1])])] == [(1, 2), (1, 2), (2,)]


@pytest.mark.parametrize(
    ("rows", "problem"),
    [
        ([ROW], "one distribution for each parent"),
        ([ROW, ([2, 2], [0.5, 0.5])], "repeats a token"),
        ([ROW, ([2], [0.5, 0.5])], "wrong size"),
        ([ROW, (range(65), [1 / 65] * 65)], "wrong size"),
        ([ROW, ([2, 100], [0.5, 0.5])], "outside"),
        ([ROW, ([2, 3], [0, 1])], "not positive"),
        ([ROW, ([2], [math.nan])], "not positive"),
        ([ROW, ([2], [0.5])], "sum of 1"),
        ([ROW, ([3], [1])], "not in the distribution"),
    ],
)
def test_unusable_distributions_are_refused(rows, problem):
    with pytest.raises(BadReply, match=problem):
        read_rows(rows)


def test_a_drawn_tree_of_another_shape_is_refused():
    with pytest.raises(BadReply, match="shape"):
        read_rows([ROW, ROW], Tree((1, 2), (-1, 0), (0.5, 0.5)))


@pytest.mark.parametrize("floor", [math.nan, -1, 0, math.inf])
@pytest.mark.parametrize("row", [math.nan, -1, 0, math.inf])
def test_any_claimed_cost_gives_finite_times(floor, row):
    assert 0 < read_cost(pb.StepCost(floor_seconds=floor, row_seconds=row)).seconds(100_000) < math.inf
