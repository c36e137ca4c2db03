"""Whole steps on the CUDA backend, captured and replayed, against transformers."""

import numpy as np
import pytest
import torch

from paceline_engine.backends.cuda import forward, self_check
from paceline_engine.batch import Span
from paceline_engine.tree import ROOT
from tests.engine.checkpoints import dequantised_checkpoint, quantised_checkpoint
from tests.engine.ranks import parallel
from tests.engine.running import (
    assert_close,
    assert_same_bits,
    branch,
    load,
    moves_of,
    random_tokens,
    reference_logits,
    run,
)
from tests.engine.steps import expected_of_steps, run_steps
from tests.families import FAMILIES
from tests.tiny import reference_model, save_tiny

pytestmark = pytest.mark.triton

FUSED = {"llama2", "llama3", "mistral", "qwen2", "qwen3", "smollm3", "mixtral", "qwen3-moe"}
_LONG, _SHORT, _NODES = random_tokens(40), random_tokens(5, seed=2), random_tokens(5, seed=1)
_PARENTS, _ACCEPTED, _PAGES = (ROOT, ROOT, 0, 1, 3), [1, 3, 4], [7, 2]


def replayed_steps(runner):
    """Steps that all fit a graph. Each graph sees several shapes, and an accepted branch is moved."""
    run(runner, [Span(_LONG[:16], 0, _PAGES, outputs=0)])
    logits = run(runner, [Span(_LONG[16:30], 16, _PAGES), Span(_SHORT[:2], 0, [1], outputs=0)])
    logits += run(runner, [Span(_SHORT[2:4], 2, [1], outputs=2)])
    logits += run(runner, [Span(_LONG[30:] + _NODES, 30, _PAGES, _PARENTS, outputs=6)])
    moves = moves_of(_PAGES, 40, _ACCEPTED)
    logits += run(runner, [Span([42], 43, _PAGES), Span(_SHORT[4:], 4, [1])], moves)
    return np.concatenate(logits)


def expected_of_replayed_steps(reference, size):
    paths = [_LONG + branch(_NODES, _PARENTS, node) for node in range(len(_NODES))]
    prefixes = [_LONG[:30], _SHORT[:3], _SHORT[:4], _LONG, *paths, [*paths[-1], 42], _SHORT]
    return np.stack([reference_logits(reference, prefix)[-1, :size] for prefix in prefixes])


@pytest.fixture
def unchecked(on_cuda, monkeypatch):
    """`on_cuda`, without the self-check, which would take the interpreter longer than the test does."""
    monkeypatch.setattr(self_check, "row_errors", lambda *arguments: {})
    return on_cuda


def without_python(runner, monkeypatch):
    """Only a replay can run the layers after this."""
    monkeypatch.setattr(runner._forward._model, "layers", None)
    return runner


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_replays_to_the_logits_of_transformers(tmp_path, on_cuda, monkeypatch, family):
    name = save_tiny(tmp_path, **FAMILIES[family])
    runner = without_python(load(name, **on_cuda), monkeypatch)
    assert runner.backend.description.startswith("fused" if family in FUSED else "unfused")
    expected = expected_of_replayed_steps(reference_model(name), runner.vocabulary_size)
    assert_close(replayed_steps(runner), expected)


