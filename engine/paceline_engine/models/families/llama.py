"""Llama 2 and 3, and SmolLM."""

from typing import Any

import torch

from paceline_engine.cache.specs import AttentionSpec
from paceline_engine.models.blocks import AttentionBlock, Decoder, MlpBlock, MoeBlock
from paceline_engine.models.family import Family, configured_window
from paceline_engine.models.projections import MissingLayer


def llama_decoder(model: Any) -> Decoder | None:
    config, rotary = model.config, model.model.rotary_emb
    layers = [layer for layer in model.model.layers if not isinstance(layer, MissingLayer)]
    size, blocks = layers[0].self_attn.head_dim, []
    if 2 * len(rotary.inv_freq) != size or config.hidden_act not in ("silu", "swish"):
        return None
    for layer in layers:
        attention = layer.self_attn
        block = AttentionBlock(
            norm=layer.input_layernorm.weight,
            qkv=(attention.q_proj, attention.k_proj, attention.v_proj),
            out=attention.o_proj,
            cache=AttentionSpec(config.num_key_value_heads, size, size, configured_window(attention)),
            scale=attention.scaling,
            frequencies=rotary.inv_freq if getattr(attention, "use_rope", True) else None,
            rotary_scale=rotary.attention_scaling,
            query_norm=attention.q_norm.weight if hasattr(attention, "q_norm") else None,
            key_norm=attention.k_norm.weight if hasattr(attention, "k_norm") else None,
        )
        blocks.append((block, _mlp_block(layer.mlp, layer.post_attention_layernorm.weight)))
    return Decoder(blocks, getattr(model.model.norm, "weight", None), config.rms_norm_eps)


def _mlp_block(mlp: Any, norm: torch.Tensor) -> MlpBlock | MoeBlock:
    if not hasattr(mlp, "experts"):
        return MlpBlock(norm, mlp.gate_proj, mlp.up_proj, mlp.down_proj)
    router = mlp.gate
    return MoeBlock(norm, router.weight, mlp.experts, router.top_k, getattr(router, "norm_topk_prob", True))


LLAMA = Family(["llama", "smollm3"], decoder=llama_decoder)
