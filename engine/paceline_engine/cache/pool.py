"""The memory behind KV pages."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from paceline_engine.allocation import untouched
from paceline_engine.cache.pages import PAGE_SIZE


@dataclass(frozen=True)
class KVShape:
    layers: int
    heads: int
    key_size: int
    value_size: int

    def page_bytes(self, dtype: torch.dtype) -> int:
        return self.layers * self.heads * (self.key_size + self.value_size) * PAGE_SIZE * dtype.itemsize


class KVPool:
    """keys[layer, head, page, dimension, slot] and values[layer, head, page, slot, dimension].

    A head's pages lie side by side, and keys are transposed, because that is how attention reads them.
    """

    def __init__(self, shape: KVShape, pages: int, dtype: torch.dtype, device: torch.device) -> None:
        def allocate(*page: int) -> torch.Tensor:
            size = (shape.layers, shape.heads, pages, *page)
            if device.type == "cpu":
                return untouched(math.prod(size) * dtype.itemsize).view(dtype).view(size)
            return torch.zeros(size, dtype=dtype, device=device)

        self.pages = pages
        self.page_bytes = shape.page_bytes(dtype)
        self.keys = allocate(shape.key_size, PAGE_SIZE)
        self.values = allocate(PAGE_SIZE, shape.value_size)
        # numpy copies small strided slices several times faster than torch does.
        self._by_slot: list[Any] = [
            _array(tensor) if device.type == "cpu" else indexable(tensor)
            for tensor in (self.keys.transpose(3, 4), self.values)
        ]

    def arrays(self, layer: int) -> tuple[NDArray[Any], NDArray[Any]]:
        """Keys and values, for the native kernels."""
        return _array(self.keys[layer]), _array(self.values[layer])

    def move(self, moves: Sequence[tuple[int, int]]) -> None:
        """Copies (destination, source) slots. Every source is read before any destination is written."""
        (to_pages, pages), (to_offsets, offsets) = np.divmod(np.array(moves).T, PAGE_SIZE)
        sources = [rows[:, :, pages, offsets] for rows in self._by_slot]
        for rows, source in zip(self._by_slot, sources, strict=True):
            rows[:, :, to_pages, to_offsets] = source


def indexable(tensor: torch.Tensor) -> torch.Tensor:
    """fp8 as bytes: numpy has no such type, and torch cannot index it on every device."""
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor


def _array(tensor: torch.Tensor) -> NDArray[Any]:
    return indexable(tensor).numpy()
