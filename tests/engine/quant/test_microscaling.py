"""NVFP4 and MX weights from ModelOpt and compressed-tensors. test_formats.py has what all formats share."""

import json
import re
import shutil
from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig

from paceline_engine.backends.cpu.packing import Packer
from paceline_engine.backends.cuda.matrix import pack
from paceline_engine.backends.reference.modules import _StoredWeight
from paceline_engine.errors import ModelError
from paceline_engine.quant.microscaling import MXFP4, MXFP8, NVFP4, from_e8m0, is_mxfp4, to_e8m0
from paceline_engine.quant.scheme import Stored, Width
from paceline_engine.quant.weight import columns, stacked
from tests.engine.checkpoints import (
    HERE,
    dequantised_model,
    quantised_checkpoint,
    stored_tensors,
    tool_digests,
)
from tests.engine.quant.test_formats import (
    Q,
    assert_reads_as_the_tool,
    read,
    scheme_for,
    settings_of,
    with_last,
)
from tests.engine.running import EXACT, assert_close, load, settings_for
from tests.engine.steps import expected_of_steps, run_steps
from tests.tiny import byte_tokenizer

MODELOPT, MIXED = "qwen3-moe-modelopt-nvfp4", "llama-modelopt-mixed"
COMPRESSED, COMPRESSED_MX = "qwen3-moe-compressed-nvfp4", "llama-compressed-mxfp4"
UP = "model.layers.0.mlp.up_proj"


def test_packed_modules_give_the_tools_logits_and_scales_leave_the_type_alone(tmp_path):
    """The tests of every checkpoint run a dense model only on the fused and reference backends."""
    runner = load(quantised_checkpoint(MIXED, tmp_path), "packed", **EXACT)
    assert_close(run_steps(runner), expected_of_steps(dequantised_model(MIXED), runner.vocabulary_size), 1e-3)
    # With float32 taken as the model's type, its KV cache would be twice as large.
    assert load(tmp_path, "packed", quantization="modelopt").pool.page_bytes * 2 == runner.pool.page_bytes


@pytest.mark.parametrize("name", [MODELOPT, MIXED])
def test_modelopts_own_file_is_enough(name, tmp_path):
    shutil.copy(HERE / name / "hf_quant_config.json", tmp_path)
    scheme = scheme_for(None, tmp_path)
    assert scheme == scheme_for(settings_of(name))
    assert_reads_as_the_tool(name, scheme)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        (MODELOPT, {"quant_algo": "NVFP4"}),
        (MODELOPT, {"quant_method": "modelopt_fp4", "quant_algo": "w4a16_nvfp4", "group_size": None}),
        (MODELOPT, {"quant_method": "modelopt_mixed", "quant_algo": "MIXED_PRECISION"}),
        (MODELOPT, {"quant_method": "modelopt", "quantization": {"quant_algo": "NVFP4"}}),
        ("llama-compressed-fp8", {"quant_method": "modelopt", "quant_algo": "FP8"}),
    ],
)
def test_other_spellings_of_modelopts_settings_are_read(name, settings):
    assert_reads_as_the_tool(name, scheme_for(settings))


