import json

import pytest
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer

from paceline_engine.loading.checkpoint import Checkpoint
from paceline_engine.settings import EngineSettings
from tests.engine.loading.editing import refusal
from tests.engine.running import load
from tests.stack.models import swapped
from tests.tiny import WORDS


@pytest.fixture
def bare(folder):
    for path in folder.glob("tokenizer*"):
        path.unlink()
    return folder


@pytest.mark.parametrize("settings", [{"tokenizer_class": "LlamaTokenizer"}, None])
def test_a_sentencepiece_model_alone_tokenizes_as_sentencepiece_does(bare, settings):
    with (bare / "tokenizer.model").open("wb") as file:
        SentencePieceTrainer.train(
            sentence_iterator=iter([" ".join(WORDS)] * 10),
            model_writer=file,
            model_type="bpe",
            vocab_size=290,
            byte_fallback=True,
            normalization_rule_name="identity",
            minloglevel=2,
        )
    if settings:
        (bare / "tokenizer_config.json").write_text(json.dumps(settings))
    text, tokenizer = "one seven é tent", Checkpoint(str(bare), EngineSettings()).tokenizer
    expected = SentencePieceProcessor(model_file=str(bare / "tokenizer.model")).encode(text)
    assert tokenizer.encode(text, add_special_tokens=False) == expected
    assert tokenizer.decode(expected) == text
    assert load(bare).vocabulary_size == 290


def test_a_damaged_sentencepiece_model_is_named(bare):
    (bare / "tokenizer.model").write_text("version 1 of a pointer to a large file")
    assert "tokenizer.model is damaged or not in SentencePiece's format" in refusal(bare)


def test_another_tokenizer_replaces_the_models_own_even_if_that_is_damaged(folder, tmp_path):
    (other := swapped()).save_pretrained(tmp_path / "other")
    (folder / "tokenizer.json").write_text("\ufeff{")
    checkpoint = Checkpoint(str(folder), EngineSettings(tokenizer=str(tmp_path / "other")))
    assert checkpoint.tokenizer.get_vocab() == other.get_vocab()


def test_a_fault_in_another_tokenizer_names_the_flag_or_the_file(folder, tmp_path):
    (other := tmp_path / "other").mkdir()
    assert f"--tokenizer {other}" in refusal(folder, tokenizer=str(other))
    (other / "tokenizer_config.json").write_text("{")
    assert str(other / "tokenizer_config.json") in refusal(folder, tokenizer=str(other))
