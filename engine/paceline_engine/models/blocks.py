"""A model's layers as residual blocks, which a backend can fuse."""

from dataclasses import dataclass

import torch

from paceline_engine.cache.specs import AttentionSpec
from paceline_engine.models.projections import Experts, Projection


@dataclass(frozen=True, kw_only=True)
class AttentionBlock:
    """hidden += out(attention(qkv(norm(hidden))))"""

    norm: torch.Tensor
    qkv: tuple[Projection, Projection, Projection]
    out: Projection
    cache: AttentionSpec
    scale: float
    frequencies: torch.Tensor | None  # of the rotary embedding, if the layer has one
    rotary_scale: float
    query_norm: torch.Tensor | None
    key_norm: torch.Tensor | None


@dataclass(frozen=True)
class MlpBlock:
    """hidden += down(silu(gate(norm(hidden))) * up(norm(hidden)))"""

    norm: torch.Tensor
    gate: Projection
    up: Projection
    down: Projection


@dataclass(frozen=True)
class MoeBlock:
    """hidden += the `top_k` experts by softmax(router @ norm(hidden)), each weighed by its probability"""

    norm: torch.Tensor
    router: torch.Tensor
    experts: Experts
    top_k: int
    normalize: bool  # whether the chosen experts' probabilities are scaled to sum to 1


@dataclass(frozen=True)
class Decoder:
    """A pipeline stage's layers as residual blocks, for a backend that fuses them. Norms are RMSNorms."""

    layers: list[tuple[AttentionBlock, MlpBlock | MoeBlock]]
    final_norm: torch.Tensor | None  # only the last stage has it
    epsilon: float
