"""Files that are damaged or not supported are refused with the cause, before any weight is read."""

import struct
from pathlib import Path

import numpy as np
import pytest

from paceline_engine.errors import ModelError
from paceline_engine.loading.pairing import check_head
from paceline_engine.settings import HeadSettings
from tests.engine.gguf.writing import encoded
from tests.engine.running import small_settings

_MATRIX = np.ones((256, 256), np.float32)


def refusal(name, head=None):
    """As `paceline check` gives it."""
    with pytest.raises(ModelError) as caught:
        check_head(str(name), small_settings(), HeadSettings(checkpoint=head))
    return str(caught.value)


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"general.architecture": "falcon"}, "its architecture is 'falcon', and the ones supported"),
        ({"general.architecture": "clip"}, "it is a multimodal model's projector"),
        ({"general.type": "adapter"}, "it is a LoRA adapter"),
        ({"llama.attention.causal": False}, "its attention is not causal"),
        ({"llama.rope.scaling.type": "longrope"}, "its RoPE scaling is 'longrope'"),
        ({"llama.rope.scaling.attn_factor": 1.2}, "sets llama.rope.scaling.attn_factor"),
        ({"llama.rope.scaling.yarn_log_multiplier": 1.0}, "sets llama.rope.scaling.yarn_log_multiplier"),
        ({"llama.embedding_length": None}, "its metadata lacks llama.embedding_length"),
        ({"llama.embedding_length": "wide"}, "has 'wide' for llama.embedding_length, not a whole number"),
        ({"llama.attention.head_count": 0}, "llama.attention.head_count = 0, which must be at least 1"),
        ({"llama.block_count": 10**9}, "it lacks the tensor blk.999999999.attn_norm.weight"),
        ({"llama.block_count": 1}, "it has the tensor blk.1."),
        ({"llama.feed_forward_length": 512}, "has shape [256, 256], but its metadata calls for [512, 256]"),
        ({"tokenizer.ggml.eos_token_id": 320}, "eos_token_id = 320, but there are only 320 tokens"),
        ({"tokenizer.ggml.token_type": [1]}, "has 1 values in tokenizer.ggml.token_type, and not 320"),
    ],
)
def test_metadata_that_cannot_be_served(edited, metadata, message):
    assert message in refusal(edited(metadata))


def test_gemma_3_needs_its_rope_base(converted, edited):
    path = edited({"gemma3.rope.freq_base": None}, base=converted("gemma3"))
    assert "its metadata lacks gemma3.rope.freq_base" in refusal(path)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"blk.1.ffn_up.weight": None}, "it lacks the tensor blk.1.ffn_up.weight"),
        (
            {"blk.0.attn_q.scale": _MATRIX[0, :1]},
            "it has the tensor blk.0.attn_q.scale, which llama has no use",
        ),
        (
            {"blk.0.ffn_up.weight": (encoded(_MATRIX, "Q5_0"), "Q5_0")},
            "type Q5_0 (such as blk.0.ffn_up.weight)",
        ),
    ],
)
def test_tensors_that_cannot_be_served(edited, tensors, message):
    assert message in refusal(edited(tensors=tensors))


def test_ministral_3_is_not_taken_for_mistral(converted, edited):
    path = edited({"mistral3.attention.temperature_scale": 0.1}, base=converted("mistral"))
    assert "as Ministral 3 does" in refusal(path)


def _with_unknown_type(data):
    at = data.index(b"output_norm.weight") + len(b"output_norm.weight") + 4 + 8
    return data[:at] + struct.pack("<I", 141) + data[at + 4 :]


def _with_endless_vocabulary(data):
    at = data.index(b"tokenizer.ggml.tokens") + len(b"tokenizer.ggml.tokens") + 8
    return data[:at] + struct.pack("<Q", 1 << 60) + data[at + 8 :]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: b"", "model.gguf is not a GGUF file: it is empty"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "it is a Git LFS pointer"),
        (lambda data: b"<!DOCTYPE html>", "it is a web page"),
        (lambda data: b"PK" + data, "it starts with b'PKGG'"),
        (lambda data: b"GGUF\1\0\0\0" + data[8:], "has GGUF version 1"),
        (lambda data: b"GGUF\0\0\0\3" + data[8:], "is big-endian"),
        (lambda data: data[:6], "model.gguf is truncated or damaged: its header goes on past its 6 bytes"),
        (lambda data: data[:2000], "its header goes on past its 2,000 bytes"),
        (lambda data: data[:100_000], "it has 100,000 bytes, and its tensors need"),
        (lambda data: data.replace(b"[PAD300]", b"[PAD30\xff]"), "model.gguf has a damaged header"),
        (_with_endless_vocabulary, "its header goes on past"),
        (_with_unknown_type, "type number 141 (such as output_norm.weight)"),
    ],
)
def test_damaged_files(converted, tmp_path, change, message):
    (path := tmp_path / "model.gguf").write_bytes(change(Path(converted().path).read_bytes()))
    assert message in refusal(path)


def test_a_missing_file_is_not_looked_for_on_the_hub():
    assert refusal("models/absent.gguf") == "there is no file models/absent.gguf"
    assert refusal("org/model/file.gguf").endswith("for a file on the Hub, write org/model:file.gguf")


def test_parts_that_are_missing_renamed_or_swapped(edited, tmp_path):
    edited(split_max_tensors=8)
    first, second, third = sorted(tmp_path.glob("*.gguf"))
    second.rename(renamed := tmp_path / "renamed.gguf")
    assert refusal(first).endswith(f"is one of 3 parts, and its folder lacks {second.name}")
    assert "holds part 2 of 3, so its name must end in -00002-of-00003.gguf" in refusal(renamed)
    third.rename(second)
    renamed.rename(third)
    assert f"{second.name} holds part 3 of 3" in refusal(first)


def test_a_gguf_file_is_not_taken_as_a_head(converted):
    assert "a head is not read from a GGUF file of its own" in refusal(converted().folder, converted().path)
