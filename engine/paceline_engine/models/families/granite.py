"""Granite 3 with experts, and Granite 4: Mamba-2 and attention, with or without experts."""

from paceline_engine.models.family import ATTENTION_SPLITS, MLP_SPLITS, Family
from paceline_engine.models.mixers import Mamba2

_STORED_NAMES = [(r"\.router$", ".router.layer")]

GRANITE_MOE = Family(["granitemoe"], stored_names=_STORED_NAMES)
GRANITE_4 = Family(
    ["granitemoehybrid"],
    mixers={"GraniteMoeHybridMambaLayer": Mamba2},
    column_parallel=ATTENTION_SPLITS | MLP_SPLITS | {"input_linear": ["mlp", "mlp"]},
    row_parallel=["o_proj", "down_proj", "output_linear"],
    stored_names=_STORED_NAMES,
)
