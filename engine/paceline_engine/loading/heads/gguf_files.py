"""A head's tensors in the target's own GGUF file."""

import torch

from paceline_engine.loading.gguf.weights import GgufWeights
from paceline_engine.loading.heads.weights import HeadFiles
from paceline_engine.models.projections import Projection


class GgufHeadFiles(HeadFiles):
    def __init__(self, weights: GgufWeights) -> None:
        super().__init__({}, None)
        self._weights = weights

    @property
    def quantized(self) -> bool:
        return self._weights.file.quantization is not None

    def has(self, name: str) -> bool:
        return self._weights.find(name) is not None

    def matrix(self, prefix: str, outputs: int, inputs: int) -> Projection:
        return Projection(self._weights.matrix(f"{prefix}.weight", outputs, inputs), outputs, inputs)

    def dense(self, name: str, *shape: int) -> torch.Tensor:
        return self._weights.dense(name, *shape)
