"""Phi-3."""

from paceline_engine.models.family import Family

PHI3 = Family(
    ["phi3"],
    column_parallel={"qkv_proj": ["heads", "kv_heads", "kv_heads"], "gate_up_proj": ["mlp", "mlp"]},
    sharded_attributes={"num_key_value_heads": "kv_heads"},
)
