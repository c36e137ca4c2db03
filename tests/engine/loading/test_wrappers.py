import json
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForImageTextToText

from paceline_engine.errors import ModelError
from paceline_engine.loading.checkpoint import Checkpoint
from paceline_engine.loading.pairing import check_pair
from paceline_engine.loading.weights import read_model
from paceline_engine.models.projections import Projection, modules_of
from tests.engine.checkpoints import quantised_checkpoint
from tests.engine.loading.editing import TOKENS, edit_config, edit_tensors, logits_of, refusal
from tests.engine.running import assert_close, assert_same_bits, load, reference_logits, small_settings
from tests.tiny import byte_tokenizer

TEXT = {
    "hidden_size": 64,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": len(byte_tokenizer()),
    "max_position_embeddings": 512,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
VISION = {"hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_VISION = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 64}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
GEMMA4 = {"global_head_dim": 32, "vocab_size_per_layer_input": 320, "hidden_size_per_layer_input": 16}
WRAPPERS = {
    "mistral3": ({"model_type": "mistral"}, VISION),
    "llava": ({"model_type": "llama"}, VISION),
    "idefics3": ({"model_type": "llama"}, VISION),
    "gemma4": (GEMMA4 | {"layer_types": ["sliding_attention", "full_attention"]}, VISION),
    "qwen2_5_vl": (MROPE, QWEN_VISION),
    "qwen3_vl": (MROPE, QWEN_VISION),
    "qwen3_vl_moe": (MROPE | EXPERTS, QWEN_VISION),
    "glm4v": (MROPE, QWEN_VISION),  # transformers has no class for its language model alone
    "qwen3_5": (DELTA_NET, QWEN_VISION),
    "qwen3_5_moe": (DELTA_NET | EXPERTS | {"shared_expert_intermediate_size": 16}, QWEN_VISION),
}


def save_wrapper(folder, model_type, *, tied=False, published_names=True):
    text, vision = json.loads(json.dumps(WRAPPERS[model_type]))
    text = TEXT | text | {"tie_word_embeddings": tied}
    config = AutoConfig.for_model(
        model_type, text_config=text, vision_config=vision, tie_word_embeddings=tied
    )
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder, save_original_format=published_names)
    byte_tokenizer().save_pretrained(folder)
    return model


def assert_serves_the_text_of(model, folder, backend=None):
    runner = load(folder, backend)
    assert_close(logits_of(runner), reference_logits(model, TOKENS))
    return runner


@pytest.mark.parametrize(
    ("model_type", "backend", "options"),
    [
        ("mistral3", "fused", {"tied": True}),
        ("llava", "fused", {}),
        ("llava", "fused", {"published_names": False}),
        ("idefics3", "fused", {}),
        ("gemma4", "packed", {"tied": True}),
        ("qwen2_5_vl", "fused", {}),
        ("qwen3_vl", "fused", {"tied": True}),
        ("glm4v", "packed", {}),
        ("glm4v", "reference", {"tied": True}),
    ],
)
def test_a_wrappers_text_gets_the_logits_of_transformers(tmp_path, model_type, backend, options):
    assert_serves_the_text_of(save_wrapper(tmp_path, model_type, **options), tmp_path, backend)
    assert check_pair(str(tmp_path), str(tmp_path), small_settings()).tokenizer_warnings == []


def test_mistral_small_keeps_its_own_head_though_its_config_leaves_tying_at_the_default(tmp_path):
    model, path = save_wrapper(tmp_path, "mistral3"), tmp_path / "config.json"
    fields = json.loads(path.read_bytes())
    del fields["tie_word_embeddings"], fields["text_config"]["tie_word_embeddings"]
    path.write_text(json.dumps(fields))
    assert "language_model.lm_head.weight" in load_file(tmp_path / "model.safetensors")
    assert_serves_the_text_of(model, tmp_path)


def test_qwen2_5_vl_is_read_from_its_flat_config(tmp_path):
    model = save_wrapper(tmp_path, "qwen2_5_vl")
    rope = {"rope_theta": 1e4, "rope_scaling": {"type": "mrope", "mrope_section": [4, 2, 2]}}
    fields = {"model_type": "qwen2_5_vl", "vision_config": QWEN_VISION, "sliding_window": 8} | TEXT | rope
    (tmp_path / "config.json").write_text(json.dumps(fields))
    assert_serves_the_text_of(model, tmp_path, "fused")


@pytest.mark.parametrize("transposed", [False, True])
def test_qwen3_vls_experts_are_read_either_way_round(tmp_path, transposed):
    model = save_wrapper(tmp_path, "qwen3_vl_moe", published_names=False)
    if transposed:
        edit_tensors(
            tmp_path, lambda tensors: {k: v.mT if ".experts." in k else v for k, v in tensors.items()}
        )
    assert_serves_the_text_of(model, tmp_path)


def test_a_wrapper_that_runs_as_itself_needs_and_keeps_no_tower(tmp_path):
    model = save_wrapper(tmp_path, "glm4v")
    size = load(tmp_path).weight_bytes
    edit_tensors(tmp_path, lambda tensors: {k: v for k, v in tensors.items() if "visual" not in k})
    assert assert_serves_the_text_of(model, tmp_path).weight_bytes == size


@pytest.mark.parametrize(
    ("name", "body", "head"),
    [
        ("llama-gptq", "language_model.model.", "language_model.lm_head."),
        ("llama-compressed-fp8", "model.language_model.", "lm_head."),
        ("mixtral-awq", "language_model.model.", "language_model.lm_head."),
    ],
)
def test_a_quantised_model_is_the_same_inside_a_wrapper(tmp_path, name, body, head):
    expected = logits_of(load(quantised_checkpoint(name, tmp_path, original_names=True)))
    text = json.loads((tmp_path / "config.json").read_bytes())
    fields = {"model_type": "llava", "quantization_config": text.pop("quantization_config")}
    (tmp_path / "config.json").write_text(json.dumps(fields | {"text_config": text}))
    tower = {"vision_tower.encoder.layers.0.mlp.fc1.weight": torch.ones(4, 4, dtype=torch.float8_e4m3fn)}

    def moved(key):
        return re.sub(r"^lm_head\.", head, re.sub(r"^model\.", body, key))

    edit_tensors(tmp_path, lambda tensors: {moved(key): each for key, each in tensors.items()} | tower)
    assert_same_bits(logits_of(load(tmp_path)), expected)


def test_a_wrapper_that_runs_as_itself_may_be_quantised(tmp_path):
    def rounded(tensors):
        return {k: v.to(torch.float8_e4m3fn) if k.endswith("_proj.weight") else v for k, v in tensors.items()}

    save_wrapper(tmp_path, "glm4v")
    edit_tensors(tmp_path, lambda tensors: {k: v.float() for k, v in rounded(tensors).items()})
    model = AutoModelForImageTextToText.from_pretrained(tmp_path, attn_implementation="eager")
    expected = reference_logits(model, TOKENS)
    edit_tensors(
        tmp_path,
        lambda tensors: (
            rounded(tensors) | {f"{k}_scale": torch.ones(()) for k in tensors if k.endswith("_proj.weight")}
        ),
    )
    edit_config(tmp_path, quantization_config={"quant_method": "fp8", "activation_scheme": "dynamic"})
    assert_close(logits_of(load(tmp_path)), expected)


@pytest.mark.parametrize("model_type", ["qwen3_5", "qwen3_5_moe"])
def test_qwen3_5_is_read_in_bf16_with_its_fp32_decays(tmp_path, monkeypatch, model_type):
    monkeypatch.setattr("paceline_engine.loading.skeleton.has_mixers", lambda kind: kind.endswith("_text"))
    save_wrapper(tmp_path, model_type, published_names=False)
    wide = ("A_log", "dt_bias", "linear_attn.norm.weight")
    edit_tensors(
        tmp_path,
        lambda tensors: (
            {key: each if key.endswith(wide) else each.bfloat16() for key, each in tensors.items()}
            | {"mtp.fc.weight": torch.ones(64, 128), "mtp.layers.0.mlp.gate.weight": torch.ones(4, 64)}
        ),
    )
    model = read_model(Checkpoint(str(tmp_path), small_settings()), small_settings(), None)
    assert (model.config.model_type, model.dtype) == (f"{model_type}_text", torch.bfloat16)
    held = model.state_dict() | {
        f"{name}.weight": each.read() for name, each in modules_of(model, Projection)
    }
    stored = load_file(tmp_path / "model.safetensors")
    text = {k.replace("language_model.", ""): v for k, v in stored.items() if not re.search("visual|mtp", k)}
    assert sum(key.endswith(wide) for key in text) == 3
    for key in (key for key in text if ".experts." not in key):
        torch.testing.assert_close(held[key], text[key], rtol=0, atol=0)


def test_a_wrapper_whose_files_have_no_language_model_is_refused(tmp_path):
    save_wrapper(tmp_path, "llava")
    edit_tensors(tmp_path, lambda tensors: {k: v for k, v in tensors.items() if "vision" in k})
    assert "its files have no language model" in refusal(tmp_path)


@pytest.mark.parametrize(
    "changes",
    [
        {"model_type": "llava", "text_config": {"model_type": "mamba"}},
        {"model_type": "t5"},
        {"quantization_config": {"quant_method": "novel"}},
    ],
)
def test_check_refuses_a_target_or_a_draft_for_the_reason_that_loading_gives(tiny, folder, changes):
    if "model_type" in changes:
        Path(folder, "config.json").write_text("{}")
    edit_config(folder, **changes)
    for pair in ((tiny(), str(folder)), (str(folder), tiny())):
        with pytest.raises(ModelError) as caught:
            check_pair(*pair, small_settings())
        assert str(caught.value) == refusal(folder)
