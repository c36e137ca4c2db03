"""The bytes that a step's kernels load and store, watched in Triton's interpreter."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from benchmarks.gpu.launches import Launch, intercepting
from tests.engine.cuda import interpreter

_SECTOR = 32  # a GPU's memory delivers this many bytes at a time


@dataclass(frozen=True)
class Traffic:
    """Of one launch. An operation of torch's own is not watched, and is charged for all its arguments."""

    name: str
    argument_bytes: int
    distinct: int  # in whole sectors, each once however often the launch reads or writes it
    requested: int  # by every load and store


class TrafficMeter:
    """A product's addresses follow from its shapes, so one that has been watched before is not run again."""

    def __init__(self) -> None:
        interpreter.install()
        self._products: dict[str, Traffic] = {}

    def measure(self, step: Callable[[], object]) -> list[Traffic]:
        found: list[Traffic] = []
        with intercepting(torch.device("cpu"), lambda launch: found.append(self._traffic(launch))):
            step()
        return found

    def _traffic(self, launch: Launch) -> Traffic:
        if launch.run is None:
            return Traffic(launch.name, *[launch.argument_bytes] * 3)
        if launch.signature in self._products:
            return self._products[launch.signature]
        sectors: set[int] = set()
        requested = 0

        def watch(addresses: NDArray[np.uint64], size: int) -> None:
            nonlocal requested
            requested += addresses.size * size
            touched = addresses // _SECTOR
            sectors.update(touched[1:][touched[1:] != touched[:-1]].tolist(), touched[:1].tolist())

        with interpreter.watching_memory(watch):
            launch.run()
        traffic = Traffic(launch.name, launch.argument_bytes, len(sectors) * _SECTOR, requested)
        if launch.name == "_product":
            self._products[launch.signature] = traffic
        return traffic
