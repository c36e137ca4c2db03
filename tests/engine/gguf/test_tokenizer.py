"""The tokenizer, chat templates and defaults in a GGUF file."""

import json
from pathlib import Path

import pytest
from gguf import TokenType
from tokenizers import Regex, pre_tokenizers

from paceline_engine.errors import ModelError
from paceline_engine.loading.checkpoint import Checkpoint
from paceline_engine.loading.gguf.file import GgufFile
from paceline_engine.loading.gguf.special_tokens import end_ids
from paceline_engine.loading.gguf.tokenizer import read_tokenizer
from paceline_engine.loading.pairing import check_pair
from paceline_verifier.inputs.defaults import read_defaults
from tests.engine.gguf import vocabularies
from tests.engine.gguf.vocabularies import SAMPLE, UNSEEN
from tests.engine.gguf.writing import write_gguf
from tests.engine.running import small_settings
from tests.tiny import CHAT_TEMPLATE, byte_tokenizer
from tests.trained_tokenizers import trained


@pytest.fixture
def file_of(tmp_path):
    def written(metadata):
        path = write_gguf(tmp_path / "vocabulary.gguf", {"general.architecture": "llama"} | metadata, {})
        return GgufFile([Path(path)])

    return written


def opened(name, **options):
    return Checkpoint(name, small_settings(**options))


def test_the_vocabulary_is_the_originals_without_the_padding(converted):
    made = converted()
    ours, original = opened(made.path), opened(made.folder)
    assert ours.vocabulary == original.vocabulary
    assert ours.tokenizer.encode(f"<s> one{SAMPLE}") == original.tokenizer.encode(f"<s> one{SAMPLE}")
    assert ours.tokenizer.chat_template == CHAT_TEMPLATE


def test_a_gguf_file_and_a_checkpoint_draft_for_each_other(converted):
    made = converted()
    with_gguf_draft = check_pair(made.folder, made.path, small_settings())
    assert with_gguf_draft.draft.weight_format == "GGUF Q4_K"
    assert with_gguf_draft.draft.weight_bytes == pytest.approx(Path(made.path).stat().st_size, rel=0.03)
    assert with_gguf_draft.tokenizer_warnings == []
    assert check_pair(made.path, made.folder, small_settings()).tokenizer_warnings == []


@pytest.mark.parametrize("like_gemma", [False, True])
def test_sentencepiece_tokens_are_those_of_the_sentencepiece_library(file_of, like_gemma):
    model, metadata = vocabularies.sentencepiece(like_gemma=like_gemma)
    tokenizer = read_tokenizer(file_of(metadata))
    assert tokenizer.get_vocab() == {model.id_to_piece(index): index for index in range(len(model))}
    for text in (SAMPLE, UNSEEN):
        assert tokenizer.encode(text) == model.encode(text, add_bos=True)
        assert tokenizer.decode(tokenizer.encode(text), skip_special_tokens=True) == text


@pytest.mark.parametrize("pre", ["llama-bpe", "qwen2", "qwen35", "tekken", "gpt-4o"])
def test_text_is_split_by_the_original_models_pattern(file_of, pre):
    table = pytest.importorskip("transformers.integrations.gguf.gguf_tokenizer_mapping")
    original = pre_tokenizers.Split(Regex(table.GGUF_PRE_TOKENIZER_SPLITS[pre]), "isolated")
    ours = read_tokenizer(file_of(vocabularies.byte_level(pre))).backend_tokenizer.pre_tokenizer
    spans = [[span for _, span in each.pre_tokenize_str(SAMPLE + UNSEEN)] for each in (ours, original)]
    assert spans[0] == spans[1]


def test_only_control_tokens_are_special(file_of):
    tokenizer = read_tokenizer(file_of(vocabularies.byte_level("qwen2")))
    ids = tokenizer.encode("<think><|im_end|>")
    assert len(ids) == 2
    assert tokenizer.decode(ids, skip_special_tokens=True) == "<think>"


@pytest.mark.parametrize(
    ("pre", "flags", "expected"),
    [
        ("qwen2", {}, "a"),
        ("llama-bpe", {}, "<s>a"),
        ("llama-bpe", {"add_bos_token": False}, "a"),
        ("qwen2", {"add_bos_token": True, "add_eos_token": True}, "<s>a<|im_end|>"),
    ],
)
def test_the_file_says_what_surrounds_a_prompt(file_of, pre, flags, expected):
    metadata = vocabularies.byte_level(pre) | {f"tokenizer.ggml.{key}": flags[key] for key in flags}
    tokenizer = read_tokenizer(file_of(metadata))
    assert tokenizer.decode(tokenizer.encode("a")) == expected


