import codecs
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from paceline_engine.loading import loader
from paceline_engine.loading.checkpoint import Checkpoint
from paceline_engine.models.projections import insert_placeholders
from paceline_engine.settings import EngineSettings
from tests.engine.loading.editing import edit_config, logits_of, refusal
from tests.engine.running import assert_close, assert_same_bits, load, random_tokens, reference_logits
from tests.engine.steps import expected_of_steps, run_steps
from tests.tiny import byte_tokenizer, reference_model, save_tiny


@pytest.fixture(scope="module")
def original(tiny):
    return tiny()


@pytest.fixture
def sharded(original, folder):
    (folder / "model.safetensors").unlink()
    reference_model(original).save_pretrained(folder, max_shard_size="100KB")
    return folder


@pytest.mark.parametrize(
    ("backend", "draft", "quantization", "is_int8"),
    [
        ("fused", False, "auto", False),
        ("fused", False, "int8", True),
        ("fused", True, "auto", True),
        ("fused", True, "none", False),
        ("reference", True, "auto", False),
    ],
)
def test_only_a_draft_on_the_kernels_is_quantised_by_default(original, backend, draft, quantization, is_int8):
    runner = load(original, backend, draft=draft, quantization=quantization)
    exact = reference_logits(reference_model(original), random_tokens(40))
    error = (logits_of(runner) - exact).std() / exact.std()
    size = runner.weight_bytes / Path(original, "model.safetensors").stat().st_size
    assert (1e-3 < error < 0.06 and size < 0.5) if is_int8 else (error < 1e-5 and size > 0.9)
    assert f" {'int8' if is_int8 else 'float32'} weights" in runner.backend.description


@pytest.mark.parametrize("backend", ["fused", "packed"])
def test_int8_is_smaller_and_stays_close_to_the_original(original, backend):
    exact, rounded = load(original, backend), load(original, backend, quantization="int8")
    error = logits_of(rounded) - logits_of(exact)
    assert 0 < error.std() < 0.06 * logits_of(exact).std()
    assert rounded.weight_bytes < 0.5 * exact.weight_bytes


def test_without_the_kernels_the_reference_backend_runs_and_says_why(original, monkeypatch):
    monkeypatch.setattr("paceline_engine.kernels.unavailable", "they were not built")
    backend = load(original, draft=True).backend
    assert backend.name == "reference"
    assert "because they were not built; float32 weights" in backend.description


@pytest.mark.parametrize(("dtype", "kv"), [("auto", torch.float32), ("bfloat16", torch.float16)])
def test_the_kv_cache_is_fp32_only_for_fp32_weights(original, dtype, kv):
    assert load(original, dtype=dtype).pool.layers[0]["keys"].dtype == kv


def test_a_config_that_claims_a_narrower_dtype_rounds_nothing(original, folder):
    edit_config(folder, dtype="bfloat16")
    assert_same_bits(logits_of(load(folder)), logits_of(load(original)))


def test_a_checkpoint_of_mixed_dtypes_rounds_nothing(folder):
    path = folder / "model.safetensors"
    save_file(
        {name: w.bfloat16() if "mlp" in name else w.clone() for name, w in load_file(path).items()}, path
    )
    assert_same_bits(logits_of(load(folder)), logits_of(load(folder, dtype="float32")))


def test_a_sharded_checkpoint_loads(original, sharded):
    assert_same_bits(logits_of(load(sharded)), logits_of(load(original)))


def test_a_missing_shard_is_named_without_advice_about_pickles(sharded):
    shard = min(sharded.glob("*.safetensors"))
    shard.unlink()
    assert refusal(sharded).endswith(f"has no {shard.name}")


def test_pickled_weights_load_only_when_asked_for(original, folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert "--load-format pt" in refusal(folder)
    assert_close(logits_of(load(folder, load_format="pt")), logits_of(load(original)))


@pytest.mark.parametrize("name", ["org/model", "org/model@branch"])
def test_all_files_come_from_one_commit_even_if_the_branch_moves(original, tmp_path, monkeypatch, name):
    commits = ["a" * 40, "b" * 40, "c" * 40]
    heads = iter(commits)

    def download(repository, revision, **options):
        snapshot = tmp_path / (revision if revision in commits else next(heads))
        return shutil.copytree(original, snapshot, dirs_exist_ok=True)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    checkpoint = Checkpoint(name, EngineSettings())
    loaded, fingerprinted = checkpoint.weight_files(), checkpoint.weight_files()
    assert loaded == fingerprinted == [tmp_path / commits[0] / "model.safetensors"]


def test_a_missing_folder_is_refused(tmp_path):
    assert refusal(tmp_path / "absent") == f"{tmp_path / 'absent'} is not a folder"


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("config.json", "no config.json"),
        ("tokenizer*", "tokenizer"),
        ("*.safetensors", "no model.safetensors"),
    ],
)
def test_a_missing_file_is_named(folder, pattern, message):
    for path in folder.glob(pattern):
        path.unlink()
    assert message in refusal(folder).replace(str(folder), "")


@pytest.mark.parametrize("family", ["gpt2", "qwen2"])
def test_a_tokenizer_is_never_made_up(tmp_path, family):
    AutoConfig.for_model(family).save_pretrained(tmp_path)
    assert "has no tokenizer files" in refusal(tmp_path)


@pytest.mark.parametrize(
    "name", ["model.safetensors", "config.json", "tokenizer.json", "tokenizer_config.json"]
)
def test_a_truncated_file_is_named(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:-50])
    assert name in refusal(folder)


