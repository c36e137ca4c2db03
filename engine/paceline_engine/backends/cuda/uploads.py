"""Copies from the host to the device, joined into one a step."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
from numpy.typing import NDArray

_ALIGNMENT = 16  # Triton compiles a kernel again for a pointer that is less aligned

Staged = Callable[[], torch.Tensor]


class Uploads:
    """For one thread at a time."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._waiting: list[tuple[torch.Tensor, list[torch.Tensor]]] = []

    def stage(self, array: NDArray[Any]) -> Staged:
        """Returns a function that gives the array on the device. The array must be contiguous.

        The first such call sends all that is staged by then, in one copy that the host does not wait for.
        """
        result: list[torch.Tensor] = []
        self._waiting.append((torch.from_numpy(array), result))

        def on_device() -> torch.Tensor:
            if not result:
                self._send()
            return result[0]

        return on_device

    def _send(self) -> None:
        waiting = self._waiting
        starts = list(accumulate((each.nbytes + -each.nbytes % _ALIGNMENT for each, _ in waiting), initial=0))
        # torch reuses a pinned block only once the copy from it has ended.
        host = torch.empty(starts[-1], dtype=torch.uint8, pin_memory=self._device.type == "cuda")
        for (each, _), start in zip(waiting, starts, strict=False):
            host.numpy()[start : start + each.nbytes] = each.numpy().reshape(-1).view("uint8")
        sent = host.to(self._device, non_blocking=True, copy=True)
        for (each, result), start in zip(waiting, starts, strict=False):
            result.append(sent[start : start + each.nbytes].view(each.dtype).view(each.shape))
        self._waiting = []  # only now, so that a copy that found no memory can be tried again
