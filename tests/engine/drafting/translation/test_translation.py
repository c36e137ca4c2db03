"""Translation without a model, against the tokenizers' own encodings of whole texts."""

import functools
import itertools
import json
import random

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from paceline_engine.drafting.goals import Goal
from paceline_engine.drafting.growth import Limits, Node
from paceline_engine.drafting.translation.byte_tokenizer import ByteTokenizer
from paceline_engine.drafting.translation.choosing import Chooser
from paceline_engine.drafting.translation.context import Retokenizer
from paceline_engine.drafting.translation.projection import Projection
from paceline_engine.drafting.translation.reader import Reader
from paceline_engine.drafting.translation.translator import Translator
from paceline_engine.errors import ModelError
from paceline_engine.sampling.sampler import Sampling, top_tokens_by_sorting
from paceline_engine.vocabulary import check_translatable, tokenizer_json
from tests.trained_tokenizers import KINDS, TEXT, ids_of, trained

GREEDY = Chooser(Sampling(), {}, (), 0)


@functools.cache
def bytes_of(kind):
    return ByteTokenizer(kind, tokenizer_json(trained(kind)))


def random_text(rng, parts=25):
    starts = [rng.randrange(len(TEXT)) for _ in range(parts)]
    return " A" + "".join(TEXT[start : start + rng.randint(1, 20)] for start in starts) + " end"


def read_in_rounds(translator, tokens, rng):
    context, read, at = Retokenizer(translator.draft, 8), [], 0
    while at < len(tokens):
        start, at = at, at + rng.randint(1, 6)
        read += context.extend(b"".join(map(translator.for_draft, tokens[start:at])))
    return read + context.held


@pytest.mark.parametrize(("target", "draft"), list(itertools.permutations(KINDS, 2)))
def test_a_context_read_in_rounds_has_the_drafts_own_tokens(target, draft):
    translator, rng = Translator(bytes_of(target), bytes_of(draft)), random.Random(target + draft)
    for _ in range(4):
        text = random_text(rng)
        assert read_in_rounds(translator, ids_of(target, text), rng) == ids_of(draft, text)


@pytest.mark.parametrize("kind", KINDS)
def test_guessed_text_gets_the_tokens_that_it_has_in_the_whole_text(kind):
    translator, rng = Translator(bytes_of(kind), bytes_of("bytes")), random.Random(kind)
    for _ in range(30):
        tokens = ids_of(kind, random_text(rng, parts=4))
        cut = rng.randrange(2, len(tokens))
        before, rest = (b"".join(map(translator.target_piece, each)) for each in (tokens[:cut], tokens[cut:]))
        assert translator.guess(before, rest) == (tuple(tokens[cut:]), True)


@pytest.mark.slow
def test_published_tokenizers_translate_both_ways():
    names = "HuggingFaceTB/SmolLM3-3B", "HuggingFaceTB/SmolLM2-135M-Instruct"
    pair = [AutoTokenizer.from_pretrained(name) for name in names]
    read = [ByteTokenizer(name, tokenizer_json(each)) for name, each in zip(names, pair, strict=True)]
    rng = random.Random(0)
    for target, draft in ((0, 1), (1, 0)):
        translator = Translator(read[target], read[draft])
        for _ in range(50):
            text = f"<|im_start|>user\n{random_text(rng)}<|im_end|>\n<think>{random_text(rng)}"
            tokens, expected = (pair[side].encode(text, add_special_tokens=False) for side in (target, draft))
            assert read_in_rounds(translator, tokens, rng) == expected


@pytest.mark.parametrize("kind", KINDS)
def test_bytes_that_are_not_text_are_spelled_too(kind):
    tokenizer, rng = bytes_of(kind), random.Random(kind)
    for _ in range(50):
        data = rng.randbytes(12) + TEXT.encode()[-rng.randrange(1, 50) :][:20]
        assert b"".join(tokenizer.pieces[token] for token in tokenizer.encode(data)) == data


def test_sentencepieces_added_runs_of_spaces_spell_spaces():
    backend = Tokenizer.from_str(tokenizer_json(trained("sentencepiece")))
    backend.add_tokens(["▁" * 20])
    assert ByteTokenizer("draft", backend.to_str()).pieces[backend.token_to_id("▁" * 20)] == b" " * 20


def test_a_character_that_the_draft_cannot_spell_is_left_out():
    backend = Tokenizer(models.Unigram([("<unk>", 0), ("▁", -1), ("a", -1), ("▁ab", -1), ("b", -1)], 0))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    context = Retokenizer(ByteTokenizer("draft", backend.to_str()), 2)
    read = [token for part in ("a 灯", "b a", "b ab") for token in context.extend(part.encode())]
    assert read + context.held == [2, 1, 4, 3, 3]


