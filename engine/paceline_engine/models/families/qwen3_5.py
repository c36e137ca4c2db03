"""Qwen3.5 and 3.6, dense and with experts: three gated delta nets to each attention layer."""

from paceline_engine.models.family import Family
from paceline_engine.models.mixers import GatedDeltaNet

QWEN3_5 = Family(
    ["qwen3_5_text", "qwen3_5_moe_text"],
    wrapper_types=["qwen3_5", "qwen3_5_moe"],
    mixers={"Qwen3_5GatedDeltaNet": GatedDeltaNet, "Qwen3_5MoeGatedDeltaNet": GatedDeltaNet},
)