@pytest.mark.parametrize("start", ["", "{{ bos_token }}", "<s>"])
@pytest.mark.parametrize("pre", ["llama-bpe", "qwen2"])
def test_a_chat_starts_with_one_bos_if_prompts_do(file_of, pre, start):
    template = {"tokenizer.chat_template": start + "{{ messages[0].content }}"}
    tokenizer = read_tokenizer(file_of(vocabularies.byte_level(pre) | template))
    chat = tokenizer.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False)
    assert chat == ("<s>a" if start or pre == "llama-bpe" else "a")


def test_an_ordinary_token_that_pads_stays_in_the_text(file_of):
    metadata = vocabularies.byte_level("qwen2")
    metadata["tokenizer.ggml.padding_token_id"] = metadata["tokenizer.ggml.tokens"].index("!")
    tokenizer = read_tokenizer(file_of(metadata))
    assert tokenizer.decode(tokenizer.encode("a != b!"), skip_special_tokens=True) == "a != b!"


def test_an_end_of_turn_that_is_stored_as_an_ordinary_token_is_still_one_token(file_of):
    metadata = vocabularies.byte_level("qwen2")
    at = metadata["tokenizer.ggml.tokens"].index("<think>")
    metadata["tokenizer.ggml.tokens"][at] = "<end_of_turn>"
    metadata["tokenizer.ggml.token_type"][at] = int(TokenType.NORMAL)
    assert read_tokenizer(file_of(metadata)).encode("<end_of_turn>") == [at]


def test_named_chat_templates_are_read(edited):
    path = edited({"tokenizer.chat_templates": ["tool_use"], "tokenizer.chat_template.tool_use": "tools"})
    assert opened(path).tokenizer.chat_template == {"default": CHAT_TEMPLATE, "tool_use": "tools"}


@pytest.mark.parametrize(
    ("tokens", "ends"),
    [
        (["<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|python_tag|>"], [0, 1, 2]),
        (["<|end|>", "<|user|>"], [0]),
        (["<|end|>", "<|return|>", "<|call|>"], [1, 2]),
        (["</s>", "<end_of_turn>"], [1]),
    ],
)
def test_end_of_turn_tokens_are_found_by_name(file_of, tokens, ends):
    kinds = [int(TokenType.USER_DEFINED)] * len(tokens)
    assert end_ids(file_of({"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.token_type": kinds})) == ends


def test_defaults_come_from_the_file_and_not_from_its_neighbours(edited, tmp_path):
    path = edited(
        {"general.sampling.temp": 0.6, "general.sampling.top_k": 20, "tokenizer.ggml.eot_token_id": 7}
    )
    (tmp_path / "generation_config.json").write_text(json.dumps({"top_p": 0.5, "eos_token_id": 9}))
    defaults = read_defaults(opened(path), "auto")
    assert (defaults.temperature, defaults.top_k, defaults.top_p) == (0.6, 20, 1.0)
    assert defaults.eos == {7, byte_tokenizer().eos_token_id}
    assert read_defaults(opened(path), "none").temperature == 1


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"tokenizer.ggml.pre": "viking"}, "its pre-tokenizer 'viking' is not supported"),
        ({"tokenizer.ggml.pre": None}, "it does not say how to split text"),
        ({"tokenizer.ggml.model": "rwkv"}, "its tokenizer is of the kind 'rwkv'"),
        ({"tokenizer.ggml.tokens": None, "tokenizer.ggml.token_type": None}, "it has no tokenizer"),
    ],
)
def test_a_tokenizer_that_is_refused_can_be_replaced(converted, edited, metadata, message):
    path = edited(metadata)
    with pytest.raises(ModelError, match=f"{message}.*--tokenizer"):
        _ = opened(path).tokenizer
    assert opened(path, tokenizer=converted().folder).vocabulary == opened(converted().folder).vocabulary


def test_a_gguf_file_lends_its_tokenizer(converted, tiny):
    other = tiny(tokenizer=trained("gpt2"))
    assert opened(other, tokenizer=converted().path).vocabulary == opened(converted().folder).vocabulary
