"""A model's layers as residual blocks, which a backend can fuse. A norm is an RMSNorm's weight."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import nn

from paceline_engine.cache.specs import AttentionSpec, CacheSpec
from paceline_engine.models.mixers import Recurrence
from paceline_engine.models.projections import Projection


@dataclass(frozen=True, kw_only=True, eq=False)
class Block(ABC):
    """hidden = (hidden + post_norm(f(norm(hidden)))) * output_scale, where each kind has its own f."""

    norm: torch.Tensor | None
    post_norm: torch.Tensor | None = None
    output_scale: float = 1.0

    @property
    @abstractmethod
    def own_caches(self) -> list[CacheSpec]:
        """What it stores for later tokens. A block with none need not run for a row that nothing reads."""

    @property
    @abstractmethod
    def last_projections(self) -> list[Projection]:
        """Those that give f's result. If ranks divide their inputs, it needs an all-reduce."""


@dataclass(frozen=True, kw_only=True, eq=False)
class AttentionBlock(Block):
    """f = out(attention(qkv(x)))"""

    # Queries, keys and values. With two, the keys are also the values; with one, `kv_from` has both.
    qkv: tuple[Projection, ...]
    out: Projection
    cache: AttentionSpec
    scale: float
    frequencies: torch.Tensor | None  # of the rotary embedding; n of them rotate a head's first 2n dimensions
    rotary_scale: float
    query_norm: torch.Tensor | None
    key_norm: torch.Tensor | None
    value_norm: torch.Tensor | None = None
    softcap: float | None = None  # of the scores
    sinks: torch.Tensor | None = None  # for each head, a score that joins the softmax and has no value
    gated: bool = False  # each head's query is followed by a gate, whose sigmoid multiplies the head's result
    kv_from: "AttentionBlock | None" = None  # an earlier block, whose cache this one reads

    @property
    def own_caches(self) -> list[CacheSpec]:
        return [] if self.kv_from else [self.cache]

    @property
    def last_projections(self) -> list[Projection]:
        return [self.out]


@dataclass(frozen=True, kw_only=True, eq=False)
class RecurrentBlock(Block):
    """f = out(head_norm(recurrence(channels(x), state_gates(x))) * silu(output_gate(x)))"""

    channels: Projection
    state_gates: tuple[Projection, ...]
    output_gate: Projection
    recurrence: Recurrence
    head_norm: torch.Tensor
    out: Projection

    @property
    def own_caches(self) -> list[CacheSpec]:
        return [self.recurrence.spec]

    @property
    def last_projections(self) -> list[Projection]:
        return [self.out]


@dataclass(frozen=True)
class Activation:
    """Clamped SiLU (gpt-oss) is g * sigmoid(alpha * g) * (up + 1), with g <= limit and |up| <= limit."""

    function: Literal["silu", "gelu_tanh", "relu_squared", "clamped_silu"]
    alpha: float = 1.0
    limit: float = math.inf


@dataclass(frozen=True)
class Mlp:
    """down(activation(gate(x)) * up(x)), or without a gate, down(activation(up(x)))"""

    gate: Projection | None
    up: Projection
    down: Projection
    activation: Activation


@dataclass(frozen=True, kw_only=True, eq=False)
class MlpBlock(Block):
    """f = mlp(x)"""

    mlp: Mlp
    layer_input: int | None = None  # for an MLP without a gate, the input that multiplies its activation

    @property
    def own_caches(self) -> list[CacheSpec]:
        return []

    @property
    def last_projections(self) -> list[Projection]:
        return [self.mlp.down]


@dataclass(frozen=True, kw_only=True)
class Router:
    """Chooses the `top_k` experts by score, the lowest index first in a tie. A score is also a weight."""

    weight: torch.Tensor
    top_k: int
    normalize: bool  # whether the chosen experts' weights are scaled to sum to 1
    bias: torch.Tensor | None = None  # of the logits
    norm: torch.Tensor | None = None  # in place of the block's
    sigmoid: bool = False  # whether scores are the logits' sigmoids, and not their softmax
    score_bias: torch.Tensor | None = None  # changes the choice, but not the weights
    # Experts are chosen only from the groups whose two best scores have the greatest sums.
    groups: int = 1
    top_groups: int = 1
    scales: torch.Tensor | None = None  # for each expert, a last factor of its weight


@dataclass(frozen=True, kw_only=True, eq=False)
class MoeBlock(Block):
    """f = the weighted sum of the chosen experts(x), plus sigmoid(shared_gate(x)) * shared(x)"""

    router: Router
    experts: list[Mlp]
    placeholder: nn.Module  # the model's module that holds `experts`
    shared: Mlp | None = None
    shared_gate: Projection | None = None

    @property
    def own_caches(self) -> list[CacheSpec]:
        return []

    @property
    def last_projections(self) -> list[Projection]:
        return [mlp.down for mlp in (*self.experts, self.shared) if mlp]


@dataclass(frozen=True, kw_only=True, eq=False)
class BranchBlock(Block):
    """f = the sum of each branch's post_norm(f(norm(hidden))). Only the branches have a `norm`."""

    branches: tuple[Block, Block]

    @property
    def own_caches(self) -> list[CacheSpec]:
        return [spec for branch in self.branches for spec in branch.own_caches]

    @property
    def last_projections(self) -> list[Projection]:
        return [projection for branch in self.branches for projection in branch.last_projections]


@dataclass(frozen=True, kw_only=True)
class LayerInputs:
    """Gemma 4's per-layer embeddings. A token's input for each layer is that layer's part of

    (table(token) + norm(projection(embedding(token)) * projection_scale)) * scale
    """

    table: Any  # this rank's VocabParallelEmbedding
    projection: Projection
    projection_scale: float
    norm: torch.Tensor  # as wide as one layer's part
    scale: float
    layers: range  # this stage's; a block's `layer_input` counts from the first


@dataclass(frozen=True)
class Decoder:
    """A pipeline stage's layers, for a backend that fuses them."""

    blocks: list[Block]
    final_norm: torch.Tensor | None  # only the last stage has it
    epsilon: float
    # By layer of the model. The final norm counts as one more layer, of one block, and so does what follows.
    first_blocks: dict[int, int]
    logit_softcap: float | None = None
    layer_inputs: LayerInputs | None = None

    @property
    def cache_specs(self) -> list[CacheSpec]:
        return [spec for block in self.blocks for spec in block.own_caches]

    def tapped_blocks(self, taps: Sequence[int]) -> list[int]:
        """Where this stage's taps are: before these blocks. Block len(blocks) is the final norm."""
        return [self.first_blocks[tap] for tap in taps if tap in self.first_blocks]
