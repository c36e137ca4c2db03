import json

import pytest
from transformers import LlamaConfig

from paceline_engine.errors import ModelError
from paceline_engine.loading.pairing import check_pair
from paceline_engine.settings import EngineSettings
from tests.tiny import byte_tokenizer


def without_weights(folder, tokenizer=None, rows=320):
    LlamaConfig(vocab_size=rows).save_pretrained(folder)
    (tokenizer or byte_tokenizer()).save_pretrained(folder)
    return str(folder)


def verdict(tmp_path, draft):
    return check_pair(without_weights(tmp_path / "target"), draft, EngineSettings())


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


def test_a_renamed_special_token_gets_a_warning(tmp_path):
    draft = without_weights(tmp_path / "draft")
    for path in (tmp_path / "draft").glob("*.json"):
        path.write_bytes(path.read_bytes().replace(b"</s>", b"<eos>"))
    (warning,) = verdict(tmp_path, draft)
    assert "'</s>' in the target and '<eos>' in the draft" in warning
