"""The options of `save_tiny` for each listed family with recurrent layers, and for other recent ones."""

from tests.families import GEMMA_4_WITH_EVERYTHING

_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_LAYERS = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "linear_attention", "full_attention", "linear_attention"],
}
_QWEN3_5 = _LAYERS | {
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [2, 1, 1],
    },
}
_LFM2 = {"num_hidden_layers": 4, "layer_types": ["conv", "conv", "full_attention", "conv"]}
_GRANITE_4 = _LAYERS | {
    "family": "granitemoehybrid",
    "mamba_n_heads": 8,
    "mamba_d_head": 16,
    "mamba_d_state": 16,
    "mamba_chunk_size": 32,
    "shared_intermediate_size": 32,
    "position_embedding_type": "nope",
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.5,
    "attention_multiplier": 0.2,
    "logits_scaling": 2.0,
}

HYBRIDS = {
    "qwen3.5": _QWEN3_5 | {"family": "qwen3_5_text"},
    "qwen3.5-moe": _QWEN3_5
    | _EXPERTS
    | {"family": "qwen3_5_moe_text", "shared_expert_intermediate_size": 32},
    "lfm2": _LFM2 | {"family": "lfm2", "block_auto_adjust_ff_dim": False, "conv_bias": True},
    "lfm2-moe": _LFM2 | _EXPERTS | {"family": "lfm2_moe", "num_dense_layers": 2},
    "granite4": _GRANITE_4 | {"num_local_experts": 0, "mamba_proj_bias": True},
    "granite4-moe": _GRANITE_4 | {"num_local_experts": 4, "intermediate_size": 32},
    "nemotron-h": {
        "family": "nemotron_h",
        "num_hidden_layers": 5,
        "hybrid_override_pattern": "M-*ME",
        "mamba_num_heads": 4,
        "mamba_head_dim": 32,
        "ssm_state_size": 16,
        "n_groups": 2,
        "chunk_size": 32,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "moe_shared_expert_intermediate_size": 32,
    },
}

_ROUTED = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "n_group": 2,
    "topk_group": 1,
    "moe_intermediate_size": 32,
    "first_k_dense_replace": 1,
}
_DEEPSEEK = _ROUTED | {
    "family": "deepseek_v3",
    "num_key_value_heads": 4,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 16,
    "v_head_dim": 8,
}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128}
RECENT = HYBRIDS | {
    "deepseek-v3": _DEEPSEEK
    | {"q_lora_rank": 48, "rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    "deepseek-v3-lite": _DEEPSEEK | {"q_lora_rank": None, "rope_interleave": False},
    "gemma4": GEMMA_4_WITH_EVERYTHING
    | {
        "num_hidden_layers": 5,
        "layer_types": ["sliding_attention", *["sliding_attention", "full_attention"] * 2],
    },
    "gpt-oss": {
        "family": "gpt_oss",
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "sliding_window": 8,
        "intermediate_size": 64,
    },
    "glm4-moe": _ROUTED | {"family": "glm4_moe", "use_qk_norm": True, "attention_bias": True},
}
