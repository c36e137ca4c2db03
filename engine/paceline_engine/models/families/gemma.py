"""Gemma 2 and 3. From 4B up, Gemma 3 is published inside a model with a vision tower."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from paceline_engine.models.block_builders import (
    attention_block,
    decoder_of,
    feed_forward_block,
    one_plus_weight,
)
from paceline_engine.models.blocks import Block, Decoder
from paceline_engine.models.family import Family


def gemma_decoder(model: Any) -> Decoder | None:
    config, rotary = model.config, model.model.rotary_emb
    # Gemma 3's config has this key too, but its attention ignores it.
    softcap = config.attn_logit_softcapping if config.model_type == "gemma2" else None

    def blocks_of(layer: Any) -> Iterator[Block]:
        attention = attention_block(layer.self_attn, layer.input_layernorm, rotary, one_plus_weight)
        yield replace(attention, softcap=softcap, post_norm=one_plus_weight(layer.post_attention_layernorm))
        mlp = feed_forward_block(layer.mlp, layer.pre_feedforward_layernorm, one_plus_weight)
        yield replace(mlp, post_norm=one_plus_weight(layer.post_feedforward_layernorm))

    decoder = decoder_of(model, blocks_of, one_plus_weight)
    return decoder and replace(decoder, logit_softcap=config.final_logit_softcapping)


GEMMA = Family(["gemma2", "gemma3_text"], decoder=gemma_decoder)
