"""Which device a model runs on, and how much of its memory the model may take."""

import re

import torch

from paceline_engine import host
from paceline_engine.errors import ModelError
from paceline_engine.parallel.place import Place
from paceline_engine.settings import EngineSettings


def choose_device(name: str, place: Place) -> torch.device:
    """A host's ranks take consecutive GPUs, from the one that is named."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9][0-9]*))?", name):
        raise ModelError(f"--device must be auto, cpu, cuda or cuda:N, not {name!r}")
    if name == "cpu":
        return torch.device(name)
    first, count = int(name.partition(":")[2] or 0), torch.cuda.device_count()
    if (needed := first + max(place.local_ranks, place.local_rank + 1)) > count:
        raise ModelError(
            f"--device {name}: torch sees {count} GPUs, and this needs {needed}; use --device cpu"
        )
    return torch.device("cuda", first + place.local_rank)


def make_current(device: torch.device) -> None:
    """For this thread. NCCL and the allocator otherwise open a context on GPU 0, from every rank."""
    if device.type == "cuda":
        torch.cuda.set_device(device)


def activations_on(device: torch.device, weights: torch.dtype) -> torch.dtype:
    return torch.float32 if device.type == "cpu" else weights


def memory_left(device: torch.device, settings: EngineSettings, place: Place) -> int:
    """What this rank can still take: its part of the host's free memory, or of its share of a GPU."""
    if device.type == "cpu":
        return host.free_memory() // place.local_ranks
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    return max(
        0, min(free, int(total * settings.gpu_memory_utilization) - torch.cuda.memory_reserved(device))
    )
