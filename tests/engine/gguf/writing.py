"""Writes a transformers model as llama.cpp's converter does. test_llama_cpp.py holds it to that."""

import json
import re

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType, TokenType

_ARCHITECTURES = {
    "mistral": "mistral3",
    "mixtral": "llama",
    "qwen2_moe": "qwen2moe",
    "qwen3_moe": "qwen3moe",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "gemma4_unified_text": "gemma4",
    "gpt_oss": "gpt-oss",
}
_KEYS = {
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "sliding_window": "attention.sliding_window",
    "num_local_experts": "expert_count",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "top_k_experts": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
}
_OWN_NAMES = {
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.A_log": "ssm_a",
    "self_attn.sinks": "attn_sinks.weight",
    "layer_scalar": "layer_output_scale.weight",
    **{f"{name}.weight": f"nextn.{name}.weight" for name in ("eh_proj", "enorm", "hnorm")},
    "shared_head.norm.weight": "nextn.shared_head_norm.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
}
_NEVER_QUANTIZED = ("ffn_gate_inp", "ssm_conv1d", ".bias")
# The gguf package can decode these but not encode them. For each: the offset of a block's fp16 scale, and for
# those with a minimum, the mean of the codes.
_RANDOM_TYPES = {"Q4_K": (0, 7.5), "Q5_K": (0, 15.5), "Q6_K": (208, 0), "IQ4_NL": (0, 0), "IQ4_XS": (0, 0)}


def write_gguf(path, metadata, tensors, **options):
    """`tensors` has arrays of floats, or pairs of bytes and a type. A key with the value None is left out."""
    writer = gguf.GGUFWriter(path, metadata["general.architecture"], **options)
    for key, value in metadata.items():
        if key == "general.architecture" or value is None:
            continue
        if type(value) is int:
            writer.add_uint32(key, value)
        else:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=kind and GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(path)


def tokenizer_metadata(tokenizer, rows, pre="gpt-2"):
    """Of a byte-level tokenizer, for an embedding with this many rows."""
    tokens, added = (
        {index: token for token, index in tokenizer.get_vocab().items()},
        tokenizer.added_tokens_decoder,
    )
    kinds = dict.fromkeys(tokens, TokenType.NORMAL)
    kinds |= {
        index: TokenType.CONTROL if each.special else TokenType.USER_DEFINED for index, each in added.items()
    }
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": [tokens.get(index, f"[PAD{index}]") for index in range(rows)],
        "tokenizer.ggml.token_type": [int(kinds.get(index, TokenType.UNUSED)) for index in range(rows)],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in merges],
        "tokenizer.ggml.bos_token_id": tokenizer.bos_token_id,
        "tokenizer.ggml.eos_token_id": tokenizer.eos_token_id,
        "tokenizer.chat_template": tokenizer.chat_template,
    }


def model_metadata(model):
    config, fields = model.config, model.config.to_dict()
    ropes = fields["rope_parameters"]
    rope, size = ropes.get("full_attention", ropes), fields["head_dim"]
    own = {key: fields[field] for field, key in _KEYS.items() if fields.get(field)}
    own |= {"block_count": config.num_hidden_layers, "rope.freq_base": rope["rope_theta"]}
    own |= {"attention.key_length": size, "attention.value_length": size}
    if rope["rope_type"] == "yarn":
        own["rope.scaling.yarn_attn_factor"] = 0.878  # it must change nothing, as in llama.cpp
    if rope["rope_type"] in ("linear", "yarn"):
        own |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
        own["rope.scaling.original_context_length"] = rope.get("original_max_position_embeddings")
    if "sliding_attention" in ropes:
        own["rope.freq_base_swa"] = ropes["sliding_attention"]["rope_theta"]
    architecture = _architecture(config)
    if architecture == "gpt-oss":
        own["expert_feed_forward_length"] = config.intermediate_size
    elif architecture.startswith("qwen35"):
        own["ssm.inner_size"] = config.linear_num_value_heads * config.linear_value_head_dim
        own["full_attention_interval"] = config.layer_types.index("full_attention") + 1
        own["rope.dimension_count"] = int(size * rope["partial_rotary_factor"])
        own["rope.dimension_sections"] = [*rope["mrope_section"], 0]
    elif architecture == "gemma4":
        layers = [config.per_layer_config[index] for index in range(config.num_hidden_layers)]
        own |= {
            "attention.sliding_window_pattern": [kind == "sliding_attention" for kind in config.layer_types],
            "attention.shared_kv_layers": config.num_kv_shared_layers,
            "embedding_length_per_layer_input": fields.get("hidden_size_per_layer_input", 0),
            "attention.head_count_kv": [layer.num_key_value_heads for layer in layers],
            "feed_forward_length": [layer.mlp.up_proj.out_features for layer in model.model.layers],
        }
        for part in ("key", "value"):
            own |= {f"attention.{part}_length": layers[-1].head_dim, f"attention.{part}_length_swa": size}
        own |= {"rope.dimension_count": layers[-1].head_dim, "rope.dimension_count_swa": size}
    return {"general.architecture": architecture} | {f"{architecture}.{key}": own[key] for key in own}


