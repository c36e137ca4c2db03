"""Whole models in every weight and KV format, on the native kernels and in torch."""

import json
from pathlib import Path

import pytest
import torch
from safetensors import torch as safetensors
from transformers import AutoConfig

from paceline_engine.errors import ModelError
from paceline_engine.quant.weight import quantise
from tests.engine.checkpoints import NAMES, dequantised_model, quantised_checkpoint
from tests.engine.ranks import parallel
from tests.engine.running import EXACT, assert_close, cache_tensors, load
from tests.engine.steps import expected_of_steps, run_steps
from tests.families import FAMILIES
from tests.tiny import byte_tokenizer, reference_model, save_tiny

TOLERANCE = 1e-3  # the integer kernels round activations to 16 bits


@pytest.mark.parametrize("fixture", NAMES)
def test_a_tools_checkpoint_gives_the_logits_of_the_tools_own_weights(tmp_path, fixture):
    name = quantised_checkpoint(fixture, tmp_path)
    runners = [load(name, backend, **EXACT) for backend in (None, "reference")]
    expected = expected_of_steps(dequantised_model(fixture), runners[0].vocabulary_size)
    for runner in runners:
        assert_close(run_steps(runner), expected, TOLERANCE)
    with parallel(name, 2, 1, **EXACT) as (runner, _):
        assert_close(run_steps(runner), expected, TOLERANCE)


@pytest.mark.parametrize(("family", "ending"), [("gpt-neox", "embed_out"), ("granitemoe", ".router.layer")])
def test_a_quantised_module_is_found_under_the_name_that_published_checkpoints_use(tmp_path, family, ending):
    name = save_tiny(tmp_path, **FAMILIES[family])
    file = Path(name, "model.safetensors")
    tensors = safetensors.load(file.read_bytes())
    keys = [key for key in tensors if key.endswith((f"{ending}.weight", "o_proj.weight"))]
    assert any(ending in key for key in keys)
    codes = {key: (tensors[key] * 4).to(torch.float8_e4m3fn) for key in keys}
    safetensors.save_file(tensors | {key: each.float() / 4 for key, each in codes.items()}, file)
    expected = run_steps(load(name))
    safetensors.save_file(tensors | codes | {f"{key}_scale": torch.tensor(0.25) for key in keys}, file)
    config = Path(name, "config.json")
    config.write_text(
        json.dumps(json.loads(config.read_bytes()) | {"quantization_config": {"quant_method": "fp8"}})
    )
    assert_close(run_steps(load(name)), expected, TOLERANCE)


def test_integer_weights_without_their_format_are_refused(tmp_path):
    name, key = save_tiny(tmp_path), "model.layers.0.mlp.up_proj.weight"
    file = Path(name, "model.safetensors")
    tensors = safetensors.load(file.read_bytes())
    safetensors.save_file(tensors | {key: (tensors[key] * 100).to(torch.int8)}, file)
    with pytest.raises(ModelError, match=f"{key} has 8 bits, in a format that its config does not describe"):
        load(name)


def test_the_flag_must_agree_with_a_quantised_checkpoint(tmp_path):
    name = quantised_checkpoint("mixtral-gptq", tmp_path)
    assert "4-bit gptq weights" in load(name, quantization="gptq").backend.description
    for other in ("awq", "int8"):
        with pytest.raises(
            ModelError, match=f"--quantization {other} was given, but it is quantised with gptq"
        ):
            load(name, quantization=other)


@pytest.mark.parametrize("kind", ["int8", "int4", "fp8", "fp4"])
@pytest.mark.parametrize("family", ["qwen2", "mixtral"])
@torch.no_grad()
def test_rounding_on_load_gives_the_logits_of_the_rounded_weights_at_their_size(tmp_path, family, kind):
    name = save_tiny(tmp_path, **FAMILIES[family], hidden_size=128, intermediate_size=512)
    reference = reference_model(name)
    for key, weight in reference.named_parameters():
        if ("proj" in key or "lm_head" in key) and weight.ndim > 1:
            own = "int8" if "lm_head" in key and "4" in kind else kind
            weight.copy_(quantise(weight.flatten(0, -2), own).dense().view_as(weight))
    for backend in (None, "reference"):
        runner = load(name, backend, quantization=kind, activation_dtype="float32")
        assert_close(run_steps(runner), expected_of_steps(reference, runner.vocabulary_size), TOLERANCE)
        assert runner.weight_bytes < (0.23 if "4" in kind else 0.33) * load(name, backend).weight_bytes


@torch.no_grad()
def test_gemma_4_keeps_its_routers_exact_and_reports_its_experts(tmp_path):
    experts = {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 32}
    name = save_tiny(
        tmp_path,
        "gemma4_text",
        global_head_dim=32,
        hidden_size_per_layer_input=0,
        tie_word_embeddings=False,
        **experts,
    )
    reference = reference_model(name)
    for key, weight in reference.named_parameters():
        if weight.ndim > 1 and "embed" not in key and "router" not in key:
            own = "int8" if "lm_head" in key else "int4"
            weight.copy_(quantise(weight.flatten(0, -2), own).dense().view_as(weight))
    runner = load(name, "reference", quantization="int4")
    assert_close(run_steps(runner), expected_of_steps(reference, runner.vocabulary_size), TOLERANCE)
    assert runner.backend.experts_used == 0.25


def test_an_fp8_cache_holds_what_torch_rounds_to_in_a_quarter_of_the_room(tmp_path):
    name = save_tiny(tmp_path, num_hidden_layers=1)
    exact, fused, plain = (
        load(name),
        *(load(name, backend, kv_cache_dtype="fp8") for backend in ("fused", "reference")),
    )
    logits = [run_steps(runner) for runner in (exact, fused, plain)]
    for rounded, whole in zip(cache_tensors(fused.pool), cache_tensors(exact.pool), strict=True):
        assert torch.equal(rounded.float(), whole.to(torch.float8_e4m3fn).float())
    assert_close(logits[1], logits[2], 1e-3)
    assert 0 < (logits[1] - logits[0]).std() < 0.1 * logits[0].std()
    assert fused.pool.page_bytes * 4 == exact.pool.page_bytes


@pytest.mark.parametrize(("backend", "advised"), [("fused", True), ("reference", False)])
def test_a_16_bit_dtype_is_advised_where_it_would_fit(tmp_path, monkeypatch, backend, advised):
    AutoConfig.for_model("llama", dtype="float32").save_pretrained(tmp_path)  # Llama 2 7B
    byte_tokenizer().save_pretrained(tmp_path)
    monkeypatch.setattr("paceline_engine.host_limits.free_memory", lambda: 15 * 10**9)
    with pytest.raises(ModelError, match=r"need about 27\.0 GB") as caught:
        load(tmp_path, backend)
    assert ("--dtype bfloat16 (13.5 GB)" in str(caught.value)) == advised
