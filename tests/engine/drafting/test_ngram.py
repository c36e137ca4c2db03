import itertools
import random

from paceline_engine.drafting.ngram import NgramMatcher


def look_up(tokens, depth):
    return NgramMatcher(tokens).guess(tokens, depth)


def test_nothing_is_guessed_after_a_new_token():
    assert not look_up([1, 2, 3], 4)


def test_the_guess_is_what_followed_the_longest_match():
    tree = look_up([1, 2, 3, 10, 11, 9, 2, 3, 20, 21, 1, 2, 3], 2)
    assert (tree.tokens, tree.parents) == ((10, 11), (-1, 0))


def test_a_loop_goes_on_looping():
    assert look_up([5, 1, 2, 1, 2], 5).tokens == (1, 2, 1, 2, 1)


def test_a_longer_match_is_trusted_more():
    text = list(range(20))
    short, long = (look_up([*text, 99, *text[start:10]], 1) for start in (9, 0))
    assert short.tokens == long.tokens == (10,)
    assert short.probabilities < long.probabilities


def test_a_prediction_lines_up_with_the_output_and_not_the_prompt():
    lookup = NgramMatcher([7, 8, 7, 9], skip=2)
    assert lookup.guess([7, 8], 3).tokens == (7, 8, 7)
    assert lookup.guess([7, 8, 7], 9).tokens == (8, 7, 9)


def test_a_repetitive_prediction_is_followed_to_its_end_without_a_wrong_guess():
    prediction = [token for line in range(40) for token in (*range(40), 100 + line)]
    lookup = NgramMatcher(prediction)
    for done in range(1, len(prediction), 5):
        assert list(lookup.guess(prediction[:done], 4).tokens) == prediction[done : done + 4]


def test_a_guess_is_made_exactly_when_the_last_token_came_before_and_it_followed_that_token():
    for seed in range(200):
        dice, tokens = random.Random(seed), []
        lookup = NgramMatcher(tokens)
        for _ in range(20):
            tokens += dice.choices(range(12), k=dice.randint(1, 4))
            depth = dice.randint(1, 6)
            tree = lookup.guess(tokens, depth)
            assert len(tree) == (depth if tokens[-1] in tokens[:-1] else 0)
            assert not tree or (tokens[-1], tree.tokens[0]) in itertools.pairwise(tokens)


def test_a_match_may_end_in_draft_tokens_that_are_not_part_of_the_text():
    tokens = [1, 2, 3, 4, 5, 9, 1]
    assert NgramMatcher(tokens).continuation(tokens, 2, path=[2, 3]) == (3, [4, 5])
