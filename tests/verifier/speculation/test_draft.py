import random
from dataclasses import replace

import pytest

from paceline_engine.tree import ROOT, Distribution, Tree
from paceline_verifier.speculation.draft import Guess, merge


def guess(source, tokens, parents, chances, drawn_from=()):
    return Guess(source, Tree(tuple(tokens), tuple(parents), tuple(chances)), chances, drawn_from)


def paths(tree):
    found = {ROOT: ()}
    for node, (token, parent) in enumerate(zip(tree.tokens, tree.parents, strict=True)):
        found[node] = (*found[parent], token)
    return list(found.values())[1:]


def test_a_path_that_two_sources_share_is_one_node_credited_to_the_surer():
    draft = merge([guess("a", [1, 2], [-1, 0], [0.5, 0.2]), guess("b", [1, 3], [-1, 0], [0.6, 0.5])], 4)
    assert paths(draft.tree) == [(1,), (1, 3), (1, 2)]
    shared = 2.5 / 3.5  # odds of 1 and of 1.5; its children's are 1 and 0.25
    assert draft.values == pytest.approx([shared, shared / 2.25, shared * 0.25 / 2.25])
    assert draft.sources == ("b", "b", "a")


@pytest.mark.parametrize(("chance", "winner"), [(0.6, 1), (0.97, 2)])
def test_a_lookup_outranks_a_draft_model_only_when_it_is_sure(chance, winner):
    lookup = replace(guess("lookup", [2], [-1], [chance]), secondary=True)
    assert merge([lookup, guess("model", [1], [-1], [0.5])], 4).tree.tokens[0] == winner
    assert merge([lookup], 4).values == pytest.approx([chance])


def test_equal_draws_stay_separate_trials():
    row = Distribution((1,), (1.0,))
    draft = merge([guess("a", [1, 1], [-1, -1], [0.5, 0.2], [row, row]), guess("b", [1], [-1], [0.1])], 4)
    assert (draft.tree.tokens, draft.drawn_from) == ((1, 1, 1), (row, row, None))


def test_hopeless_nodes_are_left_out_unless_all_are_wanted():
    guesses = [guess("a", [1, 2], [-1, 0], [0.5, 0.001])]
    assert [len(merge(guesses, 4, keep_all=keep_all).tree) for keep_all in (False, True)] == [1, 2]


def test_any_merge_holds_each_path_once_best_first_and_any_prefix_of_it_is_a_tree():
    for seed in range(300):
        dice, guesses = random.Random(seed), []
        for source in "abc":
            count = dice.randint(0, 10)
            parents = [dice.randrange(ROOT, node) for node in range(count)]
            chances = [dice.choice([0, 1, dice.random()]) for _ in range(count)]
            guesses.append(guess(source, dice.choices(range(3), k=count), parents, chances))
        depth = dice.randint(0, 4)
        draft = merge(guesses, depth, keep_all=True)
        wanted = {path for each in guesses for path in paths(each.tree) if len(path) <= depth}
        assert sorted(paths(draft.tree)) == sorted(wanted)
        assert list(draft.values) == sorted(draft.values, reverse=True)
        for parent, value in [(ROOT, 1), *enumerate(draft.values)]:
            below = (
                each for each, above in zip(draft.values, draft.tree.parents, strict=True) if above == parent
            )
            assert sum(below) <= value + 1e-9
        for count in range(len(wanted) + 2):
            assert paths(draft.first(count).tree) == paths(draft.tree)[:count]
