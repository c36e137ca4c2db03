"""Turns a model's weights into matrices of the native kernels."""

from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from paceline_engine.allocation import Arena
from paceline_engine.backends.cpu.panels.base import PANEL, Panels, pad_rows
from paceline_engine.backends.cpu.panels.blocks import block_panels, block_rows
from paceline_engine.backends.cpu.panels.floats import bf12_panels, float_panels, float_rows
from paceline_engine.backends.cpu.panels.quantized import quantized_panels
from paceline_engine.kernels import native
from paceline_engine.models.projections import Embedding
from paceline_engine.quant.ggml import BlockWeight
from paceline_engine.quant.weight import QuantizedWeight, Table, Weight, by_rows

Floats = NDArray[np.float32]

_WIDE_FORMATS = ("float32", "float16", "fp8")  # they meet fp32 inputs in any case


def floats(tensor: torch.Tensor | None) -> Floats | None:
    """A copy for the kernels, which does not keep the checkpoint's file open."""
    return None if tensor is None else tensor.detach().to(torch.float32, copy=True).numpy()


class Packer:
    """Packs one model's weights, end to end in the order of the calls.

    With `narrow_inputs`, a product rounds its input: to bf16 for bf16 weights, and to 8 bits for integers.
    With `bf12`, bf16 weights take 12 bits where they can, which changes no result.
    """

    def __init__(self, *, narrow_inputs: bool = False, bf12: bool = False) -> None:
        self._arena, self._narrow_inputs, self._bf12 = Arena(), narrow_inputs, bf12
        self.rounds_inputs = False  # whether `narrow_inputs` has applied to any matrix

    @property
    def packed_bytes(self) -> int:
        return self._arena.used

    def pack(
        self, weight: Weight, bias: torch.Tensor | None = None, *, router: bool = False
    ) -> "native.Matrix":
        """A router keeps wide inputs: it is small, and rounding would change its choices."""
        if isinstance(weight, BlockWeight):
            panels = block_panels(weight, self._arena)
        elif isinstance(weight, QuantizedWeight):
            panels = quantized_panels(weight, self._arena)
        else:
            small = (
                bf12_panels(weight, self._arena) if self._bf12 and weight.dtype == torch.bfloat16 else None
            )
            panels = small or float_panels(weight, self._arena)
        return self._matrix(panels, weight.shape, bias, wide=router)

    def pack_gated(
        self,
        gate: Weight,
        up: Weight,
        gate_bias: torch.Tensor | None = None,
        up_bias: torch.Tensor | None = None,
    ) -> "native.Matrix":
        """One matrix in which each panel holds half gate columns and half the matching up columns."""

        def interleave(*pair: torch.Tensor) -> torch.Tensor:
            halves = [pad_rows(part, PANEL // 2).unflatten(0, (-1, PANEL // 2)) for part in pair]
            return torch.stack(halves, dim=1).flatten(0, 2)

        bias = None if gate_bias is None or up_bias is None else interleave(gate_bias, up_bias)
        return self.pack(by_rows(interleave, gate, up), bias)

    def pack_tied(
        self, head: Weight, bias: torch.Tensor | None, table: Table
    ) -> tuple["native.Matrix", Embedding]:
        """If the embedding's table is the head's weight, it is read from there and not kept twice."""
        if isinstance(head, QuantizedWeight) or _address(head) != _address(table):
            return self.pack(head, bias), self.keep_table(table)
        if isinstance(head, BlockWeight):
            panels = block_panels(head, self._arena)
            return self._matrix(panels, head.shape, bias), block_rows(panels, head.kind)
        panels = float_panels(head, self._arena)
        return self._matrix(panels, head.shape, bias), float_rows(panels, head.shape[1])

    def keep_table(self, table: Table) -> Embedding:
        if isinstance(table, BlockWeight):
            blocks = replace(table, blocks=self._kept(table.blocks))
            return lambda ids: blocks.rows(ids.flatten()).dense().view(*ids.shape, -1)
        kept = self._kept(table)
        return lambda ids: F.embedding(ids, kept).float()

    def _kept(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._arena.take(tensor.nbytes).view(tensor.dtype).view(tensor.shape).copy_(tensor)

    def _matrix(
        self, panels: Panels, shape: torch.Size, bias: torch.Tensor | None, *, wide: bool = False
    ) -> "native.Matrix":
        narrow = self._narrow_inputs and not wide and panels.format not in _WIDE_FORMATS
        self.rounds_inputs |= narrow
        padded = None if bias is None else floats(pad_rows(bias))
        data, (outputs, inputs) = panels.data.numpy(), shape
        return native.matrix(
            data, panels.format, outputs, inputs, padded, narrow_inputs=narrow, **panels.options
        )


def _address(weight: Table) -> int:
    return (weight.blocks if isinstance(weight, BlockWeight) else weight).data_ptr()
