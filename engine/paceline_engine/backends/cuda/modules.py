"""Any architecture on the kernels: transformers' modules, with our products, experts, attention and scans.

The same modules are the reference that the backend checks itself against, because a GPU seldom has room for
the weights twice. Outside `using_kernels` they widen their weights piece by piece, and use torch alone.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from paceline_engine.backends.attention import LayerInput
from paceline_engine.backends.cuda.kernels.attention import attend
from paceline_engine.backends.cuda.kernels.cache_write import HeadTransform, write_cache
from paceline_engine.backends.cuda.kernels.elementwise import silu_and_multiply
from paceline_engine.backends.cuda.kernels.experts import apply_experts
from paceline_engine.backends.cuda.kernels.products import multiply
from paceline_engine.backends.cuda.kernels.scan import recur
from paceline_engine.backends.cuda.matrix import DeviceMatrix
from paceline_engine.backends.cuda.step import Step
from paceline_engine.backends.transformers_forward import TransformersForward
from paceline_engine.cache.pool import KVPool
from paceline_engine.models.mixers import Recurrence
from paceline_engine.models.projections import activate, is_swiglu

_WIDENED_AT_ONCE = 1 << 22  # weights


@dataclass(frozen=True)
class _Kernels:
    step: Step | None  # the head has none


_kernels: ContextVar[_Kernels | None] = ContextVar("kernels", default=None)


@contextmanager
def using_kernels(step: Step | None = None) -> Iterator[None]:
    token = _kernels.set(_Kernels(step))
    try:
        yield
    finally:
        _kernels.reset(token)


class Linear(nn.Module):
    """Some `rows` of a matrix. Only the fused layers stack matrices, and they multiply by the whole stack."""

    def __init__(self, matrix: DeviceMatrix, rows: range, out_dtype: torch.dtype | None = None) -> None:
        super().__init__()
        self.matrix, self._rows, self.out_dtype = matrix, rows, out_dtype
        self.out_features, self.in_features = len(rows), matrix.inputs

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        rows = x.reshape(-1, self.in_features).contiguous()
        if _kernels.get() and len(rows):
            out = multiply(rows, self.matrix, self.out_dtype)
        else:
            out = _plain_product(rows, self.matrix, self._rows).to(self.out_dtype or x.dtype)
        return out.view(*x.shape[:-1], self.out_features)


class DeviceExperts(nn.Module):
    def __init__(
        self, first: DeviceMatrix, down: DeviceMatrix, shell: Any, biases: list[torch.Tensor]
    ) -> None:
        """`biases` is empty, or has [experts, outputs] for each of the two matrices."""
        super().__init__()
        self._first, self._down, self._biases = first, down, biases
        self._plain_activate = partial(activate, shell)
        self._activate = silu_and_multiply if is_swiglu(shell) else self._plain_activate

    def forward(self, hidden: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        if (kernels := _kernels.get()) and kernels.step:
            return self.launch(hidden.contiguous(), chosen.contiguous(), weights.contiguous(), kernels.step)
        out = torch.zeros_like(hidden, dtype=torch.float32)
        for expert in chosen.unique().tolist():
            rows, picks = torch.where(chosen == expert)
            first_bias, down_bias = [each[expert] for each in self._biases] or (0, 0)
            first = _plain_product(hidden[rows], self._first, range(self._first.outputs), expert) + first_bias
            down = _plain_product(self._plain_activate(first), self._down, range(self._down.outputs), expert)
            out[rows] += (down + down_bias) * weights[rows, picks, None]
        return out.to(hidden.dtype)

    def launch(
        self, x: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor, step: Step
    ) -> torch.Tensor:
        apply = partial(apply_experts, x, self._first, self._down, chosen, weights, step.live_rows)
        if not self._biases:
            return apply(self._activate)
        first_bias, down_bias = (F.embedding(chosen, each) for each in self._biases)
        out = apply(lambda first: self._activate(first + first_bias.flatten(0, 1)))
        return out + (down_bias * weights[:, :, None]).sum(dim=1).to(out.dtype)


def with_taps(hidden: torch.Tensor, tapped: list[torch.Tensor]) -> torch.Tensor:
    """Side by side, because a graph has one result."""
    return torch.cat([hidden, *(each.to(hidden.dtype) for each in tapped)], dim=1) if tapped else hidden


class ModuleModel:
    def __init__(self, modules: TransformersForward) -> None:
        self._modules = modules
        self.hidden_dtype = modules.activations

    def layers(self, step: Step, pool: KVPool, hidden: torch.Tensor | None) -> torch.Tensor:
        with using_kernels(step):
            last = self._modules.layers(step.tokens, step.positions.long(), StepAttention(step, pool), hidden)
        return with_taps(last, self._modules.tapped)

    def head(self, hidden: torch.Tensor) -> torch.Tensor:
        with using_kernels():
            return self._modules.head(hidden)


@dataclass(frozen=True)
class StepAttention:
    step: Step
    pool: KVPool

    def attend(self, layer: LayerInput) -> torch.Tensor:
        cache, slots = self.pool.layers[layer.index], self.step.slots_of(layer.index)
        value = None if self.step.plans[layer.index].tiling.spec.latent else layer.value
        query = write_cache(layer.query, layer.key, value, cache, slots, HeadTransform())
        return attend(query, cache, self.step, layer.index, layer.scale, layer.softcap, layer.sinks)

    def recur(self, index: int, layer: Recurrence, inputs: torch.Tensor) -> torch.Tensor:
        return recur(layer, self.pool.layers[index], self.step, inputs)


def _plain_product(x: torch.Tensor, matrix: DeviceMatrix, rows: range, expert: int = 0) -> torch.Tensor:
    """In fp32."""
    if not len(x):
        return x.new_empty(0, len(rows), dtype=torch.float32)
    size = max(1, _WIDENED_AT_ONCE // matrix.inputs)
    pieces = (slice(first, min(first + size, rows.stop)) for first in rows[::size])
    out = torch.cat([F.linear(x.float(), matrix.dense(piece, expert).float()) for piece in pieces], dim=1)
    return out if matrix.bias is None else out + matrix.bias[rows.start : rows.stop]
