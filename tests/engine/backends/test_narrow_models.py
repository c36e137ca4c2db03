"""Whole models with rounded activations, and with bf16 weights in 12 bits."""

from itertools import count

import numpy as np
import pytest
import torch

from paceline_engine.backends.cpu import compression
from paceline_engine.batch import Span
from tests.engine.backends.test_fused import assert_same_bits_in_random_steps
from tests.engine.running import assert_same_bits, load, random_tokens, reference_logits, run
from tests.families import FAMILIES
from tests.tiny import reference_model, save_tiny

TOKENS = random_tokens(120)
SIZES = {"hidden_size": 128, "intermediate_size": 256}


def logits_of(runner):
    return run(runner, [Span(TOKENS, 0, range(4), outputs=len(TOKENS))])[0]


def saved_in_bf16(folder, **options):
    reference_model(save_tiny(folder, **options | SIZES)).bfloat16().save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(
    ("family", "backend"),
    [("qwen2", "fused"), ("qwen2", "packed"), ("gemma2", "fused"), ("mixtral", "fused")],
)
def test_bf16_is_closer_to_the_fp32_model_than_transformers_in_bf16(tmp_path, family, backend):
    name = saved_in_bf16(tmp_path, **FAMILIES[family])
    runner = load(name, backend)
    exact = reference_logits(reference_model(name), TOKENS)[:, : runner.vocabulary_size]
    with torch.inference_mode():
        theirs = reference_model(name).bfloat16()(torch.tensor([TOKENS])).logits[0].float().numpy()
    ours = logits_of(runner)
    assert 0 < np.std(ours - exact) < np.std(theirs[:, : runner.vocabulary_size] - exact)
    assert not np.array_equal(ours, logits_of(load(name, backend, activation_dtype="float32")))


def test_12_bits_take_less_memory_and_change_no_bit_in_any_batch(tmp_path, native):
    name = saved_in_bf16(tmp_path)
    small, large = (load(name, "fused", weight_compression=each) for each in ("on", "off"))
    matrices = [each for each in reference_model(name).model.layers.parameters() if each.ndim == 2]
    assert large.weight_bytes - small.weight_bytes == sum(each.numel() for each in matrices) / 2
    assert ["12 bits" in each.backend.description for each in (small, large)] == [True, False]
    assert_same_bits(logits_of(small), logits_of(large))
    assert_same_bits_in_random_steps(native, small, seeds=2)


@pytest.mark.parametrize(
    ("plain", "compressed", "pays"),
    [([4], [3], True), ([3], [4], False), ([3] * 9 + [30], [4], False), ([4, 30, 9], [20, 7, 11], True)],
    ids=["faster", "slower", "slower, with a stall", "a busy machine"],
)
def test_compression_is_chosen_unless_it_is_clearly_slower(native, monkeypatch, plain, compressed, pays):
    calls = count()

    def clock():
        rounds, reading = divmod(next(calls), 4)
        return (
            100 * rounds
            + (0, plain[rounds % len(plain)], 50, 50 + compressed[rounds % len(compressed)])[reading]
        )

    monkeypatch.setattr(compression, "_OUTPUTS", 128)
    monkeypatch.setattr(compression, "perf_counter", clock)
    assert compression.compression_pays(10**9, 1, narrow_inputs=True) == pays
    assert not compression.compression_pays(10**8, 1, narrow_inputs=True)