@pytest.mark.parametrize(
    "name",
    [
        "config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "model.safetensors.index.json",
        "chat_template.jinja",
    ],
)
def test_a_file_with_a_byte_order_mark_is_named(sharded, name):
    (sharded / name).write_bytes(codecs.BOM_UTF8 + (sharded / name).read_bytes())
    assert f"{name} starts with a byte-order mark" in refusal(sharded)


def test_a_byte_order_mark_in_any_other_file_does_no_harm(original, folder):
    path = folder / "generation_config.json"
    path.write_bytes(codecs.BOM_UTF8 + path.read_bytes())
    (folder / "results.json").write_bytes(codecs.BOM_UTF8 + b"{")
    assert_same_bits(logits_of(load(folder)), logits_of(load(original)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 3}, "lack 9 of its weights, such as model.layers.2."),
        ({"intermediate_size": 96}, "model.layers.0.mlp.down_proj.weight has shape [64, 100]"),
        ({"quantization_config": {"quant_method": "novel"}}, "novel"),
        ({"model_type": "novel"}, "novel"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(folder, changes, message):
    edit_config(folder, **changes)
    assert message in refusal(folder)


@pytest.mark.parametrize(
    ("family", "message"),
    [
        *((family, "is not among the families") for family in ("mamba", "jamba", "qwen3_next")),
        *((family, "no attention that transformers lets") for family in ("rwkv", "mpt", "bloom")),
        ("t5", "encoder-decoder"),
        ("vit", "not a causal language model"),
    ],
)
def test_an_architecture_that_cannot_work_is_refused_before_its_weights_are_needed(tmp_path, family, message):
    AutoConfig.for_model(family).save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    assert message in refusal(tmp_path)


def test_attention_with_an_unknown_argument_is_refused(original, monkeypatch):
    model = reference_model(original).requires_grad_(False)
    insert_placeholders(model)
    model.model.layers[0].self_attn.register_forward_pre_hook(
        lambda module, inputs, options: (inputs, options | {"slopes": 1}), with_kwargs=True
    )
    monkeypatch.setattr(loader, "read_model", lambda *arguments: model)
    assert "its attention takes slopes" in refusal(original, "reference")


@pytest.mark.parametrize("backend", ["packed", "reference"])
def test_attention_with_sinks_gives_the_logits_of_transformers(tmp_path, backend):
    name = save_tiny(tmp_path, "gpt_oss", num_local_experts=4, sliding_window=8)
    runner = load(name, backend)
    assert_close(run_steps(runner), expected_of_steps(reference_model(name), runner.vocabulary_size))


def test_a_model_that_mixes_tokens_outside_attention_is_refused(original, monkeypatch):
    model = reference_model(original).requires_grad_(False)
    insert_placeholders(model)
    model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, out: out.cumsum(dim=1))
    monkeypatch.setattr(loader, "read_model", lambda *arguments: model)
    assert "mixes tokens outside attention" in refusal(original, "reference")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_model_len": 513}, "--max-model-len 513 is more than its context of 512"),
        ({"kv_cache_memory_bytes": 100}, "raise --kv-cache-memory-bytes"),
        ({"quantization": "awq"}, "--quantization awq was given, but it is not quantised"),
        ({"device": "cuda:99"}, "--device cuda:99: torch sees"),
        *(
            ({"device": name}, "--device must be")
            for name in ("tpu", "", "cpu:0", "cuda:", "cuda:00", "cuda:-1")
        ),
    ],
)
def test_a_setting_that_cannot_work_is_refused_by_its_flag(original, options, message):
    assert message in refusal(original, **options)


def test_an_id_without_a_token_can_never_be_sampled(folder):
    path = folder / "tokenizer.json"
    saved = json.loads(path.read_bytes())
    saved["model"]["vocab"] |= {token["content"]: token["id"] for token in saved["added_tokens"]}
    gap = saved["model"]["vocab"].pop("#")
    path.write_text(json.dumps(saved))
    assert np.flatnonzero(np.isinf(logits_of(load(folder))[0])).tolist() == [gap]


def test_the_estimate_counts_per_layer_embeddings(tmp_path, monkeypatch):
    per_layer = {"vocab_size_per_layer_input": 40_000, "hidden_size_per_layer_input": 16}
    name = save_tiny(tmp_path, "gemma4_text", dtype=torch.bfloat16, global_head_dim=16, **per_layer)
    needed, options = load(name, "packed").weight_bytes, {"kv_cache_memory_bytes": 1 << 20}
    monkeypatch.setattr("paceline_engine.host_limits.free_memory", lambda: int(0.9 * needed))
    assert "its weights need about" in refusal(name, "packed", **options)
    monkeypatch.setattr("paceline_engine.host_limits.free_memory", lambda: int(1.1 * needed))
    load(name, "packed", **options)


def test_a_model_that_cannot_fit_is_refused_before_its_weights_are_needed(tmp_path, monkeypatch):
    AutoConfig.for_model("llama", dtype="bfloat16").save_pretrained(tmp_path)  # Llama 2 7B
    byte_tokenizer().save_pretrained(tmp_path)
    monkeypatch.setattr("paceline_engine.host_limits.free_memory", lambda: 5 * 10**9)
    assert refusal(tmp_path, "fused").endswith(
        "its weights need about 13.5 GB in this process, which can have 5.0 GB; "
        "try --quantization int4 (4.0 GB), or -tp or -pp over at least 3 times as many hosts"
    )
    assert "has no model.safetensors" in refusal(tmp_path, "fused", quantization="int4")