UNUSUAL = {
    "sinks": {"family": "gpt_oss", "num_local_experts": 4, "sliding_window": 8},
    "unlisted": {"family": "olmo2"},
    "dynamic-rope": {
        "family": "gemma2",
        "rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0},
    },
    "yarn": {"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0}},
    "biases": {"attention_bias": True, "mlp_bias": True},
}


@pytest.mark.parametrize("model", UNUSUAL)
def test_unusual_models_give_the_logits_of_transformers(tmp_path, unchecked, model):
    name = save_tiny(tmp_path, **UNUSUAL[model])
    runner = load(name, **unchecked)
    expected = expected_of_replayed_steps(reference_model(name), runner.vocabulary_size)
    assert_close(replayed_steps(runner), expected)


@pytest.mark.parametrize("family", ["qwen3", "gemma2"])
def test_in_bf16_graphs_equal_eager_steps_and_logits_keep_fp32(tmp_path, on_cuda, monkeypatch, family):
    name = save_tiny(tmp_path, **FAMILIES[family], dtype=torch.bfloat16)
    graphed, eager = load(name, **on_cuda), load(name, **on_cuda, enforce_eager=True)
    assert "no graphs" in eager.backend.description
    logits = replayed_steps(without_python(graphed, monkeypatch))
    assert_same_bits(logits, replayed_steps(eager))
    assert (logits.view(np.uint32) & 0xFFFF != 0).mean() > 0.9
    errors = logits - expected_of_replayed_steps(reference_model(name), graphed.vocabulary_size)
    assert np.median(errors.std(axis=1) / logits.std(axis=1)) < 0.05


def test_steps_that_fit_no_graph_run_eagerly(tiny, unchecked, monkeypatch):
    runner = load(tiny(), **unchecked)
    expected = expected_of_steps(reference_model(tiny()), runner.vocabulary_size)
    assert_close(run_steps(runner), expected)  # one has 79 rows
    spans = [Span([token], 0, [token]) for token in range(7)]  # more than --max-num-seqs
    expected = np.concatenate([reference_logits(reference_model(tiny()), [token]) for token in range(7)])
    assert_close(np.concatenate(run(runner, spans)), expected)
    monkeypatch.setattr(forward, "_STATIC_INTS", 0)  # as if the page tables were too long
    assert_close(np.concatenate(run(runner, spans[:2])), expected[:2])


@pytest.mark.parametrize(("family", "kind"), [("qwen2", "fp4"), ("gpt2", "int8"), ("granitemoe", "fp8")])
def test_weights_quantised_on_load_agree_with_the_reference(tmp_path, unchecked, family, kind):
    name = save_tiny(tmp_path, **FAMILIES[family])
    runner, reference = load(name, **unchecked, quantization=kind), load(name, "reference", quantization=kind)
    assert_close(replayed_steps(runner), replayed_steps(reference))


@pytest.mark.parametrize("name", ["llama-compressed-mixed", "llama-gptq-mixed", "mixtral-gptq"])
def test_quantised_checkpoints_give_the_logits_of_their_tools(tmp_path, unchecked, name):
    """Mixed ones have Q, K and V that cannot be stacked."""
    quantised, plain = (
        quantised_checkpoint(name, tmp_path / "codes"),
        dequantised_checkpoint(name, tmp_path / "plain"),
    )
    runner = load(quantised, **unchecked, dtype="float32")
    expected = expected_of_replayed_steps(reference_model(plain), runner.vocabulary_size)
    assert_close(replayed_steps(runner), expected)


def test_an_fp8_cache_agrees_with_the_reference(tiny, on_cuda):
    runner, reference = (
        load(tiny(), **how, kv_cache_dtype="fp8") for how in (on_cuda, {"backend": "reference"})
    )
    assert_close(replayed_steps(runner), replayed_steps(reference), 1e-2)


@pytest.mark.parametrize(
    ("family", "tp_size", "pp_size"), [("mixtral", 2, 1), ("llama3", 1, 2), ("gpt2", 2, 2)]
)
def test_ranks_replay_to_the_logits_of_transformers(tmp_path, on_cuda, family, tp_size, pp_size):
    if 0 < torch.cuda.device_count() < tp_size * pp_size:
        pytest.skip("needs a GPU for each rank")
    name = save_tiny(tmp_path, **FAMILIES[family])
    # These ranks are threads, and torch lets a process capture on only one GPU.
    with parallel(name, tp_size, pp_size, **on_cuda, enforce_eager=torch.cuda.is_available()) as (
        runner,
        shares,
    ):
        logits = replayed_steps(runner)
    assert {share.backend.name for share in shares.values()} == {"cuda"}
    assert_close(logits, expected_of_replayed_steps(reference_model(name), runner.vocabulary_size))
