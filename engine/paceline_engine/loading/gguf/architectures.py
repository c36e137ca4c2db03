"""The supported values of `general.architecture`, and the config.json that each one's metadata stands for.

What a file does not state has the value that llama.cpp assumes for the architecture.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from paceline_engine.errors import ModelError
from paceline_engine.loading.gguf.file import GgufFile, MappedFiles
from paceline_engine.loading.gguf.special_tokens import end_ids, token_id

Fields = dict[str, Any]

ROPE_FACTORS = "rope_freqs.weight"  # a divisor for each rotary frequency

_DEFAULT_THETA = 10000.0
_UNROTATED = 1e20  # Gemma 4's files divide a frequency by more than this to turn it off


@dataclass(frozen=True)
class Architecture:
    fields: Callable[[GgufFile], Fields]  # those that add to the common ones, or replace them
    # The rows of Q and K have each rotary pair side by side. transformers has them half a head apart.
    interleaved_rotary: bool = False
    # Norms are stored with the 1 that transformers adds at run time.
    norms_plus_one: bool = False


def architecture_of(file: GgufFile) -> Architecture:
    if (kind := file.get("general.type", str)) == "adapter":
        raise ModelError("it is a LoRA adapter, not a whole model; merge it with llama-export-lora")
    if kind == "mmproj" or file.architecture == "clip":
        raise ModelError("it is a multimodal model's projector; serve the language model's file instead")
    if file.architecture not in ARCHITECTURES:
        raise ModelError(
            f"its architecture is {file.architecture!r}, and the ones supported in GGUF files are "
            + ", ".join(ARCHITECTURES)
        )
    return ARCHITECTURES[file.architecture]


def config_fields(file: GgufFile) -> Fields:
    """Raises ModelError."""
    architecture = architecture_of(file)
    if file.get(".attention.causal", bool) is False:
        raise ModelError("its attention is not causal, so it cannot generate text")
    heads = file.size(".attention.head_count")
    file.tensor(f"blk.{_layers(file) - 1}.attn_norm.weight")  # before a damaged count is used to build lists
    common = {
        "dtype": str(file.dtype).removeprefix("torch."),
        "gguf_quantization": file.quantization,  # so that ranks with different files do not agree
        "vocab_size": file.tensor("token_embd.weight").shape[0],
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "hidden_size": file.size(".embedding_length"),
        "num_hidden_layers": _layers(file),
        "num_attention_heads": heads,
        "num_key_value_heads": _by_layer(file, ".attention.head_count_kv", heads)[0],
        "head_dim": head_size(file),
        "max_position_embeddings": file.size(".context_length"),
        "rms_norm_eps": file.require(".attention.layer_norm_rms_epsilon", float),
        "rope_parameters": _rope(file),
        "bos_token_id": token_id(file, "bos"),
        "eos_token_id": end_ids(file),
        "pad_token_id": None,
    }
    return common | architecture.fields(file)


def head_size(file: GgufFile) -> int:
    return file.size(
        ".attention.key_length", file.size(".embedding_length") // file.size(".attention.head_count")
    )


def _llama(file: GgufFile) -> Fields:
    """Mistral's files are of this architecture too. They do not record a sliding window."""
    if file.get(".expert_count", int):
        return _mlp(file) | _experts(file, "num_local_experts") | {"model_type": "mixtral"}
    mlp_bias = "blk.0.ffn_up.bias" in file.tensors
    return _mlp(file) | _attention_bias(file) | {"model_type": "llama", "mlp_bias": mlp_bias}


def _mistral3(file: GgufFile) -> Fields:
    if file.get(".attention.temperature_scale", float):
        raise ModelError(
            "it scales attention by position, as Ministral 3 does, which is not supported in GGUF"
        )
    return _llama(file)


def _smollm3(file: GgufFile) -> Fields:
    return _mlp(file) | {"model_type": "smollm3", "no_rope_layer_interval": 4}


def _qwen2(file: GgufFile) -> Fields:
    return _mlp(file) | {"model_type": "qwen2"}


def _qwen2_moe(file: GgufFile) -> Fields:
    return _qwen_experts(file, shared=True) | {"model_type": "qwen2_moe", "norm_topk_prob": False}


def _qwen3(file: GgufFile) -> Fields:
    return _mlp(file) | _attention_bias(file) | {"model_type": "qwen3"}


def _qwen3_moe(file: GgufFile) -> Fields:
    fields = _qwen_experts(file, shared=False) | _attention_bias(file)
    return fields | {"model_type": "qwen3_moe", "norm_topk_prob": True}


def _qwen3_5(file: GgufFile) -> Fields:
    return _mlp(file) | _delta_net(file) | {"model_type": "qwen3_5_text"}


def _qwen3_5_moe(file: GgufFile) -> Fields:
    return _qwen_experts(file, shared=True) | _delta_net(file) | {"model_type": "qwen3_5_moe_text"}


