import pytest

from paceline_verifier.speculation.history.rejoining import Follower
from paceline_verifier.speculation.history.segment import Match

COMMA = 0  # ends every field
EARLIER = [1, 2, COMMA, 3, 4, COMMA, 5, 6, COMMA, 7]
PROMPT = [9] * 20


def following(length=20):
    follower = Follower()
    follower.extend(PROMPT, [Match(length, EARLIER)])
    return follower


@pytest.mark.parametrize(
    "value", [[8], [8, 8, 8], [4, 8], []], ids=["replaced", "longer", "inserted", "deleted"]
)
def test_after_another_value_the_next_field_outranks_a_short_match(value):
    elsewhere = Match(2, [3, 4])
    best, *others = following().extend([*PROMPT, 1, 2, COMMA, 3, *value, COMMA], [elsewhere])
    assert (best.continuation, others) == ([5, 6, COMMA, 7], [elsewhere])


def test_a_detour_may_last_several_rounds_and_be_followed_by_another():
    follower = following(32)
    assert follower.extend([*PROMPT, 1, 8], []) == []
    assert follower.extend([*PROMPT, 1, 8, COMMA], []) == [Match(9, EARLIER[3:])]
    assert follower.extend([*PROMPT, 1, 8, COMMA, 3, 8, COMMA], []) == [Match(3, EARLIER[6:])]


def test_a_match_that_the_search_finds_again_does_not_vote_twice():
    found = [Match(22, EARLIER[2:])]
    assert following().extend([*PROMPT, 1, 2], found) == found


def test_neither_a_short_match_nor_a_long_detour_is_followed():
    assert following(3).extend([*PROMPT, 1, 8, COMMA], []) == []
    assert following().extend([*PROMPT, 1, *[8] * 20, COMMA], []) == []
