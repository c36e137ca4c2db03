"""Qwen2 to Qwen3.6, dense and with experts. From 3.5 on, three layers in four are gated delta nets."""

from collections.abc import Iterator
from typing import Any

from paceline_engine.models.block_builders import (
    attention_block,
    decoder_of,
    feed_forward_block,
    one_plus_weight,
)
from paceline_engine.models.blocks import Block, Decoder, RecurrentBlock
from paceline_engine.models.families.llama import llama_decoder
from paceline_engine.models.family import Family, MtpLayout
from paceline_engine.models.mixers import GatedDeltaNet


def qwen3_5_decoder(model: Any) -> Decoder | None:
    def blocks_of(layer: Any) -> Iterator[Block]:
        if mixer := getattr(layer, "linear_attn", None):
            yield RecurrentBlock(
                norm=one_plus_weight(layer.input_layernorm),
                channels=mixer.in_proj_qkv,
                state_gates=(mixer.in_proj_a, mixer.in_proj_b),
                output_gate=mixer.in_proj_z,
                recurrence=mixer.recurrence,
                head_norm=mixer.norm,
                out=mixer.out_proj,
            )
        else:
            yield attention_block(
                layer.self_attn, layer.input_layernorm, model.model.rotary_emb, one_plus_weight
            )
        yield feed_forward_block(layer.mlp, layer.post_attention_layernorm, one_plus_weight)

    return decoder_of(model, blocks_of, one_plus_weight)


QWEN = Family(["qwen2", "qwen2_moe", "qwen3", "qwen3_moe"], decoder=llama_decoder)
QWEN3_5 = Family(
    ["qwen3_5_text", "qwen3_5_moe_text"],
    decoder=qwen3_5_decoder,
    mixers={"Qwen3_5GatedDeltaNet": GatedDeltaNet, "Qwen3_5MoeGatedDeltaNet": GatedDeltaNet},
    mtp=MtpLayout(
        "mtp_num_hidden_layers",
        {
            "embedding_norm": "mtp.pre_fc_norm_embedding",
            "hidden_norm": "mtp.pre_fc_norm_hidden",
            "projection": "mtp.fc",
            "layer": "mtp.layers.0",
            "norm": "mtp.norm",
        },
    ),
)
