"""GLM-4.5 to 4.7."""

from collections.abc import Iterator
from typing import Any

from paceline_engine.models.block_builders import attention_block, decoder_of, feed_forward_block
from paceline_engine.models.blocks import Block, Decoder
from paceline_engine.models.family import NEXT_N, Family


def glm_decoder(model: Any) -> Decoder | None:
    """Llama's, except that its rotary embedding may cover only a part of each head."""

    def blocks_of(layer: Any) -> Iterator[Block]:
        yield attention_block(layer.self_attn, layer.input_layernorm, model.model.rotary_emb)
        yield feed_forward_block(layer.mlp, layer.post_attention_layernorm)

    return decoder_of(model, blocks_of)


GLM_4_MOE = Family(["glm4_moe"], decoder=glm_decoder, mtp=NEXT_N)
