from paceline_engine.tree import ROOT, Tree
from paceline_verifier.speculation.history.segment import Match
from paceline_verifier.speculation.history.voting import vote


def first_guesses(*matches):
    tree = vote([Match(*each) for each in matches], 4)
    nodes = zip(tree.tokens, tree.parents, tree.probabilities, strict=True)
    return {token: probability for token, parent, probability in nodes if parent == ROOT}


def test_the_tree_branches_where_the_matches_part_with_the_most_frequent_first():
    tree = vote([Match(32, [1, 4]), *[Match(32, [1, 2, 3])] * 3], 3)
    assert tree.paths() == [(), (1,), (1, 2), (1, 2, 3), (1, 4)]
    assert round(tree.probabilities[1] / tree.probabilities[3], 6) == 3


def test_a_longer_match_outvotes_several_short_ones():
    guesses = first_guesses((16, [1]), *[(6, [2])] * 5)
    assert guesses[1] > 3 * guesses[2]
    assert sum(guesses.values()) < 1


def test_length_and_agreement_each_raise_the_probability():
    assert first_guesses((3, [1]))[1] < first_guesses((9, [1]))[1] < first_guesses((9, [1]), (9, [1]))[1] < 1


def test_a_match_whose_text_has_ended_does_not_vote_against_the_others():
    assert (
        vote([Match(9, [1, 2]), Match(9, [1])], 2).probabilities[1]
        == vote([Match(9, [1, 2])], 2).probabilities[1]
    )


def test_no_match_gives_no_tree():
    assert vote([], 4) == Tree()


def test_a_tree_is_no_deeper_than_asked():
    assert vote([Match(32, [1, 2, 3, 4])], 2).tokens == (1, 2)
