"""The memory behind KV pages."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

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
            _array(tensor) if device.type == "cpu" else tensor
            for tensor in (self.keys.transpose(3, 4), self.values)
        ]
        # If set, gets the arguments of each `compact` that moves anything, for other ranks to repeat.
        self.compactions: list[Any] | None = None

    def arrays(self, layer: int) -> tuple[NDArray[Any], NDArray[Any]]:
        """Keys and values, for the native kernels."""
        return _array(self.keys[layer]), _array(self.values[layer])

    def compact(self, pages: Sequence[int], trunk: int, nodes: Sequence[int]) -> None:
        """Moves the rows of a tree's surviving nodes, given in order, up against the trunk."""
        if self.compactions is not None and nodes and nodes[-1] >= len(nodes):
            self.compactions.append((list(pages), trunk, list(nodes)))
        for place, node in enumerate(nodes):
            if node != place:
                to_page, to_slot = divmod(trunk + place, PAGE_SIZE)
                page, slot = divmod(trunk + node, PAGE_SIZE)
                for rows in self._by_slot:
                    rows[:, :, pages[to_page], to_slot] = rows[:, :, pages[page], slot]


def _array(tensor: torch.Tensor) -> NDArray[Any]:
    """numpy has no fp8."""
    return (tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor).numpy()
