"""Gemma 4, which is published inside multimodal models. Its norms do not add 1 to their weight."""

from dataclasses import replace
from typing import Any

import torch

from paceline_engine.models.block_builders import (
    activation_of,
    attention_block,
    decoder_of,
    dense_weight,
    experts_of,
    feed_forward_block,
    own_layers,
)
from paceline_engine.models.blocks import (
    AttentionBlock,
    Block,
    BranchBlock,
    Decoder,
    LayerInputs,
    Mlp,
    MlpBlock,
    MoeBlock,
    Router,
)
from paceline_engine.models.family import Family


def gemma4_decoder(model: Any) -> Decoder | None:
    text, indices = model.model, list(own_layers(model))
    layers = range(indices[0], indices[-1] + 1)
    inputs = _layer_inputs(text, layers) if hasattr(text, "embed_tokens_per_layer") else None
    kv_sources: dict[str, AttentionBlock] = {}

    def blocks_of(layer: Any) -> list[Block]:
        blocks = [_attention(layer, text.rotary_emb, kv_sources), _feed_forward(layer)]
        if inputs:
            blocks.append(_layer_input_block(layer, layers.index(layer.layer_idx)))
        return [*blocks[:-1], replace(blocks[-1], output_scale=float(layer.layer_scalar))]

    decoder = decoder_of(model, blocks_of)
    softcap = model.config.final_logit_softcapping
    return decoder and replace(decoder, logit_softcap=softcap, layer_inputs=inputs)


def _attention(layer: Any, rotary: Any, kv_sources: dict[str, AttentionBlock]) -> Block:
    """`kv_sources` has, for each type of layer, the block whose keys and values later layers share."""
    module, shares = layer.self_attn, layer.self_attn.is_kv_shared_layer
    kv_from = kv_sources[module.layer_type] if shares else None
    block = replace(
        attention_block(module, layer.input_layernorm, rotary, kv_from=kv_from),
        value_norm=None if shares else torch.ones(module.head_dim),
        post_norm=layer.post_attention_layernorm.weight,
    )
    if module.store_full_length_kv:
        kv_sources[module.layer_type] = block
    return block


def _feed_forward(layer: Any) -> Block:
    mlp = feed_forward_block(layer.mlp, layer.pre_feedforward_layernorm)
    post_norm = layer.post_feedforward_layernorm.weight
    if not hasattr(layer, "experts"):
        return replace(mlp, post_norm=post_norm)
    moe = MoeBlock(
        norm=layer.pre_feedforward_layernorm_2.weight,
        post_norm=layer.post_feedforward_layernorm_2.weight,
        router=Router(
            weight=dense_weight(layer.router.proj),
            top_k=layer.config.top_k_experts,
            normalize=True,
            norm=layer.router.scale.float() * layer.router.scalar_root_size,
            scales=layer.router.per_expert_scale,
        ),
        experts=experts_of(layer.experts),
        placeholder=layer.experts,
    )
    dense = replace(mlp, post_norm=layer.post_feedforward_layernorm_1.weight)
    return BranchBlock(norm=None, post_norm=post_norm, branches=(dense, moe))


def _layer_input_block(layer: Any, index: int) -> Block:
    mlp = Mlp(None, layer.per_layer_input_gate, layer.per_layer_projection, activation_of(layer))
    return MlpBlock(norm=None, post_norm=layer.post_per_layer_input_norm.weight, mlp=mlp, layer_input=index)


def _layer_inputs(text: Any, layers: range) -> LayerInputs:
    return LayerInputs(
        table=text.embed_tokens_per_layer,
        projection=text.per_layer_model_projection,
        projection_scale=text.per_layer_model_projection_scale,
        norm=text.per_layer_projection_norm.weight,
        scale=text.per_layer_input_scale,
        layers=layers,
    )


GEMMA_4 = Family(
    ["gemma4_text", "gemma4_unified_text"],
    decoder=gemma4_decoder,
    layer_embedding="embed_tokens_per_layer",
)
