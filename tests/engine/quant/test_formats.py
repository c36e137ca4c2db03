import json
import re
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoTokenizer

from paceline_engine.errors import ModelError
from paceline_engine.quant.formats import scheme_of
from paceline_engine.quant.scheme import Stored
from tests.engine.checkpoints import (
    HERE,
    NAMES,
    dequantised_model,
    digest,
    quantised_checkpoint,
    stored_tensors,
    tool_digests,
)
from tests.tiny import byte_tokenizer

Q = "model.layers.0.self_attn.q_proj"
DOWN = "model.layers.0.mlp.down_proj"
FORMS = {
    "llama-auto-round": ("gptq", 4),
    "llama-auto-round-asymmetric": ("gptq", 4),
    "llama-auto-round-awq": ("awq", 4),
    "llama-awq": ("awq", 4),
    "llama-compressed": ("compressed-tensors", 4),
    "llama-compressed-act-order": ("compressed-tensors", 4),
    "llama-compressed-fp8": ("compressed-tensors", 8),
    "llama-compressed-mixed": ("compressed-tensors", 4),
    "llama-compressed-mxfp4": ("compressed-tensors", 4),
    "llama-fp8": ("fp8", 8),
    "llama-gptq": ("gptq", 4),
    "llama-gptq-mixed": ("gptq", 4),
    "llama-gptq-v2-int8": ("gptq", 8),
    "llama-modelopt-mixed": ("modelopt", 4),
    "mixtral-awq": ("awq", 4),
    "mixtral-gptq": ("gptq", 4),
    "qwen3-moe-compressed-fp8": ("compressed-tensors", 8),
    "qwen3-moe-compressed-nvfp4": ("compressed-tensors", 4),
    "qwen3-moe-modelopt-nvfp4": ("modelopt", 4),
}


def settings_of(name):
    return json.loads((HERE / name / "config.json").read_bytes())["quantization_config"]


def scheme_for(settings, folder=HERE, key="quantization_config"):
    config = AutoConfig.for_model("llama")
    setattr(config, key, settings)
    return scheme_of(config, folder)


def read(name, prefix, tensors=None, scheme=None):
    scheme, tensors = scheme or scheme_for(settings_of(name)), tensors or stored_tensors(name)
    assert scheme.holds(tensors, prefix)
    return scheme.read(Stored(tensors, prefix, *tool_digests(name)[prefix][:2]))


def assert_reads_as_the_tool(name, scheme, tensors=None):
    tensors = tensors or stored_tensors(name)
    modules = {key.rpartition(".")[0] for key in tensors}
    assert {prefix for prefix in modules if scheme.holds(tensors, prefix)} == set(tool_digests(name))
    for prefix, (outputs, inputs, expected) in tool_digests(name).items():
        assert digest(scheme.read(Stored(tensors, prefix, outputs, inputs)).dense()) == expected, prefix


def compressed(weights=None, **settings):
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 32} | (weights or {})}
    usual = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"only": group},
    }
    return usual | settings


@pytest.mark.parametrize("name", sorted({*NAMES, *FORMS}))
def test_weights_are_bit_for_bit_what_the_tool_dequantises(name):
    scheme = scheme_of(AutoConfig.from_pretrained(HERE / name), HERE / name)
    assert (scheme.name, scheme.bits) == FORMS[name]
    assert_reads_as_the_tool(name, scheme)


@pytest.mark.parametrize("name", NAMES)
def test_weights_keep_their_stored_width_and_leave_the_files_as_they_were(name):
    scheme, tensors = scheme_for(settings_of(name)), stored_tensors(name)
    before = {key: each.clone() for key, each in tensors.items()}
    for prefix, (outputs, inputs, _) in tool_digests(name).items():
        quantized = scheme.read(Stored(tensors, prefix, outputs, inputs))
        stored = next(
            filter(
                tensors.__contains__, (f"{prefix}.{leaf}" for leaf in ("qweight", "weight_packed", "weight"))
            )
        )
        assert quantized.codes.numel() * int(quantized.kind[-1]) <= 8 * tensors[stored].nbytes
        assert (quantized.codes.dtype, quantized.scales.dtype, quantized.groups.dtype) == (
            torch.uint8,
            torch.float32,
            torch.int64,
        )
        assert quantized.scales.shape == (outputs, quantized.groups.max() + 1)
        assert quantized.zeros is None or (quantized.zeros.dtype, quantized.zeros.shape) == (
            torch.int8,
            quantized.scales.shape,
        )
    for key, each in tensors.items():
        assert torch.equal(each.flatten().view(torch.uint8), before[key].flatten().view(torch.uint8))


