"""Which device a model runs on, whether it still works, and how much of its memory the model may take."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from paceline_engine import host_limits
from paceline_engine.errors import ModelError
from paceline_engine.settings import EngineSettings

log = logging.getLogger(__name__)

# Of the memory that is free after loading. The rest is for activations, logits and the host's other programs.
_KV_FRACTION_ON_HOST, _KV_FRACTION_ON_GPU = 0.5, 0.8
# Of what is left once the backend's own needs are set aside. The rest is for fragmentation.
_KV_FRACTION_MEASURED = 0.97


@dataclass(frozen=True)
class MemoryBudget:
    """The memory that a rank can still allocate, with advice for error messages."""

    free_bytes: int
    kv_fraction: float  # of those, for KV pages, unless a flag sets their budget
    holders: str  # "hosts" or "GPUs"
    flag: str = ""  # the flag that raises `free_bytes`, if any does


def choose_device(name: str, local_rank: int, local_ranks: int) -> torch.device:
    """A host's ranks take consecutive GPUs, starting at the named one."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9][0-9]*))?", name):
        raise ModelError(f"--device must be auto, cpu, cuda or cuda:N, not {name!r}")
    if name == "cpu":
        return torch.device(name)
    first, count = int(name.partition(":")[2] or 0), torch.cuda.device_count()
    if (needed := first + max(local_ranks, local_rank + 1)) > count:
        raise ModelError(
            f"--device {name}: torch sees {count} GPUs, and this needs {needed}; use --device cpu"
        )
    return torch.device("cuda", first + local_rank)


def make_current(device: torch.device) -> None:
    """For this thread. NCCL and the allocator otherwise open a context on GPU 0, from every rank."""
    if device.type == "cuda":
        torch.cuda.set_device(device)


def context_error(device: torch.device) -> str:
    """What has killed the CUDA context, if anything. After an illegal address, say, every call fails."""
    if device.type == "cuda":
        try:
            torch.cuda.synchronize(device)
        except RuntimeError as error:
            return str(error).partition("\n")[0]
    return ""


@contextmanager
def exiting_if_lost(device: torch.device) -> Iterator[None]:
    """Ends the process if the block raises and the CUDA context is dead, which only a new process mends.

    Its requests then fail over, where otherwise each would fail with a verifier that still looks healthy.
    """
    try:
        yield
    except Exception:
        if error := context_error(device):
            log.exception("the process stops, because %s no longer works: %s", device, error)
            os._exit(1)  # a normal exit would wait for other threads, and for the device
        raise


class PeakMemory:
    """The most memory that torch has held on a GPU since this was made."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        if device.type == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(device)
            self._before = torch.cuda.memory_reserved(device)

    def growth(self) -> int:
        on_gpu = self._device.type == "cuda"
        return torch.cuda.max_memory_reserved(self._device) - self._before if on_gpu else 0


def memory_budget(
    device: torch.device, settings: EngineSettings, local_ranks: int, working_bytes: int | None = None
) -> MemoryBudget:
    """This rank's part of the host's free memory, or what is left of its share of a GPU.

    `working_bytes` is what the backend needs for activations, logits and graphs, if it knows.
    """
    if device.type == "cpu":
        kv_fraction = _KV_FRACTION_ON_HOST * settings.kv_cache_share
        return MemoryBudget(host_limits.free_memory() // local_ranks, kv_fraction, "hosts")
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(total * settings.gpu_memory_utilization) - torch.cuda.memory_reserved(device)
    fraction = _KV_FRACTION_ON_GPU if working_bytes is None else _KV_FRACTION_MEASURED
    left = max(0, min(free, allowed) - (working_bytes or 0))
    return MemoryBudget(left, fraction, "GPUs", "--gpu-memory-utilization")
