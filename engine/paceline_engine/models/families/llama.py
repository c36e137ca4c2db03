"""Llama 2 and 3, and SmolLM."""

from collections.abc import Iterator
from typing import Any

from paceline_engine.models.block_builders import Unfusable, attention_block, decoder_of, feed_forward_block
from paceline_engine.models.blocks import Block, Decoder
from paceline_engine.models.family import Family


def llama_decoder(model: Any) -> Decoder | None:
    def blocks_of(layer: Any) -> Iterator[Block]:
        attention, rotary = layer.self_attn, model.model.rotary_emb
        if 2 * len(rotary.inv_freq) != attention.head_dim:  # these models' own code rotates whole heads
            raise Unfusable
        rotates = getattr(attention, "use_rope", True)
        yield attention_block(attention, layer.input_layernorm, rotary if rotates else None)
        yield feed_forward_block(layer.mlp, layer.post_attention_layernorm)

    return decoder_of(model, blocks_of)


LLAMA = Family(["llama", "smollm3"], decoder=llama_decoder)
