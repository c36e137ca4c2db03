"""The facts about a GPU that decide a kernel's tiles and grid."""

from dataclasses import dataclass
from functools import cache

import torch


@dataclass(frozen=True)
class Gpu:
    capability: int  # such as 86 for sm_86
    multiprocessors: int


# For tensors that are on no GPU, as in Triton's interpreter. It is small, so that tiny inputs are split too.
stand_in = Gpu(capability=86, multiprocessors=4)


def gpu_of(device: torch.device) -> Gpu:
    return _real(device) if device.type == "cuda" else stand_in


@cache
def _real(device: torch.device) -> Gpu:
    found = torch.cuda.get_device_properties(device)
    return Gpu(10 * found.major + found.minor, found.multi_processor_count)
