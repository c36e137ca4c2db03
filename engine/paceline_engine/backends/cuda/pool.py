"""A KV pool whose moves travel in the step's one upload."""

from collections.abc import Sequence

import torch

from paceline_engine.backends.cuda.uploads import Staged, Uploads
from paceline_engine.cache.pool import KVPool, SidePools
from paceline_engine.cache.specs import CacheSpec


class DevicePool(KVPool):
    def __init__(
        self,
        specs: Sequence[CacheSpec],
        pages: int,
        dtype: torch.dtype,
        device: torch.device,
        uploads: Uploads,
        side: SidePools,
    ) -> None:
        super().__init__(specs, pages, dtype, device, {}, side)
        self._uploads = uploads
        self._staged: list[tuple[list[torch.Tensor], Staged]] = []

    def move(self, moves: Sequence[tuple[int, int]]) -> None:
        """Only stages them. The forward pass calls `apply_moves` once it has staged its own inputs."""
        self._staged += (
            (stacks, self._uploads.stage(slots.copy())) for stacks, slots in self._by_pool(moves)
        )

    def apply_moves(self) -> None:
        while self._staged:
            stacks, staged = self._staged[0]
            destinations, sources = staged()
            by_slot = [stack.flatten(1, 2) for stack in stacks]
            # All are read first, so that running out of memory leaves the moves undone, and not half done.
            for stack, moved in [(stack, stack.index_select(1, sources)) for stack in by_slot]:
                stack.index_copy_(1, destinations, moved)
            del self._staged[0]
