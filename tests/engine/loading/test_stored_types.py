import pytest
import torch

from paceline_engine.backends.reference.backend import ReferenceBackend
from paceline_engine.batch import Batch, Span
from paceline_engine.loading.checkpoint import Checkpoint
from paceline_engine.loading.weights import read_model
from paceline_engine.parallel.group import Group
from tests.engine.checkpoints import quantised_checkpoint
from tests.engine.loading.editing import TOKENS, edit_tensors, logits_of, refusal
from tests.engine.running import EXACT, assert_close, assert_same_bits, load, reference_logits, small_settings
from tests.families import FAMILIES
from tests.tiny import reference_model, save_tiny

DEEPSEEK = {
    "family": "deepseek_v3",
    "first_k_dense_replace": 1,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "moe_intermediate_size": 16,
    "num_key_value_heads": 4,
    "q_lora_rank": 16,
    "kv_lora_rank": 16,
    "qk_rope_head_dim": 16,
}


def with_small_tensors_in(dtype, folder, **options):
    def narrowed(tensors):
        return {
            name: (each + 0.01).to(dtype) if each.ndim == 1 or ".gate." in name else each.bfloat16()
            for name, each in tensors.items()
        }

    edit_tensors(name := save_tiny(folder, **options), narrowed)
    return name


def read(name):
    return read_model(Checkpoint(name, small_settings()), small_settings(), None)


@pytest.mark.parametrize(
    ("options", "dtype"),
    [(FAMILIES["qwen2"], torch.float32), (FAMILIES["qwen2"], torch.float16), (DEEPSEEK, torch.float32)],
)
def test_small_tensors_of_another_type_neither_widen_the_matrices_nor_are_rounded(tmp_path, options, dtype):
    name = with_small_tensors_in(dtype, tmp_path, **options)
    runner = load(name, **EXACT)
    assert runner.backend.weight_format == "bfloat16"
    assert_close(logits_of(runner), reference_logits(reference_model(name), TOKENS))


@pytest.mark.parametrize("family", ["gpt2", "mixtral"])
def test_fp32_norms_and_routers_work_among_16_bit_activations(tmp_path, monkeypatch, family):
    name = with_small_tensors_in(torch.float32, tmp_path, **FAMILIES[family])
    backend = ReferenceBackend(torch.device("cpu"), Group(), 1)
    monkeypatch.setattr(backend, "activation_dtype", lambda weights: weights)  # as on a GPU
    forward = backend.build(read(name), torch.bfloat16)
    forward.attach(backend.new_pool(forward.cache_specs, 1, torch.bfloat16))
    logits = forward(Batch([Span(TOKENS[:3], 0, [0])]))
    assert logits.dtype == torch.bfloat16
    assert_close(logits.float().numpy(), reference_logits(reference_model(name), TOKENS[:3])[-1:], 0.05)


def test_tensors_that_the_model_does_not_use_change_nothing(tmp_path):
    name = quantised_checkpoint("llama-gptq", tmp_path)
    edit_tensors(
        name,
        lambda tensors: {
            key: each.bfloat16() if key.endswith(".weight") else each for key, each in tensors.items()
        },
    )
    expected = logits_of(load(name))
    strays = {
        "model.layers.0.self_attn.q_proj.bias": torch.zeros(64, dtype=torch.float16),
        "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8),
        "model.layers.2.eh_proj.weight": torch.ones(4, 4),
        "model.layers.2.mlp.up_proj.weight": torch.ones(4, 4, dtype=torch.float8_e4m3fn),
        "mtp.fc.weight": torch.ones(4, 4),
        "model.visual.patch_embed.weight": torch.ones(4, 4, dtype=torch.float16),
    }
    edit_tensors(name, lambda tensors: tensors | strays)
    runner = load(name)
    assert runner.pool.layers[0]["keys"].dtype == torch.float16
    assert_same_bits(logits_of(runner), expected)


@pytest.mark.parametrize("tied", [False, True])
def test_the_estimate_of_an_unlisted_family_with_a_large_embedding_is_right(tmp_path, monkeypatch, tied):
    name = save_tiny(tmp_path, "olmo2", dtype=torch.bfloat16, vocab_size=8000, tie_word_embeddings=tied)
    needed, options = load(name, "packed").weight_bytes, {"kv_cache_memory_bytes": 1 << 20}
    monkeypatch.setattr("paceline_engine.host_limits.free_memory", lambda: int(0.95 * needed))
    assert "its weights need about" in refusal(name, "packed", **options)
    monkeypatch.setattr("paceline_engine.host_limits.free_memory", lambda: int(1.05 * needed))
    assert load(name, "packed", **options).weight_bytes == needed
