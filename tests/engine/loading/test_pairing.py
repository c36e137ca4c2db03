import json

import pytest
from transformers import LlamaConfig

from paceline_engine.errors import ModelError
from paceline_engine.loading.pairing import Pairing, check_pair
from paceline_engine.loading.step_size import StepSize
from paceline_engine.settings import EngineSettings
from tests.tiny import byte_tokenizer


def without_weights(folder, tokenizer=None, rows=320):
    LlamaConfig(vocab_size=rows).save_pretrained(folder)
    (tokenizer or byte_tokenizer()).save_pretrained(folder)
    return str(folder)


def verdict(tmp_path, draft, **options):
    return check_pair(
        without_weights(tmp_path / "target"), draft, EngineSettings(), **options
    ).tokenizer_warnings


@pytest.mark.parametrize("rows", [300, 512])
def test_either_side_may_be_padded(tmp_path, rows):
    assert verdict(tmp_path, without_weights(tmp_path / "draft", rows=rows)) == []


def test_another_eos_another_template_and_extra_tokens_are_accepted(tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"eos_token": "<|end|>"})
    tokenizer.add_tokens(["<tool>"])
    tokenizer.chat_template = "{{ messages }}"
    assert verdict(tmp_path, without_weights(tmp_path / "draft", tokenizer)) == []


def test_two_swapped_ids_are_refused_by_id(tmp_path):
    draft, path = without_weights(tmp_path / "draft"), tmp_path / "draft/tokenizer.json"
    saved = json.loads(path.read_bytes())
    ids = saved["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    path.write_text(json.dumps(saved))
    with pytest.raises(ModelError, match=rf"2 ids differ \(id {ids['b']} is 'a' .*; id {ids['a']} is 'b'"):
        verdict(tmp_path, draft)
    (warning,) = verdict(tmp_path, draft, translate_drafts=True)
    assert "drafts will be translated" in warning


def test_nothing_is_said_of_translation_if_the_tokenizers_agree(tmp_path):
    assert verdict(tmp_path, without_weights(tmp_path / "draft"), translate_drafts=True) == []


@pytest.mark.parametrize(
    ("size", "verdicts"),
    [(4, []), (49, []), (50, ["is unlikely to pay"]), (100, ["cannot pay"]), (1200, ["cannot pay"])],
)
def test_a_draft_of_half_the_targets_size_or_more_gets_a_warning(size, verdicts):
    first, *warnings = Pairing(StepSize(100, ""), StepSize(size, ""), ["renamed"]).warnings("d")
    assert first == "renamed"
    assert all(verdict in warning for verdict, warning in zip(verdicts, warnings, strict=True))


def test_a_renamed_special_token_gets_a_warning(tmp_path):
    draft = without_weights(tmp_path / "draft")
    for path in (tmp_path / "draft").glob("*.json"):
        path.write_bytes(path.read_bytes().replace(b"</s>", b"<eos>"))
    (warning,) = verdict(tmp_path, draft)
    assert "'</s>' in the target and '<eos>' in the draft" in warning
