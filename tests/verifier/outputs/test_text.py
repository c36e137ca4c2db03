import random

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers

from paceline_verifier.outputs.text import Detokenizer, StopScanner
from tests.tiny import byte_tokenizer

BAD = "\N{REPLACEMENT CHARACTER}"
PIECES = ["one", " two", " ", "  ", "\n", "é", "삼", "겹", "🙂", ".", "</s>"]


def sentencepiece_style():
    """As Llama 2's: a mark for spaces, a leading space that decoding strips, and byte fallback."""
    tokens = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁onetw.", "▁t", "▁tw", "▁two"]
    merges = [("▁", "t"), ("▁t", "w"), ("▁tw", "o")]
    tokenizer = Tokenizer(
        models.BPE({token: at for at, token in enumerate(tokens)}, merges, byte_fallback=True)
    )
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(["</s>"])
    return tokenizer


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece"])
def tokenizer(request):
    return sentencepiece_style() if request.param == "sentencepiece" else byte_tokenizer().backend_tokenizer


def deltas(tokenizer, prompt, tokens):
    detokenizer = Detokenizer(tokenizer.decode, prompt)
    return [*map(detokenizer.push, tokens), detokenizer.rest()]


def test_deltas_join_to_the_text_that_follows_the_prompt(tokenizer):
    for seed in range(1000):
        dice = random.Random(seed)
        prompt, answer = ("".join(dice.choices(PIECES, k=dice.randint(1, 8))) for _ in range(2))
        before, after = tokenizer.encode(prompt).ids, tokenizer.encode(answer).ids
        joined = "".join(deltas(tokenizer, before, after))
        assert tokenizer.decode(before) + joined == tokenizer.decode(before + after), (prompt, answer)


def test_a_character_is_sent_whole_with_its_last_byte(tokenizer):
    prompt, answer = tokenizer.encode("🙂🙂").ids, tokenizer.encode("삼🙂").ids
    assert deltas(tokenizer, prompt, answer) == ["", "", "삼", "", "", "", "🙂", ""]


def test_a_space_survives_a_prompt_that_ends_in_many_special_tokens(tokenizer):
    prompt = tokenizer.encode("one" + "</s>" * 20).ids
    assert "".join(deltas(tokenizer, prompt, tokenizer.encode(" two").ids)) == " two"


def test_a_character_that_the_prompt_began_is_completed(tokenizer):
    tokens = tokenizer.encode("삼겹살🙂 two").ids
    for cut in (10, 11, 12):
        assert "".join(deltas(tokenizer, tokens[:cut], tokens[cut:])) == "🙂 two"


def test_an_answer_cut_inside_a_character_marks_only_that_one(tokenizer):
    assert (
        "".join(deltas(tokenizer, tokenizer.encode("one").ids, tokenizer.encode("삼겹").ids[:4]))
        == "삼" + BAD
    )


def test_text_goes_on_after_a_byte_that_fits_no_character(tokenizer):
    stray = tokenizer.encode("삼").ids[1]
    tokens = [*tokenizer.encode("겹").ids, stray, *tokenizer.encode(" two").ids]
    assert deltas(tokenizer, tokenizer.encode("one").ids, tokens) == ["", "", "겹", "", f"{BAD} two", ""]


def test_the_scanner_ends_at_the_first_complete_stop_string_however_the_text_is_cut():
    for seed in range(3000):
        dice = random.Random(seed)
        stops = ["".join(dice.choices("abc", k=dice.randint(1, 5))) for _ in range(dice.randint(0, 3))]
        pieces = ["".join(dice.choices("abc", k=dice.randint(0, 4))) for _ in range(6)]
        text = "".join(pieces)
        ends = [
            (end, end - len(stop))
            for end in range(len(text) + 1)
            for stop in stops
            if text[:end].endswith(stop)
        ]
        scanner, sent = StopScanner(stops), ""
        for piece in pieces:
            sent += "" if scanner.stopped else scanner.push(piece)
            assert not scanner.held or any(stop.startswith(scanner.held) for stop in stops)
        assert scanner.stopped == bool(ends)
        assert sent + scanner.held == (text[: min(ends)[1]] if ends else text)


def test_text_held_for_one_stop_string_is_not_searched_again_for_the_others():
    class Counted(str):
        comparisons = 0

        def startswith(self, text):
            Counted.comparisons += 1
            return super().startswith(text)

    length = 500
    scanner = StopScanner(["a" * length + "b", Counted("ac" * length)])
    assert not any(scanner.push("a") for _ in range(length))
    assert 0 < Counted.comparisons <= 2 * length


@pytest.mark.parametrize("kind", ["special tokens", "stray bytes", "bytes after a stray one"])
def test_a_long_run_without_text_is_not_decoded_again_for_each_token(tokenizer, kind):
    stray, length, decoded = tokenizer.encode("삼").ids[1], 3000, []
    run = {
        "special tokens": tokenizer.encode("</s>").ids * length,
        "stray bytes": [stray] * length,
        "bytes after a stray one": [stray, *tokenizer.encode("é").ids * (length // 2)],
    }[kind]
    prompt, tokens = tokenizer.encode("one").ids, [*run, *tokenizer.encode(" two").ids]
    detokenizer = Detokenizer(lambda ids: decoded.append(len(ids)) or tokenizer.decode(ids), prompt)
    text = "".join([*map(detokenizer.push, tokens), detokenizer.rest()])
    assert "one" + text == tokenizer.decode(prompt + tokens)
    assert sum(decoded) < 50 * length


@pytest.mark.parametrize("length", [31, 32, 33, 500])
def test_text_goes_on_at_once_after_a_long_run_without_any(tokenizer, length):
    prompt, word = tokenizer.encode("one").ids, tokenizer.encode(" two").ids
    special, stray = tokenizer.encode("</s>").ids[0], tokenizer.encode("삼").ids[1]
    assert deltas(tokenizer, prompt, [special] * length + word)[-2:] == [" two", ""]
    assert deltas(tokenizer, prompt, [stray] * length + word)[-2:] == [BAD * length + " two", ""]