def test_chat_markup_reaches_the_draft_in_its_own_control_tokens():
    translator = Translator(bytes_of("llama3"), bytes_of("gpt2"))
    chat = "<|begin_of_text|><|start_header_id|>user<|end_header_id|>the light<|eot_id|><think>on"
    read = read_in_rounds(translator, trained("llama3").encode(chat), random.Random(0))
    assert read == trained("gpt2").encode("<|im_start|>user\nthe light<|im_end|><think>on")
    for text, expected in (("<|im_end|>", "<|eot_id|>"), ("<think>", "<think>")):
        spelled = b"".join(map(translator.for_target, trained("gpt2").encode(text)))
        assert translator.guess(b"", spelled)[0] == (trained("llama3").convert_tokens_to_ids(expected),)


def test_one_long_prompt_does_not_set_the_drafts_cost_for_every_request():
    translator = Translator(bytes_of("llama3"), bytes_of("gpt2"))
    for _ in range(50):
        translator.observe(100, 100)
    translator.observe(16_000, 64_000)
    assert translator.steps_per_token < 1.5
    for _ in range(40):
        translator.observe(16_000, 64_000)
    assert translator.steps_per_token == pytest.approx(4, abs=0.1)


def test_markup_that_the_draft_spells_out_does_not_raise_the_cost_of_its_guesses():
    def steps_after(tokens):
        translator = Translator(bytes_of("llama3"), bytes_of("gpt2"))
        Reader(translator, 1024).read(tokens)
        return translator.steps_per_token

    text = bytes_of("llama3").encode(b" The keeper counted the steps, and the light went on.")
    markup = bytes_of("llama3").encode(b"<|start_header_id|>")
    assert steps_after(markup + text + markup) == pytest.approx(steps_after(text), abs=0.05)


def grown(node, children):
    """Gives a node of the "gpt2" draft children, from {text: probability or (probability, children)}."""
    node.children = []
    for text, entry in children.items():
        (token,) = trained("gpt2").encode(text)
        probability, below = entry if isinstance(entry, tuple) else (entry, None)
        node.children.append(Node(token, probability, node))
        if below:
            grown(node.children[-1], below)
    return node


def projected(chain, before):
    """Each path of the "llama3" target's tree, with its probability given its parent."""
    limits = Limits(max_depth=4, max_nodes=16, max_children=4)
    projection = Projection(Translator(bytes_of("llama3"), bytes_of("gpt2")), GREEDY, limits, before, 5, 1000)
    projection.start(chain)
    projection.update()
    tree, _ = Goal(limits).proposal(projection.root)
    paths = ["|".join(trained("llama3").decode([token]) for token in path) for path in tree.paths()[1:]]
    return dict(zip(paths, tree.probabilities, strict=True))


def test_draft_tokens_that_make_one_of_the_targets_multiply_their_probabilities():
    root = grown(Node(0), {"3": (0.8, {"6": (0.5, {"5": 1.0}), "x": 0.25}), "x": 0.2})
    assert projected([root], b"+") == pytest.approx({"365": 0.4, "3": 0.4, "3|x": 0.5, "x": 0.2})


def test_a_context_that_ends_inside_a_draft_token_goes_on_from_that_token():
    root = grown(Node(0), {"\n   ": 0.6, "x": 0.2, "\n": (0.2, {"x": 1.0})})
    found = projected([root, root.children[2]], b"):\n")
    assert found == pytest.approx({"   ": 0.75, "x": 0.25})


def test_a_guess_that_the_target_would_have_joined_to_its_last_token_ranks_low():
    found = projected([grown(Node(0), {"\n": 0.7, "x": 0.3})], b" more.")
    assert found["x"] > 0.85


@pytest.mark.parametrize("filters", [{}, {"top_k": 3}, {"top_p": 0.7}, {"min_p": 0.3}])
def test_the_choice_among_guesses_is_the_targets_own_if_the_probabilities_are(filters):
    rng = np.random.default_rng(0)
    for position in range(40):
        how, shares = Sampling(temperature=0.8, key=7, **filters), rng.dirichlet(np.ones(9))
        logits = np.log(shares).astype(np.float32)
        logits[2] += 1.5
        logits[4] -= np.inf if position < 20 else 0
        found = Chooser(how, {2: 1.5}, {4}, 20).ranked(dict(enumerate(shares.tolist())), position)
        assert dict(found) == pytest.approx(dict(top_tokens_by_sorting(logits, how, position, 9)), abs=1e-4)


def test_a_tokenizer_that_loses_spaces_is_refused():
    backend = Tokenizer(models.WordPiece({"[UNK]": 0, "a": 1}))
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    with pytest.raises(ModelError, match="the tokenizer of bert is not a byte-level BPE or SentencePiece"):
        check_translatable("bert", PreTrainedTokenizerFast(tokenizer_object=backend))
    for kind in KINDS:
        check_translatable(kind, trained(kind))


def test_a_malformed_or_oversized_tokenizer_is_refused():
    description = json.loads(tokenizer_json(trained("bytes")))
    for text in ("[", "[]", json.dumps(description | {"model": {}})):
        with pytest.raises(ModelError, match="the tokenizer of big cannot be read"):
            ByteTokenizer("big", text)
    description["model"]["vocab"]["far"] = 1 << 30
    with pytest.raises(ModelError, match="must have 1 to 4,194,304 ids"):
        ByteTokenizer("big", json.dumps(description))
