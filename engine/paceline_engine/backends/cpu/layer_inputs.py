"""Per-layer embeddings for the fused forward pass."""

import copy

import numpy as np
import torch

from paceline_engine.backends.cpu.packing import Floats, Packer, floats
from paceline_engine.kernels import native
from paceline_engine.models.blocks import LayerInputs
from paceline_engine.parallel.group import Group
from paceline_engine.quant.weight import by_rows, columns


class PackedLayerInputs:
    """The table can be half of a model. A rank keeps its own layers and tokens of it, in the stored type."""

    def __init__(self, inputs: LayerInputs, epsilon: float, packer: Packer, group: Group) -> None:
        self._count, self._size = len(inputs.layers), len(inputs.norm)
        own = slice(inputs.layers.start * self._size, inputs.layers.stop * self._size)
        self._projection = packer.pack(by_rows(lambda rows: rows[own], inputs.projection.read()))
        self._table = copy.copy(inputs.table)
        self._table.fill(packer.keep_table(columns(self._table.rows, own)), group, torch.float32)
        self._norm, self._scale = floats(inputs.norm), inputs.scale
        self._epsilon = epsilon / inputs.projection_scale**2  # the same as scaling the norm's input

    def __call__(self, tokens: torch.Tensor, embeddings: Floats) -> Floats:
        """[rows, layers, size]"""
        inputs: Floats = self._table.forward(tokens).numpy()
        native.linear(self._projection, embeddings, projected := np.empty_like(inputs))
        parts = inputs.reshape(-1, self._size), projected.reshape(-1, self._size)
        native.add_normalised(*parts, self._norm, self._epsilon, self._scale)
        return inputs.reshape(len(tokens), self._count, self._size)
