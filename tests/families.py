"""The options of `save_tiny` for each family that the manual lists."""

_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32, "num_experts": 4}
_GEMMA_4 = {
    "sliding_window": 8,
    "layer_types": ["sliding_attention", "full_attention"],
    "global_head_dim": 32,
    "attention_k_eq_v": True,
    "final_logit_softcapping": 5.0,
}
# Each option that some size of Gemma 4 has. Its layers 2 and 3 read the keys and values of layers 0 and 1.
GEMMA_4_WITH_EVERYTHING = _GEMMA_4 | {
    "family": "gemma4_text",
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "vocab_size_per_layer_input": 400,
    "hidden_size_per_layer_input": 24,
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 32,
}

FAMILIES = {
    "llama2": {"num_key_value_heads": 4},
    "llama3": {
        "tie_word_embeddings": True,
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 1e4,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 32,
        },
    },
    "mistral": {"family": "mistral", "sliding_window": 8},
    "qwen2": {"family": "qwen2"},
    "qwen3": {"family": "qwen3"},
    "smollm3": {"family": "smollm3", "no_rope_layers": [1, 0]},
    "gemma2": {
        "family": "gemma2",
        "sliding_window": 8,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 5.0,
    },
    "gemma3": {
        "family": "gemma3_text",
        "sliding_window": 8,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "gemma4": {
        "family": "gemma4_text",
        **_GEMMA_4,
        "hidden_size_per_layer_input": 0,
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 32,
    },
    "gemma4-unified": {"family": "gemma4_unified_text", **_GEMMA_4},
    "phi3": {"family": "phi3", "sliding_window": 8},
    "gpt2": {"family": "gpt2"},
    "gpt-neox": {"family": "gpt_neox"},
    "opt": {"family": "opt"},
    "mixtral": {"family": "mixtral", "num_local_experts": 4},
    "qwen2-moe": {"family": "qwen2_moe", "shared_expert_intermediate_size": 32, **_EXPERTS},
    "qwen3-moe": {"family": "qwen3_moe", **_EXPERTS},
    "granitemoe": {
        "family": "granitemoe",
        "num_local_experts": 4,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.5,
        "attention_multiplier": 0.2,
        "logits_scaling": 2.0,
    },
}
