"""transformers' modules for any device, with weights that stay quantised between uses."""

from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from paceline_engine.models.projections import Experts, Projection
from paceline_engine.quant.ggml import BlockWeight
from paceline_engine.quant.ggml_conversion import widened, without_blocks
from paceline_engine.quant.microscaling import from_e8m0, is_mxfp4, to_e8m0
from paceline_engine.quant.weight import (
    BITS,
    FP4_VALUES,
    QuantFormat,
    QuantizedWeight,
    Unstackable,
    Weight,
    stackable,
    stacked,
)

_DECODED_AT_ONCE = 1 << 25  # weights; decoding takes about ten bytes for each, and a layer can have billions


class TorchLinear(nn.Module):
    def __init__(self, projection: Projection, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self.out_features, self.in_features = projection.outputs, projection.inputs
        self.stored = _stored(projection.read(), device, dtype)
        self.bias = None if projection.bias is None else projection.bias.to(device, dtype, copy=True)

    @property
    def weight(self) -> torch.Tensor:
        return self.stored.dense()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return F.linear(x, self.weight, self.bias)


class BlockEmbedding(nn.Module):
    """Decodes only the rows that are looked up."""

    def __init__(self, table: BlockWeight) -> None:
        super().__init__()
        self._stored = _StoredBlocks(table, torch.float32)

    def share_with(self, head: TorchLinear) -> None:
        """If the head has the same weights, they are kept once."""
        theirs, own = head.stored, self._stored.weight
        if not isinstance(theirs, _StoredBlocks) or not stackable(theirs.weight, own):
            return
        if torch.equal(theirs.blocks, own.blocks):
            self._stored = theirs

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self._stored.weight.rows(ids.flatten()).dense().view(*ids.shape, -1)


class TorchExperts(nn.Module):
    """Dequantises one layer's experts for transformers' grouped product, and frees them after the call."""

    def __init__(self, experts: Experts, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self.shell, self._count = experts.shell, len(experts.mlps)
        mlps: list[Any] = list(experts.mlps)
        self._matrices: Any = nn.ModuleDict()
        for name, parts in ((experts.first_name, experts.first_parts), ("down_proj", ["down_proj"])):
            projections = [mlp[part] for mlp in mlps for part in parts]
            self._matrices[name] = _store([each.read() for each in projections], device, dtype)
            if self.shell.has_bias:
                biases = [each.full_bias() for each in projections]
                self.shell.register_buffer(f"{name}_bias", self._arranged(name, biases).to(device, dtype))
        if any(size * dtype.itemsize % 16 for size in (mlps[0].down_proj.inputs, mlps[0].down_proj.outputs)):
            self.shell.config._experts_implementation = "eager"  # the grouped product needs aligned rows

    def forward(self, hidden: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        for name, parts in self._matrices.items():
            matrices = self._arranged(name, [part.dense() for part in parts])
            setattr(self.shell, name, matrices.mT if self.shell.is_transposed else matrices)
        try:
            result: torch.Tensor = self.shell(hidden, chosen, weights)
            return result
        finally:
            for name in self._matrices:
                delattr(self.shell, name)

    def _arranged(self, name: str, parts: list[torch.Tensor]) -> torch.Tensor:
        """[experts, outputs, ...], with gate and up rows in the shell's order."""
        rows: torch.Tensor = (torch.cat(parts) if parts[1:] else parts[0]).unflatten(0, (self._count, -1))
        if name == "down_proj" or self.shell.is_concatenated:
            return rows
        return torch.stack(rows.chunk(2, dim=1), dim=2).flatten(1, 2)


def _store(weights: list[Weight], device: torch.device, dtype: torch.dtype) -> Any:
    with suppress(Unstackable):  # act-order gives each expert groups of its own
        weights = [stacked(weights)]
    return nn.ModuleList(_stored(weight, device, dtype) for weight in weights)


def _stored(weight: Weight, device: torch.device, dtype: torch.dtype) -> "_StoredWeight | _StoredBlocks":
    if isinstance(weight, BlockWeight) and device.type == "cpu":
        return _StoredBlocks(weight, dtype)
    return _StoredWeight(without_blocks(weight, dtype), device, dtype)


class _StoredBlocks(nn.Module):
    """GGUF's blocks, which the gguf package decodes on the CPU at each use."""

    blocks: torch.Tensor

    def __init__(self, weight: BlockWeight, dtype: torch.dtype) -> None:
        super().__init__()
        self._kind, self._places, self._dtype = weight.kind, weight.places, dtype
        self.register_buffer("blocks", weight.blocks.clone(memory_format=torch.contiguous_format))

    @property
    def weight(self) -> BlockWeight:
        return BlockWeight(self._kind, self.blocks, self._places)

    def dense(self) -> torch.Tensor:
        return widened(self.weight, self._dtype)


class _StoredWeight(nn.Module):
    """A weight on its device, at its stored size. Its tensors are buffers, so that they are counted."""

    codes: torch.Tensor
    scales: torch.Tensor  # floats, or E8M0 as uint8
    groups: torch.Tensor
    zeros: torch.Tensor | None
    fp4_values: torch.Tensor

    def __init__(
        self, weight: torch.Tensor | QuantizedWeight, device: torch.device, dtype: torch.dtype
    ) -> None:
        super().__init__()
        self._dtype = dtype
        self._kind = weight.kind if isinstance(weight, QuantizedWeight) else None
        if not isinstance(weight, QuantizedWeight):
            self.register_buffer("codes", weight.contiguous().to(device, dtype, copy=True))
            return
        codes, scales = weight.codes, weight.scales
        if BITS[weight.kind] == 4:
            codes = F.pad(codes, (0, codes.shape[1] % 2))
            codes = codes[:, ::2] | codes[:, 1::2] << 4
        if is_mxfp4(weight):
            scales = to_e8m0(scales)
        else:
            exact = (scales.to(narrow) for narrow in (torch.float16, torch.bfloat16))
            scales = next((narrow for narrow in exact if torch.equal(narrow.float(), scales)), scales)
        kept = {"codes": codes, "scales": scales, "groups": weight.groups.int(), "zeros": weight.zeros}
        for name, tensor in (kept | {"fp4_values": FP4_VALUES}).items():
            self.register_buffer(name, None if tensor is None else tensor.to(device, copy=True))

    def dense(self) -> torch.Tensor:
        if self._kind is None:
            return self.codes
        outputs, inputs = len(self.codes), len(self.groups)
        step = max(1, _DECODED_AT_ONCE // inputs)
        if outputs <= step:
            return self._decode(self._kind, slice(None))
        dense = self.codes.new_empty(outputs, inputs, dtype=self._dtype)
        for rows in (slice(first, first + step) for first in range(0, outputs, step)):
            dense[rows] = self._decode(self._kind, rows)
        return dense

    def _decode(self, kind: QuantFormat, rows: slice) -> torch.Tensor:
        codes, zeros = self.codes[rows], None if self.zeros is None else self.zeros[rows]
        if BITS[kind] == 4:
            codes = torch.stack([codes & 15, codes >> 4], dim=2).flatten(1)[:, : len(self.groups)]
        scales = from_e8m0(self.scales[rows]) if self.scales.dtype == torch.uint8 else self.scales[rows]
        weight = QuantizedWeight(kind, codes, scales, self.groups, zeros)
        return weight.dense(self._dtype, self.fp4_values)
