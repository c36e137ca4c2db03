"""Mistral and Mixtral."""

from paceline_engine.models.families.llama import llama_decoder
from paceline_engine.models.family import Family

MISTRAL = Family(["mistral"], decoder=llama_decoder)
MIXTRAL = Family(
    ["mixtral"],
    decoder=llama_decoder,
    stored_names=[
        (r"\.mlp\.(experts|gate)\b", r".block_sparse_moe.\1"),
        (r"\.mlp\.(experts\.\d+)\.gate_proj$", r".block_sparse_moe.\1.w1"),
        (r"\.mlp\.(experts\.\d+)\.down_proj$", r".block_sparse_moe.\1.w2"),
        (r"\.mlp\.(experts\.\d+)\.up_proj$", r".block_sparse_moe.\1.w3"),
    ],
)
