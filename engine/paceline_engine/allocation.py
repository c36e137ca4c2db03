"""Host memory for weights and KV pages, with the page size that suits each."""

import contextlib
import mmap

import torch

_HUGE_PAGE = 2 << 20
_SLAB = 256 << 20


def untouched(size: int) -> torch.Tensor:
    """Zero bytes that become resident a small page at a time, as they are written."""
    return _map(size, "MADV_NOHUGEPAGE")


class Arena:
    """Lays weights end to end in huge pages, which spares a streaming read most of its TLB misses."""

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)
        self.used = 0

    def take(self, size: int) -> torch.Tensor:
        padded = -(-size // 64) * 64
        if padded > len(self._rest):
            slab = _map(max(padded, _SLAB) + _HUGE_PAGE, "MADV_HUGEPAGE")
            self._rest = slab[-slab.data_ptr() % _HUGE_PAGE :]
        taken, self._rest = self._rest[:size], self._rest[padded:]
        self.used += size
        return taken


def _map(size: int, advice: str) -> torch.Tensor:
    region = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):  # the system has no huge pages
        region.madvise(getattr(mmap, advice))
    return torch.frombuffer(region, dtype=torch.uint8)
