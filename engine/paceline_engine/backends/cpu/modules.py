"""Attention, linears and experts for transformers' models, in the native kernels with fp32 activations."""

from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from paceline_engine.backends.attention import LayerInput
from paceline_engine.backends.cpu.packing import Packer
from paceline_engine.backends.cpu.recurrent import has_kernel, native_recurrence
from paceline_engine.backends.reference.attention import TorchAttention
from paceline_engine.batch import Batch
from paceline_engine.cache.pool import DIMENSION, HEAD, PAGE, SLOT, KVPool, LayerCache, indexable
from paceline_engine.cache.specs import AttentionSpec
from paceline_engine.kernels import native
from paceline_engine.models.mixers import Recurrence
from paceline_engine.models.projections import Experts, Projection, activate, is_swiglu
from paceline_engine.quant.weight import Unstackable

# The kernel reads one head's pages in a row, and wants keys transposed.
LAYOUT = {"keys": (HEAD, PAGE, DIMENSION, SLOT), "values": (HEAD, PAGE, SLOT, DIMENSION)}


def supports(spec: AttentionSpec) -> bool:
    return spec.key_size == spec.value_size and spec.key_size % 16 == 0


def native_arrays(cache: LayerCache) -> tuple[NDArray[Any], NDArray[Any]]:
    keys, values = (indexable(cache[name]).numpy().transpose(order) for name, order in LAYOUT.items())
    return keys, values


class NativeAttention:
    """Layers that the kernel does not support run in torch."""

    def __init__(self, pool: KVPool, batch: Batch) -> None:
        self._pool, self._batch = pool, batch

    @cached_property
    def _fallback(self) -> TorchAttention:
        return TorchAttention(self._pool, self._batch)

    def attend(self, layer: LayerInput) -> torch.Tensor:
        spec = self._pool.specs[layer.index]
        assert isinstance(spec, AttentionSpec)
        if not supports(spec):
            return self._fallback.attend(layer)
        out = torch.empty(layer.query.shape)
        qkv = torch.cat([layer.query, layer.key, layer.value], dim=1).contiguous()
        arrays = native_arrays(self._pool.layers[layer.index])
        heads, sinks = layer.query.shape[1], None if layer.sinks is None else layer.sinks.detach().numpy()
        paged = native.attention(
            *arrays, heads, layer.scale, spec.window or 0, softcap=layer.softcap or 0, sinks=sinks
        )
        batch = self._batch.sliding if self._pool.slides(spec) else self._batch
        native.attend(paged, batch.native_layout, qkv.numpy(), out.numpy())
        return out

    def recur(self, index: int, layer: Recurrence, inputs: torch.Tensor) -> torch.Tensor:
        if not has_kernel(layer.spec):
            return self._fallback.recur(index, layer, inputs)
        bound, batch = native_recurrence(layer)(self._pool.layers[index]), self._batch
        out = torch.empty(len(inputs), layer.spec.output_size)
        native.recur(
            bound, batch.native_layout, batch.native_states, inputs.contiguous().numpy(), out.numpy()
        )
        return out


class PackedLinear(nn.Module):
    def __init__(self, projection: Projection, packer: Packer, packed: "native.Matrix | None" = None) -> None:
        super().__init__()
        self.out_features, self.in_features = projection.outputs, projection.inputs
        self._matrix = packer.pack(projection.read(), projection.bias) if packed is None else packed

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        rows = np.ascontiguousarray(x.float().numpy(force=True))  # numpy's small operations are the quicker
        out = np.empty((*rows.shape[:-1], self.out_features), np.float32)
        native.linear(self._matrix, rows.reshape(-1, self.in_features), out.reshape(-1, self.out_features))
        return torch.from_numpy(out)


class PackedExperts(nn.Module):
    """Reads only the experts that some row chose, each once. A row sums its experts in their order."""

    def __init__(self, experts: Experts, packer: Packer) -> None:
        super().__init__()
        self._experts = [_Expert(mlp, experts.shell, packer) for mlp in experts.mlps]

    def forward(self, hidden: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        picks = chosen.numpy().ravel()
        order = np.argsort(picks, kind="stable")
        work = hidden.numpy()[order // chosen.shape[1]]
        experts, starts = np.unique(picks[order], return_index=True)
        for expert, rows in zip(experts.tolist(), np.split(work, starts[1:]), strict=False):
            self._experts[expert].apply(rows)
        work *= weights.float().numpy().ravel()[order, None]
        by_row = np.argsort(order // chosen.shape[1], kind="stable")
        return torch.from_numpy(work[by_row].reshape(*chosen.shape, -1).sum(axis=1))


class _Expert:
    """One native block if it can be; otherwise a product for each matrix."""

    def __init__(self, mlp: Any, shell: Any, packer: Packer) -> None:
        self._shell = shell
        self._block: tuple[native.Block, ...] = ()
        if is_swiglu(shell):
            with suppress(Unstackable):
                up = packer.pack_gated(mlp.gate_proj.read(), mlp.up_proj.read())
                self._block = (native.block(None, 0, up, None, packer.pack(mlp.down_proj.read()), False),)
        self._linears = [] if self._block else [PackedLinear(part, packer) for part in mlp.values()]

    def apply(self, rows: NDArray[np.float32]) -> None:
        """In place."""
        if self._block:
            native.run_blocks(self._block, rows)
        else:
            (*first, down), x = self._linears, torch.from_numpy(rows)
            x.copy_(down(activate(self._shell, torch.cat([each(x) for each in first], dim=1))))
