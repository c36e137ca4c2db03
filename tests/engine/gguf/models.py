"""The options of `save_tiny` for each family that is read from GGUF, within what llama.cpp can run."""

from tests.families import FAMILIES, GEMMA_4_WITH_EVERYTHING
from tests.hybrids import RECENT

# Rows must be whole blocks, of up to 256 weights.
SHAPE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "initializer_range": 0.06}

_EXPERTS = {"num_experts": 3, "moe_intermediate_size": 256}
_SHARED = _EXPERTS | {"shared_expert_intermediate_size": 256}
_QWEN3_5 = {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 32,
    "rope_parameters": RECENT["qwen3.5"]["rope_parameters"] | {"mrope_section": [3, 3, 2]},
}
_GEMMA = {"query_pre_attn_scalar": 64}
_GEMMA_4 = {"global_head_dim": 128, "num_global_key_value_heads": 1}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128}

_OPTIONS = {
    "llama2": FAMILIES["llama2"] | {"attention_bias": True, "mlp_bias": True},
    "llama3": FAMILIES["llama3"],
    "mistral": {"family": "mistral", "sliding_window": None},
    "mixtral": FAMILIES["mixtral"] | {"num_local_experts": 3},
    "smollm3": {"family": "smollm3", "num_hidden_layers": 4},
    "qwen2": FAMILIES["qwen2"] | {"rope_parameters": _YARN},
    "qwen2-moe": FAMILIES["qwen2-moe"] | _SHARED,
    "qwen3": FAMILIES["qwen3"] | {"tie_word_embeddings": True},
    "qwen3-moe": FAMILIES["qwen3-moe"] | _EXPERTS | {"norm_topk_prob": True},
    "qwen3.5": RECENT["qwen3.5"] | _QWEN3_5,
    "qwen3.5-moe": RECENT["qwen3.5-moe"] | _QWEN3_5 | _SHARED,
    "gemma2": FAMILIES["gemma2"] | _GEMMA,
    "gemma3": FAMILIES["gemma3"]
    | _GEMMA
    | {
        "num_hidden_layers": 6,
        "layer_types": None,
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e3},
        },
    },
    "gemma4": GEMMA_4_WITH_EVERYTHING
    | _GEMMA_4
    | _EXPERTS
    | {"hidden_size_per_layer_input": 64, "vocab_size_per_layer_input": 320},
    "gemma4-unified": FAMILIES["gemma4-unified"] | _GEMMA_4,
    "gpt-oss": RECENT["gpt-oss"] | {"num_local_experts": 3, "max_position_embeddings": 131072},
}
# The tokenizer has fewer tokens than this, so the files have padding rows.
MODELS = {name: options | SHAPE | {"vocab_size": 320} for name, options in _OPTIONS.items()}