@pytest.mark.parametrize("name", ["llama-gptq", "llama-compressed-act-order"])
def test_act_order_scatters_the_groups(name):
    assert (read(name, Q).groups.diff() < 0).any()


def test_a_first_version_zero_of_0_does_not_disturb_its_neighbours():
    assert read("llama-gptq-mixed", Q).zeros[[2, 7]].min(1).values.tolist() == [0, 0]
    scheme = scheme_for(settings_of("llama-gptq-mixed"))
    with pytest.raises(AssertionError):
        assert_reads_as_the_tool("llama-gptq-mixed", replace(scheme, zeros_less_one=False))


@pytest.mark.parametrize("name", ["llama-awq", "mixtral-awq", "mixtral-gptq", "qwen3-moe-compressed-fp8"])
def test_the_oracle_holds_the_tools_weights_and_shares_the_tiny_tokenizer(name, tmp_path):
    model = dequantised_model(name)
    assert digest(model.get_submodule(Q).weight.detach()) == tool_digests(name)[Q][2]
    held = {digest(matrix) for each in model.state_dict().values() if each.ndim == 3 for matrix in each}
    assert {
        line[2] for prefix, line in tool_digests(name).items() if re.search(r"experts.*down", prefix)
    } <= held
    tokenizer = AutoTokenizer.from_pretrained(quantised_checkpoint(name, tmp_path))
    assert tokenizer.get_vocab() == byte_tokenizer().get_vocab()


def test_mixtrals_experts_are_read_under_their_original_names(tmp_path):
    quantised_checkpoint("mixtral-gptq", tmp_path, original_names=True)
    scheme, tensors = scheme_for(settings_of("mixtral-gptq")), load_file(tmp_path / "model.safetensors")
    quantized = scheme.read(Stored(tensors, "model.layers.1.block_sparse_moe.experts.2.w3", 128, 64))
    assert (
        digest(quantized.dense()) == tool_digests("mixtral-gptq")["model.layers.1.mlp.experts.2.up_proj"][2]
    )


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama-compressed-fp8", {"quant_method": "fp8", "activation_scheme": "static"}),
        ("qwen3-moe-compressed-fp8", {"quant_method": "fp8", "activation_scheme": "dynamic"}),
        ("qwen3-moe-compressed-fp8", {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}),
    ],
)
@pytest.mark.parametrize("squeezed", [False, True])
def test_fp8_has_a_scale_for_a_matrix_or_for_each_output(name, settings, squeezed):
    tensors = {key: each.squeeze() if squeezed else each for key, each in stored_tensors(name).items()}
    assert_reads_as_the_tool(name, scheme_for(settings), tensors)


def test_fp8_scales_divide_where_the_config_says_so():
    scheme = scheme_for(settings_of("llama-fp8") | {"weight_scale_semantics": "inverse"})
    tensors = stored_tensors("llama-fp8")
    tensors[f"{DOWN}.weight_scale_inv"] = 1 / tensors[f"{DOWN}.weight_scale_inv"].float()
    torch.testing.assert_close(
        read("llama-fp8", DOWN, tensors, scheme).dense(), read("llama-fp8", DOWN).dense()
    )
    tensors[f"{DOWN}.weight_scale_inv"][0, 0] = 0
    with pytest.raises(ModelError, match="weight_scale_inv holds a divisor of 0"):
        read("llama-fp8", DOWN, tensors, scheme)


def test_a_last_block_can_be_short():
    tensors = stored_tensors("llama-fp8")
    tensors[f"{DOWN}.weight"] = tensors[f"{DOWN}.weight"][:, :200]
    short = scheme_for(settings_of("llama-fp8")).read(Stored(tensors, DOWN, 64, 200))
    assert torch.equal(short.dense(), read("llama-fp8", DOWN).dense()[:, :200])