def _gemma2(file: GgufFile) -> Fields:
    return _mlp(file) | {
        "model_type": "gemma2",
        "sliding_window": file.size(".attention.sliding_window", 4096),
        "layer_types": _sliding_layers(file, period=2),
        "query_pre_attn_scalar": _gemma_query_scalar(file, layers_of_27b=46),
        "attn_logit_softcapping": file.get(".attn_logit_softcapping", float) or 50.0,
        "final_logit_softcapping": file.get(".final_logit_softcapping", float) or 30.0,
    }


def _gemma3(file: GgufFile) -> Fields:
    file.require(".rope.freq_base", float)  # the usual default would be wrong for every Gemma 3
    window = file.get(".attention.sliding_window", int)
    return _mlp(file) | {
        "model_type": "gemma3_text",
        "sliding_window": window or file.size(".context_length"),
        "layer_types": _sliding_layers(file, period=6 if window else 1),
        "rope_parameters": {"full_attention": _rope(file), "sliding_attention": _sliding_rope(file)},
        "query_pre_attn_scalar": _gemma_query_scalar(file, layers_of_27b=62),
        "final_logit_softcapping": file.get(".final_logit_softcapping", float) or None,
    }


def _gemma4(file: GgufFile) -> Fields:
    kinds = _sliding_layers(file, period=6)
    if kinds[-1] != "full_attention":  # transformers would change it
        raise ModelError("its last layer has a sliding window, which no Gemma 4 has")
    full = kinds.index("full_attention")
    widths = _by_layer(file, ".feed_forward_length")
    kv_heads = _by_layer(file, ".attention.head_count_kv", file.size(".attention.head_count"))
    fields = {
        "model_type": "gemma4_text",
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "sliding_window": file.size(".attention.sliding_window"),
        "layer_types": kinds,
        "head_dim": file.size(".attention.key_length_swa"),
        "global_head_dim": head_size(file),
        "num_global_key_value_heads": kv_heads[full],
        "attention_k_eq_v": f"blk.{full}.attn_v.weight" not in file.tensors,
        "num_kv_shared_layers": file.get(".attention.shared_kv_layers", int) or 0,
        "hidden_size_per_layer_input": file.get(".embedding_length_per_layer_input", int) or 0,
        "rope_parameters": {"full_attention": _gemma4_rope(file), "sliding_attention": _sliding_rope(file)},
        "final_logit_softcapping": file.get(".final_logit_softcapping", float) or None,
    }
    if fields["hidden_size_per_layer_input"]:
        fields["vocab_size_per_layer_input"] = file.tensor("per_layer_token_embd.weight").shape[0]
    if "blk.0.ffn_gate_inp.weight" in file.tensors:
        fields |= {
            "enable_moe_block": True,
            "num_experts": file.size(".expert_count"),
            "top_k_experts": _experts_used(file),
            "moe_intermediate_size": _inputs_of(file, "blk.0.ffn_down_exps.weight"),
        }
    return fields


def _gpt_oss(file: GgufFile) -> Fields:
    rope = _rope(file)
    if rope["rope_type"] == "yarn":
        rope["truncate"] = False  # as published; a file has no key for it, and llama.cpp always truncates
    return _experts(file, "num_local_experts") | {
        "model_type": "gpt_oss",
        "intermediate_size": _inputs_of(file, "blk.0.ffn_down_exps.weight"),
        "sliding_window": file.size(".attention.sliding_window"),
        "layer_types": _sliding_layers(file, period=2),
        "rope_parameters": rope,
    }


ARCHITECTURES = {
    "llama": Architecture(_llama, interleaved_rotary=True),
    "mistral3": Architecture(_mistral3, interleaved_rotary=True),
    "smollm3": Architecture(_smollm3, interleaved_rotary=True),
    "qwen2": Architecture(_qwen2),
    "qwen2moe": Architecture(_qwen2_moe),
    "qwen3": Architecture(_qwen3),
    "qwen3moe": Architecture(_qwen3_moe),
    "qwen35": Architecture(_qwen3_5, norms_plus_one=True),
    "qwen35moe": Architecture(_qwen3_5_moe, norms_plus_one=True),
    "gemma2": Architecture(_gemma2, norms_plus_one=True),
    "gemma3": Architecture(_gemma3, norms_plus_one=True),
    "gemma4": Architecture(_gemma4),
    "gpt-oss": Architecture(_gpt_oss),
}


def _layers(file: GgufFile) -> int:
    """MTP layers are counted among a file's blocks."""
    return file.size(".block_count") - (file.get(".nextn_predict_layers", int) or 0)


def _by_layer(file: GgufFile, key: str, default: int | None = None) -> list[int]:
    blocks = file.size(".block_count")
    return file.array(key, int, blocks) if file.is_array(key) else [file.size(key, default)] * _layers(file)


def _inputs_of(file: GgufFile, tensor: str) -> int:
    """Older files lack the keys for the experts' widths."""
    return file.tensor(tensor).shape[-1]


