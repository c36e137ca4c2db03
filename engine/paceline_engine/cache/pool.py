"""The memory behind KV pages and recurrent states."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from paceline_engine.allocation import untouched
from paceline_engine.cache.pages import PAGE_SIZE
from paceline_engine.cache.specs import AttentionSpec, CacheSpec, page_bytes, state_bytes

# A layer's tensors by name. Attention's are indexed [page, slot, head, dimension], the others by state first.
LayerCache = dict[str, torch.Tensor]
PAGE, SLOT, HEAD, DIMENSION = _AXES = range(4)
Layout = Mapping[str, Sequence[int]]  # by name, the order of a tensor's axes in memory; the default is _AXES


class SidePools(NamedTuple):
    """What a pool has beside the pages of full attention. The same on every rank."""

    states: int = 0
    sliding_pages: int = 0  # if 0, sliding layers use the same pages as the others
    window: int = 0  # the longest
    ahead: int = 0  # the most slots that a step fills past a sequence's cached tokens


NO_SIDE_POOLS = SidePools()


class KVPool:
    def __init__(
        self,
        specs: Sequence[CacheSpec],
        pages: int,
        dtype: torch.dtype,
        device: torch.device,
        layout: Layout,
        side: SidePools = NO_SIDE_POOLS,
    ) -> None:
        self.specs, self.pages, self.dtype, self.device, self.side = specs, pages, dtype, device, side
        self.sliding_bytes = page_bytes(filter(self.slides, specs), dtype)  # of one sliding page
        self.page_bytes, self.state_bytes = page_bytes(specs, dtype) - self.sliding_bytes, state_bytes(specs)
        self.layers: list[LayerCache] = [{} for _ in specs]
        # Layers of one shape share an allocation, so that a move is one copy for all of them.
        alike: dict[tuple[str, tuple[int, int], bool], list[LayerCache]] = defaultdict(list)
        for spec, layer in zip(specs, self.layers, strict=True):
            for name, shape in spec.token_shapes().items():
                alike[name, shape, self.slides(spec)].append(layer)
            for name, state_shape in spec.state_shapes().items():
                layer[name] = _zeros([side.states, *state_shape], torch.float32, device)
        self._stacks: dict[bool, list[torch.Tensor]] = {False: [], True: []}  # by whether they slide
        for (name, shape, slides), layers in alike.items():
            order = [0, *(1 + axis for axis in layout.get(name, _AXES))]
            sizes = len(layers), side.sliding_pages if slides else pages, PAGE_SIZE, *shape
            stack = _zeros([sizes[axis] for axis in order], dtype, device).permute(np.argsort(order).tolist())
            for layer, tensor in zip(layers, stack, strict=True):
                layer[name] = tensor
            self._stacks[slides].append(indexable(stack))
        for spec, layer in zip(specs, self.layers, strict=True):
            if isinstance(spec, AttentionSpec) and spec.latent:
                layer["values"] = layer["keys"][..., : spec.value_size]

    @property
    def all_layers_page_bytes(self) -> int:
        """What one page of tokens takes in all the layers, sliding or not."""
        return self.page_bytes + self.sliding_bytes

    def slides(self, spec: CacheSpec) -> bool:
        """Whether such a layer has a span's `sliding_pages`, and not its `pages`."""
        return bool(spec.window and self.side.sliding_pages)

    def move(self, moves: Sequence[tuple[int, int]]) -> None:
        """Copies (destination, source) slots. Every source is read before any destination is written."""
        # numpy copies small strided slices several times faster than torch does.
        in_numpy = self.device.type == "cpu" and self.dtype != torch.bfloat16
        copies: list[tuple[Any, Any, Any]] = []
        for stacks, slots in self._by_pool(moves):
            (to_pages, pages), (to_offsets, offsets) = np.divmod(slots, PAGE_SIZE)
            for stack in (each.numpy() if in_numpy else each for each in stacks):
                copies.append((stack, (slice(None), to_pages, to_offsets), stack[:, pages, offsets]))
        for stack, destinations, moved in copies:
            stack[destinations] = moved

    def _by_pool(
        self, moves: Sequence[tuple[int, int]]
    ) -> Iterator[tuple[list[torch.Tensor], NDArray[np.int64]]]:
        """The stacks that have moves, each time with the destinations and the sources as two rows."""
        slots = np.array(moves, np.int64).T
        for slides, stacks in self._stacks.items():
            if stacks and (own := slots[:, (slots[0] < 0) == slides]).size:
                yield stacks, ~own if slides else own


def indexable(tensor: torch.Tensor) -> torch.Tensor:
    """fp8 as bytes: numpy has no such type, and torch cannot index it on every device."""
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor


def _zeros(size: list[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    if device.type == "cpu" and all(size):
        return untouched(math.prod(size) * dtype.itemsize).view(dtype).view(size)
    return torch.zeros(size, dtype=dtype, device=device)
