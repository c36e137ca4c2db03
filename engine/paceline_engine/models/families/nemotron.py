"""Nemotron-H and Nemotron 3. Each layer is one block: Mamba-2, attention, an MLP or experts."""

from paceline_engine.models.family import Family
from paceline_engine.models.mixers import Mamba2

NEMOTRON_H = Family(
    ["nemotron_h"],
    mixers={"NemotronHMamba2Mixer": Mamba2},
    after_layers=["model.norm_f"],
    stored_names=[(r"^model\.", "backbone.")],
)