def test_modelopt_with_only_a_quantised_cache_has_no_scheme(tmp_path):
    settings = {"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(settings))
    assert scheme_for(None, tmp_path) is None
    assert scheme_for({"quant_method": "modelopt", "kv_cache_scheme": {"num_bits": 8}}) is None


def test_compressed_tensors_may_mix_4_bit_floats_with_other_forms():
    sources = {Q: COMPRESSED, UP: COMPRESSED_MX, "model.layers.0.mlp.down_proj": "llama-compressed-fp8"}
    groups = {
        name: settings_of(name)["config_groups"]["group_0"] | {"targets": [prefix], "format": None}
        for prefix, name in sources.items()
    }
    scheme = scheme_for(settings_of(COMPRESSED) | {"format": "mixed-precision", "config_groups": groups})
    assert [scheme.width(prefix) for prefix in sources] == [NVFP4, MXFP4, Width("fp8")]
    for prefix, name in sources.items():
        assert torch.equal(read(name, prefix, scheme=scheme).dense(), read(name, prefix).dense())


@pytest.mark.parametrize(
    ("name", "prefix", "leaves"),
    [
        (MODELOPT, Q, ["weight", "weight_scale", "weight_scale_2"]),
        (MIXED, UP, ["weight_scale_2"]),
        (MIXED, "model.layers.0.mlp.down_proj", ["weight_scale"]),
        (MIXED, "model.layers.1.mlp.down_proj", ["weight_scale"]),
        (COMPRESSED, Q, ["weight_packed", "weight_scale", "weight_global_scale"]),
        (COMPRESSED_MX, Q, ["weight_packed", "weight_scale"]),
    ],
)
def test_a_missing_or_damaged_tensor_is_named(name, prefix, leaves):
    whole = stored_tensors(name)
    for key in (f"{prefix}.{leaf}" for leaf in leaves):
        tensors = dict(whole)
        tensor = tensors.pop(key)
        damaged = [tensor.expand(3, *tensor.shape), tensor.to(torch.int16)]
        if "scale" in key:
            damaged.append(with_last(tensor, torch.nan if tensor.is_floating_point() else 255))
        for change in [{}, *({key: each} for each in damaged)]:
            with pytest.raises(ModelError, match=re.escape(key) + r"\b"):
                read(name, prefix, tensors | change)


def test_a_global_divisor_of_0_is_refused():
    tensors = stored_tensors(COMPRESSED) | {f"{Q}.weight_global_scale": torch.zeros(1)}
    with pytest.raises(ModelError, match="weight_global_scale is 0, which gives scales that are not finite"):
        read(COMPRESSED, Q, tensors)


def test_scales_for_the_inputs_of_awq_are_refused():
    tensors = stored_tensors(MODELOPT) | {f"{Q}.pre_quant_scale": torch.full((64,), 2.0)}
    with pytest.raises(ModelError, match="pre_quant_scale scales the inputs at run time"):
        read(MODELOPT, Q, tensors)


@pytest.mark.parametrize("name", [MODELOPT, MIXED, COMPRESSED, COMPRESSED_MX])
@pytest.mark.parametrize("wrapper", ["model.", "model.language_model.", "language_model.model."])
def test_the_config_says_which_modules_are_quantised(name, wrapper):
    scheme = scheme_for(json.loads(json.dumps(settings_of(name)).replace('"model.', f'"{wrapper}')))
    linears = {
        key.rpartition(".")[0] for key in stored_tensors(name) if re.search(r"(_proj|gate|head)\.", key)
    }
    assert {prefix for prefix in linears if scheme.width(prefix)} == set(tool_digests(name))


def test_modelopt_names_modules_by_wildcard_and_experts_by_layer():
    layers = {
        "model.layers.0.mlp.experts": {"quant_algo": "MXFP8"},
        Q: {"quant_algo": "FP8"},
        "model.layers.1.mlp.experts": {"quant_algo": "NVFP4"},
    }
    excluded = ["model.layers.1.self_attn*", "mtp.layers.2.mlp.up_proj", "model.layers.3.mlp.experts"]
    scheme = scheme_for({"quant_algo": "MIXED_PRECISION", "quantized_layers": layers, "ignore": excluded})
    assert scheme.width("model.layers.0.mlp.experts.7.up_proj") == MXFP8
    assert scheme.width(Q) == Width("fp8")
    assert scheme.width("model.layers.1.self_attn.q_proj") is None
    assert scheme.width("model.layers.3.mlp.experts.7.up_proj") is None
    assert scheme.width("model.layers.2.mlp.up_proj") == NVFP4  # perhaps renamed, so the narrowest


def test_every_e8m0_byte_is_its_power_of_two():
    exponents, powers = torch.arange(255).byte(), torch.tensor([2.0**power for power in range(-127, 128)])
    assert torch.equal(from_e8m0(exponents), powers)
    assert torch.equal(to_e8m0(powers), exponents)


def test_mxfp4_is_recognised_after_it_is_cut_or_joined():
    weight = read(COMPRESSED_MX, Q)
    assert is_mxfp4(columns(weight, slice(20, 50)))
    assert is_mxfp4(stacked([weight, weight]))
    assert not is_mxfp4(stacked([weight, replace(weight, scales=weight.scales * 3)]))
    assert not is_mxfp4(replace(weight, kind="int4"))


@pytest.mark.parametrize("scale", [0, -1, 1.5, 1 + 2**-23, 2**-128, 3 * 2**-128])
def test_one_scale_that_e8m0_lacks_keeps_all_scales_floats(scale):
    weight = read(COMPRESSED_MX, Q)
    weight.scales[-1, -1] = scale
    assert not is_mxfp4(weight)
    weight.scales[-1] = scale
    assert not is_mxfp4(weight)


@pytest.mark.parametrize(("name", "width", "bits"), [(MODELOPT, NVFP4, 6), (COMPRESSED_MX, MXFP4, 4.25)])
def test_a_width_gives_the_bits_that_the_backends_hold(name, width, bits):
    settings_for("packed")  # skips without the kernels
    # Twice as wide, which fills a tile of the CUDA layout.
    tensors = {
        key: torch.cat([each, each], dim=1) if each.ndim == 2 else each
        for key, each in stored_tensors(name).items()
    }
    weight = scheme_for(settings_of(name)).read(Stored(tensors, Q, 64, 128))
    packer, matrix = Packer(), pack(weight, None, torch.device("cpu"), torch.bfloat16)
    packer.pack(weight)
    assert 8 * packer.packed_bytes == width.bits(float32_scales=True) * 64 * 128
    assert 8 * (matrix.codes.nbytes + matrix.scales.nbytes) == width.bits(float32_scales=False) * 64 * 128
    assert torch.equal(matrix.dense(slice(None)), weight.dense(torch.bfloat16))
    reference = _StoredWeight(weight, torch.device("cpu"), torch.float32)
    assert 8 * (reference.codes.nbytes + reference.scales.nbytes) == bits * 64 * 128
    assert torch.equal(reference.dense(), weight.dense())
    assert width.bits(float32_scales=True) == width.bits(float32_scales=False) == bits


@pytest.mark.parametrize(
    ("backend", "settings", "gigabytes"),
    [
        # Llama 2 7B has 2.15e9 weights in attention, 4.33e9 in its MLPs and 0.26e9 in embeddings.
        ("fused", {"quant_algo": "NVFP4"}, 5.4),
        ("fused", {"quant_algo": "NVFP4", "ignore": ["*self_attn*"]}, 8.1),
        ("fused", {"quant_algo": "MXFP4"}, 4.0),
        ("reference", {"quant_algo": "MXFP4"}, 4.5),  # 4.25 bits, and embeddings in float32
    ],
)
def test_the_estimate_counts_scales_and_unquantised_modules(
    tmp_path, monkeypatch, backend, settings, gigabytes
):
    AutoConfig.for_model("llama", dtype="bfloat16", quantization_config=settings).save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    monkeypatch.setattr("paceline_engine.host_limits.free_memory", lambda: 10**9)
    with pytest.raises(ModelError, match=f"need about {gigabytes} GB"):
        load(tmp_path, backend)
