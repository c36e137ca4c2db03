import numpy as np
import pytest
import torch

from paceline_engine.batch import Span
from paceline_engine.tree import ROOT
from tests.engine.running import (
    BACKENDS,
    EXACT,
    assert_close,
    branch,
    load,
    moves_of,
    random_tokens,
    reference_logits,
    run,
)
from tests.families import FAMILIES
from tests.tiny import byte_tokenizer, reference_model, save_tiny

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128}
MIXED_WINDOWS = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
GEMMA_4 = {
    "family": "gemma4_text",
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 8,
    "global_head_dim": 32,
    "vocab_size_per_layer_input": 400,
    "hidden_size_per_layer_input": 8,
}
FUSABLE = {
    "llama": {},
    "llama3-rope": {"rope_parameters": FAMILIES["llama3"]["rope_parameters"]},
    "yarn": {"rope_parameters": YARN},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "tied": {"tie_word_embeddings": True},
    "tied-bf16": {"tie_word_embeddings": True, "dtype": torch.bfloat16},
    "tied-fp16": {"tie_word_embeddings": True, "dtype": torch.float16},
    "bf16": {"dtype": torch.bfloat16},
    "fp16": {"dtype": torch.float16},
    "head-48": {"head_dim": 48, "num_key_value_heads": 1},
    "head-80": {"head_dim": 80, "num_key_value_heads": 4},
    "head-128": {"head_dim": 128},
    "llama-with-a-stray-window": {"sliding_window": 8},
    "mistral": {"family": "mistral", "sliding_window": 8},
    "qwen2": {"family": "qwen2"},
    "qwen2-mixed-windows": {"family": "qwen2", **MIXED_WINDOWS},
    "qwen3": {"family": "qwen3"},
    "smollm3": {"family": "smollm3", "no_rope_layers": [1, 0]},
    "qwen2-moe": {"family": "qwen2_moe", "shared_expert_intermediate_size": 32, **EXPERTS, **MIXED_WINDOWS},
    "mixtral": FAMILIES["mixtral"],
    "gemma3-with-a-stray-softcap": FAMILIES["gemma3"] | {"attn_logit_softcapping": 2.0},
    "gemma2": {"family": "gemma2", "sliding_window": 8, "attn_logit_softcapping": 2.0},
    "head-sizes-by-layer": GEMMA_4,
    "kv-heads-by-layer": GEMMA_4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "shared-kv-layers": GEMMA_4 | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
}
OTHERS = {
    "head-8": {"head_dim": 8},
    "gelu": {"hidden_act": "gelu"},
    "gpt2": {"family": "gpt2"},
    "gpt2-scaled-by-layer": {"family": "gpt2", "scale_attn_by_inverse_layer_idx": True},
    "opt": {"family": "opt"},
    "opt-fp16": {"family": "opt", "dtype": torch.float16},
    "stablelm": {"family": "stablelm"},
    "phimoe": {"family": "phimoe", "sliding_window": 8, "num_local_experts": 4},
    "phi3": {"family": "phi3", "sliding_window": 8},
}
MODELS = FUSABLE | OTHERS
PARENTS = (ROOT, ROOT, 0, 1, 1, 3, 2, 5, 7, 8, 9, 10, 11, 12)  # deeper than the windows
NODES = random_tokens(len(PARENTS), seed=1)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    models = {}

    def get(kind):
        if kind not in models:
            name = save_tiny(tmp_path_factory.mktemp(kind), **MODELS[kind])
            models[kind] = name, reference_model(name)
        return models[kind]

    return get


def tree_logits(reference, trunk):
    paths = [trunk + branch(NODES, PARENTS, node) for node in range(len(NODES))]
    return np.stack([reference_logits(reference, path)[-1] for path in paths])


@pytest.mark.parametrize(
    ("kind", "backend"),
    [(kind, backend) for kind in MODELS for backend in BACKENDS if kind in FUSABLE or backend != "fused"],
)
def test_chunked_prefill_on_scattered_pages_gives_the_logits_of_transformers(saved, kind, backend):
    name, reference = saved(kind)
    runner = load(name, backend, **EXACT)
    long, short = random_tokens(100), random_tokens(33, seed=2)
    pages = [9, 2, 30, 0]

    (nothing,) = run(runner, [Span(long[:5], 0, pages, outputs=0)])
    other, first = run(runner, [Span(short, 0, [5, 1]), Span(long[5:64], 5, pages, outputs=59)])
    (second,) = run(runner, [Span(long[64:65], 64, pages)])
    (third,) = run(runner, [Span(long[65:], 65, pages, outputs=35)])

    size = runner.vocabulary_size
    assert nothing.shape == (0, size)
    assert_close(np.concatenate([first, second, third]), reference_logits(reference, long)[5:, :size])
    assert_close(other, reference_logits(reference, short)[-1:, :size])


@pytest.mark.parametrize(
    ("kind", "backend"),
    [
        (kind, backend)
        for kind in ("llama", "mistral", "gpt2", "kv-heads-by-layer", "shared-kv-layers")
        for backend in BACKENDS
        if kind in FUSABLE or backend != "fused"
    ],
)
def test_a_node_sees_only_its_branch_whether_the_tree_is_whole_grown_or_compacted(saved, kind, backend):
    name, reference = saved(kind)
    runner = load(name, backend)
    trunk, pages = random_tokens(27), [7, 3]  # the tree crosses into the second page
    expected = tree_logits(reference, trunk)

    (whole,) = run(runner, [Span(trunk + NODES, 0, [1, 0], PARENTS, outputs=len(NODES))])
    assert_close(whole, expected)

    run(runner, [Span(trunk, 0, pages)])
    for first, end in [(0, 2), (2, 5), (5, 6), (6, 14)]:
        (grown,) = run(runner, [Span(NODES[first:end], 27 + first, pages, PARENTS[:end], end - first)])
        assert_close(grown, expected[first:end])

    accepted = [1, 3, 5, 7, 8, 9]
    (after,) = run(runner, [Span([42], 27 + len(accepted), pages)], moves_of(pages, 27, accepted))
    assert_close(after, reference_logits(reference, [*trunk, *branch(NODES, PARENTS, 9), 42])[-1:])


@pytest.mark.parametrize("kind", OTHERS)
def test_a_model_that_only_resembles_llama_is_not_fused(saved, kind):
    assert load(saved(kind)[0]).backend.name != "fused"


@pytest.mark.parametrize("rows", [-1, 40])
def test_logits_cover_only_ids_that_have_both_a_token_and_a_row(tmp_path, rows):
    tokens = len(byte_tokenizer())
    runner = load(save_tiny(tmp_path, vocab_size=tokens + rows))
    assert run(runner, [Span([1], 0, [0])])[0].shape == (1, min(tokens, tokens + rows))


@pytest.mark.slow
def test_gpt2_gives_the_logits_of_transformers_to_the_end_of_its_context():
    name = "openai-community/gpt2"
    runner, tokens = load(name, threads=2), random_tokens(1024)
    run(runner, [Span(tokens[:1000], 0, range(32), outputs=0)])
    (logits,) = run(runner, [Span(tokens[1000:], 1000, range(32), outputs=24)])
    expected = reference_logits(reference_model(name), tokens)[1000:]
    assert runner.max_model_len == 1024
    assert_close(logits, expected, 1e-5)
    assert logits.argmax(axis=1).tolist() == expected.argmax(axis=1).tolist()
