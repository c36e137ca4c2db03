"""OPT."""

from paceline_engine.models.family import Family

OPT = Family(
    ["opt"],
    layers="model.decoder.layers",
    after_layers=["model.decoder.final_layer_norm", "model.decoder.project_out"],
    column_parallel={"q_proj": ["heads"], "k_proj": ["heads"], "v_proj": ["heads"], "fc1": ["mlp"]},
    row_parallel=["out_proj", "fc2"],
    sharded_attributes={"num_heads": "heads"},
)
