import pytest

from paceline_engine.errors import ModelError
from paceline_engine.vocabulary import Vocabulary, compare


def vocabulary(tokens):
    """One character a token; capitals are added tokens."""
    return Vocabulary(tuple(tokens), frozenset(i for i, token in enumerate(tokens) if token.isupper()))


def test_an_id_without_a_token_is_a_gap():
    assert Vocabulary.of({"c": 2, "a": 0}, [2]) == Vocabulary(("a", "", "c"), frozenset({2}))


def test_the_digest_depends_on_the_map_alone():
    assert Vocabulary.of({"a": 0, "b": 0}, []).digest == Vocabulary.of({"b": 0, "a": 0}, [0]).digest
    assert vocabulary(["ab", "c"]).digest != vocabulary(["a", "bc"]).digest


@pytest.mark.parametrize(("target", "draft"), [("ab", "ab"), ("abX", "ab"), ("ab", "abXY")])
def test_extra_added_tokens_are_compatible(target, draft):
    assert compare("big", vocabulary(target), "small", vocabulary(draft)) == []


@pytest.mark.parametrize(("target", "draft"), [("abc", "abd"), ("abc", "ab"), ("ab", "abc"), ("abX", "abc")])
def test_an_ordinary_token_that_differs_is_refused(target, draft):
    with pytest.raises(ModelError, match=r"draft small and the target big .* 1 id differs \(id 2 is"):
        compare("big", vocabulary(target), "small", vocabulary(draft))


def test_a_refusal_counts_all_differences_and_shows_the_first_few():
    with pytest.raises(
        ModelError, match=r"8 ids differ .*id 4 is 'e' in the target and 'd' in the draft; \.\.\."
    ):
        compare("big", vocabulary("abcdefgh"), "small", vocabulary("hgfedcba"))