def model_tensors(model, kind_of=lambda name: "F32"):
    """`kind_of` gives a matrix's type. The model is changed to hold the values that the file decodes to."""
    tensors = _rope_factors(model)
    for name, parameter in model.state_dict().items():
        if name != "lm_head.weight" or not model.config.tie_word_embeddings:
            tensors |= converted(model.config, name, parameter, kind_of)
    return tensors


def converted(config, name, parameter, kind_of):
    """The file's tensors for one of the model's, which is changed to the values that they decode to."""
    architecture, tensors = _architecture(config), {}
    for stored, places in _arranged(config, name, torch.arange(parameter.numel()).view(parameter.shape)):
        values = parameter.flatten()[places]
        if stored.endswith("ssm_a"):
            values = -values.exp()
        elif stored.endswith("norm.weight") and "ssm_" not in stored:
            values += architecture in ("gemma2", "gemma3", "qwen35", "qwen35moe")
        plain = values.ndim < 2 or any(part in stored for part in _NEVER_QUANTIZED)
        kind = "F32" if plain else kind_of(stored)
        if values.shape[-1] % gguf.GGML_QUANT_SIZES[GGMLQuantizationType[kind]][0]:
            kind = "F16"
        if kind == "F32":
            tensors[stored] = values.numpy()
            continue
        data = encoded(values.numpy(), kind)
        tensors[stored] = data, kind
        parameter.view(-1)[places] = torch.from_numpy(gguf.dequantize(data, GGMLQuantizationType[kind]))
    return tensors


def encoded(values, kind):
    """For a type that the gguf package cannot encode, random blocks whose values have the same spread."""
    ggml_type = GGMLQuantizationType[kind]
    if kind not in _RANDOM_TYPES:
        return gguf.quantize(values, ggml_type)
    (weights, size), (offset, mean) = gguf.GGML_QUANT_SIZES[ggml_type], _RANDOM_TYPES[kind]
    random = np.random.default_rng(values.flat[:4].view(np.uint32))
    blocks = random.integers(256, size=(values.size // weights, size), dtype=np.uint8)

    def scale(by):
        words = np.stack([by, by * mean] if mean else [by], axis=1).astype(np.float16).view(np.uint8)
        blocks[:, offset : offset + words.shape[1]] = words

    scale(np.ones(len(blocks)))
    scale(
        random.uniform(0.5, 1.5, len(blocks)) * values.std() / gguf.dequantize(blocks[:64], ggml_type).std()
    )
    return blocks.reshape(*values.shape[:-1], -1)


def _architecture(config):
    return _ARCHITECTURES.get(config.model_type, config.model_type)


def _arranged(config, name, tensor):
    """Pairs of a name in the file and a rearrangement of `tensor`."""
    architecture = _architecture(config)
    layer, leaf = match.groups() if (match := re.match(r"model\.layers\.(\d+)\.(.+)", name)) else ("", name)
    if ".experts." in name:
        return [(f"blk.{layer}.ffn_{part}", each) for part, each in _experts(architecture, leaf, tensor)]
    if architecture in ("llama", "mistral3", "smollm3") and re.search(r"[qk]_proj", leaf):
        tensor = tensor.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
    elif leaf.startswith("linear_attn.") and "norm" not in leaf:
        tensor = _tiled_value_heads(config, leaf, tensor.squeeze())
    if leaf in _OWN_NAMES:
        return [(f"blk.{layer}.{_OWN_NAMES[leaf]}", tensor)]
    member = next(each for each, known in gguf.MODEL_ARCH_NAMES.items() if known == architecture)
    names = gguf.get_tensor_name_map(member, int(layer or 0) + 1)
    return [(names.get_name(name, try_suffixes=(".weight", ".bias")), tensor.squeeze())]


def _experts(architecture, leaf, tensor):
    suffix = "_exps.bias" if leaf.endswith("_bias") else "_exps.weight"
    if architecture == "gpt-oss" and tensor.ndim == 3:
        tensor = tensor.mT
    if "down_proj" in leaf:
        return [(f"down{suffix}", tensor)]
    if architecture == "gemma4":
        return [(f"gate_up{suffix}", tensor)]
    gate, up = (tensor[:, ::2], tensor[:, 1::2]) if architecture == "gpt-oss" else tensor.chunk(2, dim=1)
    return [(f"gate{suffix}", gate), (f"up{suffix}", up)]


def _tiled_value_heads(config, leaf, tensor):
    if "out_proj" in leaf:
        return _tiled_value_heads(config, "", tensor.T).T
    groups, heads = config.linear_num_key_heads, config.linear_num_value_heads
    keys = 2 * groups * config.linear_key_head_dim if "qkv" in leaf or "conv1d" in leaf else 0
    values = tensor[keys:].unflatten(0, (groups, heads // groups, -1)).transpose(0, 1).flatten(0, 2)
    return torch.cat([tensor[:keys], values])


def _rope_factors(model):
    rope, rotary = model.config.rope_parameters, model.model.rotary_emb
    if _architecture(model.config) == "gemma4":
        return {"rope_freqs.weight": torch.where(rotary.full_attention_inv_freq > 0, 1, 1e30).numpy()}
    if rope.get("rope_type") != "llama3":
        return {}
    unscaled = rope["rope_theta"] ** -torch.linspace(0, 1, len(rotary.inv_freq) + 1)[:-1]
    return {"rope_freqs.weight": (unscaled / rotary.inv_freq).numpy()}
