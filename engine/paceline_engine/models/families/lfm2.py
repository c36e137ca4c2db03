"""LFM2, dense and with experts: short convolutions between attention layers."""

from paceline_engine.models.family import ATTENTION_SPLITS, MLP_SPLITS, Family
from paceline_engine.models.mixers import ShortConvolution

LFM2 = Family(
    ["lfm2", "lfm2_moe"],
    mixers={"Lfm2ShortConv": ShortConvolution, "Lfm2MoeShortConv": ShortConvolution},
    after_layers=["model.embedding_norm"],
    column_parallel=ATTENTION_SPLITS | MLP_SPLITS | {"w1": ["mlp"], "w3": ["mlp"]},
    row_parallel=["out_proj", "down_proj", "w2"],
    stored_names=[
        (r"(\.feed_forward\.experts\.\d+)\.gate_proj$", r"\1.w1"),
        (r"(\.feed_forward\.experts\.\d+)\.down_proj$", r"\1.w2"),
        (r"(\.feed_forward\.experts\.\d+)\.up_proj$", r"\1.w3"),
    ],
)
