"""The memory behind KV pages and recurrent states."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from paceline_engine.allocation import untouched
from paceline_engine.cache.pages import PAGE_SIZE
from paceline_engine.cache.specs import CacheSpec, page_bytes, state_bytes

# A layer's tensors by name. Attention's are indexed [page, slot, head, dimension], the others by state first.
LayerCache = dict[str, torch.Tensor]
PAGE, SLOT, HEAD, DIMENSION = _AXES = range(4)
Layout = Mapping[str, Sequence[int]]  # by name, the order of a tensor's axes in memory; the default is _AXES


class KVPool:
    def __init__(
        self,
        specs: Sequence[CacheSpec],
        pages: int,
        dtype: torch.dtype,
        device: torch.device,
        layout: Layout,
        states: int = 0,
    ) -> None:
        self.specs, self.pages, self.dtype, self.device = specs, pages, dtype, device
        self.page_bytes = page_bytes(specs, dtype)
        self.states, self.state_bytes = states, state_bytes(specs)
        self.layers: list[LayerCache] = [
            {
                name: _zeros([states, *shape], torch.float32, device)
                for name, shape in spec.state_shapes().items()
            }
            for spec in specs
        ]
        # Layers of one shape share an allocation, so that a move is one copy for all of them.
        alike: dict[tuple[str, tuple[int, int]], list[LayerCache]] = defaultdict(list)
        for spec, layer in zip(specs, self.layers, strict=True):
            for name, shape in spec.token_shapes().items():
                alike[name, shape].append(layer)
        self._stacks: list[torch.Tensor] = []
        for (name, shape), layers in alike.items():
            order = [0, *(1 + axis for axis in layout.get(name, _AXES))]
            size = [(len(layers), pages, PAGE_SIZE, *shape)[axis] for axis in order]
            stack = _zeros(size, dtype, device).permute(np.argsort(order).tolist())
            for layer, tensor in zip(layers, stack, strict=True):
                layer[name] = tensor
            self._stacks.append(indexable(stack))

    def move(self, moves: Sequence[tuple[int, int]]) -> None:
        """Copies (destination, source) slots. Every source is read before any destination is written."""
        (to_pages, pages), (to_offsets, offsets) = np.divmod(np.array(moves).T, PAGE_SIZE)
        # numpy copies small strided slices several times faster than torch does.
        in_numpy = self.device.type == "cpu" and self.dtype != torch.bfloat16
        stacks: list[Any] = [stack.numpy() if in_numpy else stack for stack in self._stacks]
        sources = [stack[:, pages, offsets] for stack in stacks]
        for stack, source in zip(stacks, sources, strict=True):
            stack[:, to_pages, to_offsets] = source


def indexable(tensor: torch.Tensor) -> torch.Tensor:
    """fp8 as bytes: numpy has no such type, and torch cannot index it on every device."""
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor


def _zeros(size: list[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    if device.type == "cpu" and all(size):
        return untouched(math.prod(size) * dtype.itemsize).view(dtype).view(size)
    return torch.zeros(size, dtype=dtype, device=device)
