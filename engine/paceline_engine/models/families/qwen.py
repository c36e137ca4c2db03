"""Qwen2 and Qwen3, dense and with experts."""

from paceline_engine.models.families.llama import llama_decoder
from paceline_engine.models.family import Family

QWEN = Family(["qwen2", "qwen3", "qwen3_moe"], decoder=llama_decoder)
QWEN2_MOE = Family(["qwen2_moe"])  # it also has a shared expert, which no block describes
