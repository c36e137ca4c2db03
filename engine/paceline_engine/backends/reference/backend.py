"""transformers' modules and torch's own kernels. Tests use it as the oracle for the other backends."""

from typing import Any

import torch
from torch import nn

from paceline_engine import kernels
from paceline_engine.backends.base import Backend
from paceline_engine.backends.reference.attention import TorchAttention
from paceline_engine.backends.reference.modules import BlockEmbedding, TorchExperts, TorchLinear
from paceline_engine.backends.transformers_forward import TransformersForward
from paceline_engine.batch import Forward
from paceline_engine.models.projections import Embedding, Experts, Projection
from paceline_engine.quant.ggml import BlockWeight
from paceline_engine.quant.ggml_conversion import widened
from paceline_engine.quant.weight import Table


class ReferenceBackend(Backend):
    name = "reference"
    attention = TorchAttention

    def build(self, model: Any, dtype: torch.dtype) -> Forward:
        self._dtype = self.activation_dtype(dtype)
        self.modules = forward = TransformersForward(model, self, self._dtype)
        return forward

    def activation_dtype(self, weights: torch.dtype) -> torch.dtype:
        return torch.float32 if self.device.type == "cpu" else weights

    def start(self) -> str:
        if self.device.type != "cpu":
            return f"torch on {self.device}, {self.weight_format} weights"
        reason = kernels.unavailable or "of --backend reference"
        return f"the slower torch path, because {reason}; {self.weight_format} weights"

    def linear(self, projection: Projection) -> TorchLinear:
        return TorchLinear(projection, self.device, self._dtype)

    def experts(self, experts: Experts) -> nn.Module:
        return TorchExperts(experts, self.device, self._dtype)

    def embedding(self, table: Table) -> nn.Embedding | BlockEmbedding:
        if isinstance(table, BlockWeight):
            if self.keeps_blocks:
                return BlockEmbedding(table)
            table = widened(table, self._dtype)
        return nn.Embedding(
            len(table), table.shape[1], _weight=table.to(self.device, copy=True), _freeze=True
        )

    def head_and_embedding(self, head: Projection, table: Table) -> tuple[nn.Module, Embedding]:
        linear, embedding = self.linear(head), self.embedding(table)
        if isinstance(embedding, BlockEmbedding):
            embedding.share_with(linear)
        elif torch.equal(linear.weight, embedding.weight.to(self._dtype)):
            embedding.weight = nn.Parameter(linear.weight, requires_grad=False)
        return linear, embedding
