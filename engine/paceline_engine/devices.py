"""Which device a model runs on, and how much of its memory the model may take."""

import re
from dataclasses import dataclass

import torch

from paceline_engine import host_limits
from paceline_engine.errors import ModelError
from paceline_engine.settings import EngineSettings

# Of the memory that is free after loading. The rest is for activations, logits and the host's other programs.
_KV_FRACTION_ON_HOST, _KV_FRACTION_ON_GPU = 0.5, 0.8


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


def memory_budget(device: torch.device, settings: EngineSettings, local_ranks: int) -> MemoryBudget:
    """This rank's part of the host's free memory, or what is left of its share of a GPU."""
    if device.type == "cpu":
        kv_fraction = _KV_FRACTION_ON_HOST * settings.kv_cache_share
        return MemoryBudget(host_limits.free_memory() // local_ranks, kv_fraction, "hosts")
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(total * settings.gpu_memory_utilization) - torch.cuda.memory_reserved(device)
    return MemoryBudget(max(0, min(free, allowed)), _KV_FRACTION_ON_GPU, "GPUs", "--gpu-memory-utilization")
