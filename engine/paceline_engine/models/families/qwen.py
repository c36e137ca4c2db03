"""Qwen2 and Qwen3, dense and with experts."""

from paceline_engine.models.families.llama import llama_decoder
from paceline_engine.models.family import Family

QWEN = Family(["qwen2", "qwen2_moe", "qwen3", "qwen3_moe"], decoder=llama_decoder)