def test_a_group_size_of_minus_one_is_a_whole_row():
    tensors = stored_tensors("llama-auto-round")
    tensors |= {f"{Q}.{leaf}": tensors[f"{Q}.{leaf}"][:1] for leaf in ("scales", "qzeros")}
    quantized = read(
        "llama-auto-round", Q, tensors, scheme_for({"quant_method": "gptq", "bits": 4, "group_size": -1})
    )
    assert quantized.groups.tolist() == [0] * 64
    assert torch.equal(quantized.dense()[:, :32], read("llama-auto-round", Q).dense()[:, :32])


def test_older_compressed_tensors_checkpoints_are_read():
    tensors = stored_tensors("llama-compressed")
    tensors[f"{Q}.weight_g_idx"] = torch.full((64,), -1, dtype=torch.int32)
    tensors[f"{Q}.weight_zero_point"] = torch.zeros(64, 2, dtype=torch.int8)
    settings = compressed()
    del settings["quant_method"]
    assert_reads_as_the_tool("llama-compressed", scheme_for(settings, key="compression_config"), tensors)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "file", "settings"),
    [
        ("llama-gptq", "quantize_config.json", {"bits": 4, "group_size": 32, "desc_act": True, "sym": True}),
        ("llama-awq", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
    ],
)
def test_settings_are_found_in_the_tools_own_file(name, file, settings, encoding, tmp_path):
    (tmp_path / file).write_text(json.dumps(settings, indent=2), encoding=encoding, newline="\r\n")
    assert_reads_as_the_tool(name, scheme_for(None, tmp_path))


@pytest.mark.parametrize("text", ["", '{"bits": 4', "[4]", '{"group_size": 32}'])
def test_a_damaged_settings_file_is_named(text, tmp_path):
    (tmp_path / "quantize_config.json").write_text(text)
    with pytest.raises(ModelError, match=r"quantize_config\.json"):
        scheme_for(None, tmp_path)


