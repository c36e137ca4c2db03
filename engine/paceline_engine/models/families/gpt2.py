"""GPT-2."""

from paceline_engine.models.family import Family

GPT2 = Family(
    ["gpt2"],
    layers="transformer.h",
    after_layers=["transformer.ln_f"],
    column_parallel={"c_attn": ["heads", "heads", "heads"], "c_fc": ["mlp"]},
    row_parallel=["c_proj"],
    sharded_attributes={"num_heads": "heads", "split_size": "heads"},
    stored_names=[(r"^transformer\.", "")],
)