def _mlp(file: GgufFile) -> Fields:
    return {"intermediate_size": _by_layer(file, ".feed_forward_length")[0]}


def _attention_bias(file: GgufFile) -> Fields:
    return {"attention_bias": any(f"blk.0.attn_{each}.bias" in file.tensors for each in ("q", "output"))}


def _experts(file: GgufFile, count_field: str) -> Fields:
    return {count_field: file.size(".expert_count"), "num_experts_per_tok": _experts_used(file)}


def _experts_used(file: GgufFile) -> int:
    if (used := file.size(".expert_used_count")) > (count := file.size(".expert_count")):
        raise ModelError(f"its metadata says that a token uses {used} of its {count} experts")
    return used


def _qwen_experts(file: GgufFile, *, shared: bool) -> Fields:
    fields = _experts(file, "num_experts")
    fields["moe_intermediate_size"] = _inputs_of(file, "blk.0.ffn_down_exps.weight")
    if shared:
        fields["shared_expert_intermediate_size"] = _inputs_of(file, "blk.0.ffn_down_shexp.weight")
    return fields


def _delta_net(file: GgufFile) -> Fields:
    layers, value_heads = _layers(file), file.size(".ssm.time_step_rank")
    recurrent = (f"blk.{layer}.ssm_a" in file.tensors for layer in range(layers))
    rotated = file.size(".rope.dimension_count", head_size(file))
    return {
        "layer_types": ["linear_attention" if each else "full_attention" for each in recurrent],
        "linear_conv_kernel_dim": file.size(".ssm.conv_kernel"),
        "linear_num_key_heads": file.size(".ssm.group_count"),
        "linear_key_head_dim": file.size(".ssm.state_size"),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": file.size(".ssm.inner_size") // value_heads,
        "mtp_num_hidden_layers": file.size(".block_count") - layers,
        "rope_parameters": _rope(file)
        | {
            "partial_rotary_factor": rotated / head_size(file),
            "mrope_section": file.array(".rope.dimension_sections", int)[:3],
            "mrope_interleaved": True,
        },
    }


def _sliding_layers(file: GgufFile, *, period: int) -> list[str]:
    """Unless the file has a pattern of its own, the last layer of each period attends to everything."""
    key, layers = ".attention.sliding_window_pattern", _layers(file)
    if file.is_array(key):
        sliding = file.array(key, bool, layers)
    else:
        sliding = [(layer + 1) % file.size(key, period) > 0 for layer in range(layers)]
    return ["sliding_attention" if each else "full_attention" for each in sliding]


def _gemma_query_scalar(file: GgufFile, *, layers_of_27b: int) -> int:
    """Files do not record it. Only the 27B models differ, and llama.cpp too knows them by their depth."""
    if _layers(file) == layers_of_27b:
        return file.size(".embedding_length") // file.size(".attention.head_count")
    return head_size(file)


def _rope(file: GgufFile) -> Fields:
    rope = {"rope_type": "default", "rope_theta": file.get(".rope.freq_base", float) or _DEFAULT_THETA}
    kind = file.get(".rope.scaling.type", str) or "linear"
    factor = file.get(".rope.scaling.factor", float) or file.get(".rope.scale_linear", float) or 1.0
    if kind not in ("none", "linear", "yarn"):
        raise ModelError(f"its RoPE scaling is {kind!r}; in GGUF files, linear and yarn are supported")
    for key, neutral in ((".rope.scaling.attn_factor", 1), (".rope.scaling.yarn_log_multiplier", 0)):
        if file.get(key, float) not in (None, neutral):
            raise ModelError(f"its metadata sets {file.architecture}{key}, which is not supported")
    if kind == "none" or factor == 1:
        return rope
    rope |= {"rope_type": kind, "factor": factor}
    if kind == "yarn":
        original = file.size(".rope.scaling.original_context_length", file.size(".context_length"))
        rope["original_max_position_embeddings"] = original
        # llama.cpp ignores yarn_attn_factor, which its converter fills from fields of different meanings.
        for name in ("beta_fast", "beta_slow"):
            if value := file.get(f".rope.scaling.yarn_{name}", float):
                rope[name] = value
    return rope


def _sliding_rope(file: GgufFile) -> Fields:
    return {"rope_type": "default", "rope_theta": file.get(".rope.freq_base_swa", float) or _DEFAULT_THETA}


def _gemma4_rope(file: GgufFile) -> Fields:
    factors = MappedFiles().data(file.tensor(ROPE_FACTORS)).flatten()
    rope, rotated = _rope(file), int((factors == 1).sum())
    if rope["rope_type"] != "default" or not (factors[rotated:] > _UNROTATED).all():
        raise ModelError(f"its RoPE scaling or its {ROPE_FACTORS} is not that of Gemma 4")
    return rope | {"rope_type": "proportional", "partial_rotary_factor": rotated / len(factors)}