@pytest.mark.parametrize(
    "settings", [None, {}, compressed(format="dense", config_groups={}, kv_cache_scheme={"num_bits": 8})]
)
def test_plain_weights_have_no_scheme(settings):
    assert scheme_for(settings) is None


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
AUTO_ROUND = GPTQ | {"quant_method": "auto-round", "packing_format": "auto_round:auto_awq"}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}
MXFP4 = "mxfp4-pack-quantized"
ONLINE = {"config_groups": {"u": {"type": "hadamard", "apply": [{"location": "input"}]}}}
BAD_TARGET = {"only": {"targets": ["re:("], "weights": {}}}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, "'bitsandbytes'; the supported methods are auto-round, awq, comp"),
        ({"bits": 4, "group_size": 64}, "has no quant_method"),
        ({"quant_method": "gptq"}, "lacks bits"),
        (GPTQ | {"bits": 3}, "bits = 3"),
        (GPTQ | {"bits": 2}, "bits = 2"),
        (GPTQ | {"dynamic": {"+:mlp": {"bits": 3}}}, "dynamic.+:mlp.bits = 3"),
        (GPTQ | {"group_size": -2}, "group_size = -2"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format = 'marlin'"),
        (GPTQ | {"is_marlin_format": True}, "is_marlin_format"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype = 'int16'"),
        (GPTQ | {"rotation": "hadamard"}, "sets rotation"),
        ({"quant_method": "awq", "version": "gemv"}, "version = 'gemv'"),
        ({"quant_method": "awq", "bits": 8}, "bits = 8"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt = 'e5m2'"),
        ({"quant_method": "fp8", "weight_block_size": [0, 128]}, "weight_block_size.0 = 0"),
        (AUTO_ROUND | {"packing_format": "auto_round:llm_compressor"}, "'auto_round:llm_compressor'"),
        (AUTO_ROUND | {"extra_config": {"lm_head": {"bits": 8}}}, "8-bit layers in AWQ's packing"),
        (AUTO_ROUND | {"act_bits": 8}, "act_bits = 8"),
        (compressed(format="nvfp4-pack-quantized"), "format = 'nvfp4-pack-quantized'"),
        (compressed(format="dense"), "save_compressed=True"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "'sparse-24-bitmask'"),
        (compressed(transform_config=ONLINE), "location = 'input'"),
        (compressed(config_groups=BAD_TARGET), "'(', which is not a pattern"),
        (compressed({"num_bits": 2}), "num_bits = 2"),
        (compressed({"type": "float"}), "format = 'pack-quantized' and 4-bit float weights"),
        (compressed({"type": "float", "num_bits": 8, "symmetric": False}), "asymmetric float"),
        (
            compressed({"type": "float", "group_size": 64}, format=MXFP4),
            "64, which is neither NVFP4 nor MXFP4",
        ),
        (compressed({"type": "float", "actorder": "group"}, format=MXFP4), "float weights in act-order"),
        (compressed({"type": "float", "num_bits": 8}, format="mxfp8-quantized"), "'mxfp8-quantized'"),
        (compressed(ignore=["re:("]), "its ignore has the target '('"),
        (MODELOPT | {"quant_algo": "NVFP4_AWQ"}, "quant_algo = 'NVFP4_AWQ', which is not supported"),
        (
            MODELOPT | {"quantized_layers": {Q: {"quant_algo": "W4A8_AWQ"}}},
            f"{Q} has quant_algo = 'W4A8_AWQ'",
        ),
        (MODELOPT | {"quant_algo": 4}, "quant_algo = 4"),
        (MODELOPT | {"group_size": -16}, "group_size = -16"),
        (MODELOPT | {"ignore": "lm_head"}, "ignore = 'lm_head'"),
        (compressed({"strategy": "tensor_group"}), "strategy = 'tensor_group'"),
        (compressed({"strategy": "block"}), "'block', but no size"),
    ],
)
def test_an_unsupported_format_is_refused_by_name(settings, cause):
    with pytest.raises(ModelError, match=re.escape(cause)):
        scheme_for(settings)


NEEDED = {
    "llama-gptq": ["qweight", "qzeros", "scales", "g_idx"],
    "llama-awq": ["qweight", "qzeros", "scales"],
    "llama-fp8": ["weight", "weight_scale_inv"],
    "llama-compressed-fp8": ["weight", "weight_scale"],
    "llama-compressed-act-order": ["weight_packed", "weight_scale", "weight_zero_point", "weight_g_idx"],
}


def with_last(tensor, value):
    changed = tensor.float().flatten().clone()
    changed[-1] = value
    return changed.view(tensor.shape).to(tensor.dtype)


@pytest.mark.parametrize(("name", "leaf"), [(name, leaf) for name in NEEDED for leaf in NEEDED[name]])
def test_a_missing_or_damaged_tensor_is_named(name, leaf):
    tensors, key = stored_tensors(name), f"{DOWN}.{leaf}"
    tensor = tensors.pop(key)
    damaged = [
        tensor[1:],
        tensor[None, None],
        tensor.to(torch.int16 if tensor.is_floating_point() else torch.float32),
    ]
    if tensor.is_floating_point():
        damaged += [with_last(tensor, torch.nan)] + [with_last(tensor, torch.inf)] * (tensor.itemsize > 1)
    if "g_idx" in leaf:
        damaged += [with_last(tensor, 99), with_last(tensor, -1), torch.zeros_like(tensor)]
    for change in [{}, *({key: each} for each in damaged)]:
        with pytest.raises(ModelError, match=re.escape(key)):
            read(name, DOWN, tensors | change)


@pytest.mark.parametrize(("change", "leaf"), [({"bits": 8}, "qweight"), ({"group_size": 64}, "scales")])
def test_tensors_that_disagree_with_the_config_are_named(change, leaf):
    with pytest.raises(ModelError, match=f"{leaf} has shape .*, but its config calls for"):
        read("llama-gptq", DOWN, scheme=scheme_for(settings_of("llama-gptq") | change))


def test_unpacked_codes_must_fit_their_bits():
    tensors, prefix = stored_tensors("llama-compressed-mixed"), "model.layers.1.self_attn.o_proj"
    tensors[f"{prefix}.weight"] = torch.full((64, 64), -9, dtype=torch.int8)
    with pytest.raises(ModelError, match="weight holds values that do not fit in 4 bits"):
        read("llama-compressed-mixed", prefix, tensors)


def test_awq_scales_on_an_activation_function_are_refused():
    tensors = stored_tensors("llama-awq") | {"model.layers.0.mlp.act.scales": torch.full((128,), 2.0)}
    with pytest.raises(ModelError, match=r"mlp\.act\.scales scales an activation function"):
        read("llama-awq", DOWN, tensors)
