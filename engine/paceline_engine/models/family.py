"""What the engine must know about an architecture, beyond what its transformers class computes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import nn

from paceline_engine.models.blocks import Decoder

Split = Literal["heads", "kv_heads", "mlp"]  # what a size counts, which decides how ranks divide it

ATTENTION_SPLITS: dict[str, list[Split]] = {
    "q_proj": ["heads"],
    "k_proj": ["kv_heads"],
    "v_proj": ["kv_heads"],
}
MLP_SPLITS: dict[str, list[Split]] = {"gate_proj": ["mlp"], "up_proj": ["mlp"]}


@dataclass(frozen=True)
class MtpLayout:
    """Where a checkpoint has its multi-token prediction head."""

    count_field: str  # of the config
    names: Mapping[str, str]  # for each module of `heads.mtp.Mtp`; {layers} is the target's number of layers


# DeepSeek V3's, which GLM-4 MoE also has.
NEXT_N = MtpLayout(
    "num_nextn_predict_layers",
    {
        "embedding_norm": "model.layers.{layers}.enorm",
        "hidden_norm": "model.layers.{layers}.hnorm",
        "projection": "model.layers.{layers}.eh_proj",
        "layer": "model.layers.{layers}",
        "norm": "model.layers.{layers}.shared_head.norm",
    },
)


@dataclass(frozen=True)
class Family:
    """Each file in families/ defines some. By default a family has Llama's module names, and is not fused."""

    model_types: Sequence[str]  # as in config.json; empty for an unlisted architecture, which gets one rank
    decoder: Callable[[Any], Decoder | None] = lambda model: None  # the model's blocks, if they can be fused
    # Its recurrent and latent layers: by the name of transformers' class, the kind that replaces it.
    mixers: Mapping[str, Callable[[Any, int, int], nn.Module]] = field(default_factory=dict)
    # Pipeline parallelism: the list of layers, and the modules between it and the head.
    layers: str = "model.layers"
    after_layers: Sequence[str] = ("model.norm",)
    # A second table that every layer reads, together with the tokens' embeddings. So every stage has both.
    layer_embedding: str | None = None
    # Tensor parallelism: the projections that are divided by outputs, with the parts that each is made of;
    # those that are divided by inputs; and the attributes in which modules keep a size that is divided.
    column_parallel: Mapping[str, Sequence[Split]] = field(
        default_factory=lambda: ATTENTION_SPLITS | MLP_SPLITS
    )
    row_parallel: Sequence[str] = ("o_proj", "down_proj")
    sharded_attributes: Mapping[str, Split] = field(default_factory=dict)
    # Patterns and replacements that turn a module's name into its name in published checkpoints.
    stored_names: Sequence[tuple[str, str]] = ()
    mtp: MtpLayout | None = None


def configured_window(attention: Any) -> int | None:
    """A layer's sliding window, from the config. Qwen2-MoE and others do not pass theirs to attention."""
    config = getattr(attention, "config", None)
    # A config keeps any key that its file has, but the model reads only those that its class declares.
    if not hasattr(type(config), "sliding_window"):
        return None
    kinds = getattr(config, "layer_types", None)
    sliding = not kinds or kinds[attention.layer_idx] == "sliding_attention"
    return getattr(config, "sliding_window", None) if sliding else None
