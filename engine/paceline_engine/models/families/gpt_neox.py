"""GPT-NeoX and Pythia. Each head's query, key and value are adjacent rows of one matrix."""

from paceline_engine.models.family import Family

GPT_NEOX = Family(
    ["gpt_neox"],
    layers="gpt_neox.layers",
    after_layers=["gpt_neox.final_layer_norm"],
    column_parallel={"query_key_value": ["heads"], "dense_h_to_4h": ["mlp"]},
    row_parallel=["dense", "dense_4h_to_h"],
    stored_names=[(r"^lm_head$", "embed_out")],
)
