"""Interleaved repeats, so that a drift in the machine's speed reaches every measure alike."""

import time
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import TypeVar

import numpy as np
import torch

from benchmarks.gpu.journal import Journal
from benchmarks.gpu.machine import Machine, Work

K = TypeVar("K", bound=Hashable)

_PASSES = 8  # over the bandwidth probe, so that launching and waiting count for little


def seconds(machine: Machine, work: Work) -> float:
    machine.wait()
    start = time.perf_counter()
    work()
    machine.wait()
    return time.perf_counter() - start


def interleave(
    measures: Mapping[K, Callable[[], float]], repeats: int, journal: Journal, share: float
) -> dict[K, list[float]]:
    """After a pass to warm up. It stops repeating once it has used `share` of the job's remaining time."""
    stop = time.monotonic() + share * journal.seconds_left
    for measure in measures.values():
        measure()
    taken: dict[K, list[float]] = {key: [] for key in measures}
    for done in range(1, repeats + 1):
        for key, measure in measures.items():
            taken[key].append(measure())
        if done < repeats and time.monotonic() > stop:
            journal.write("dropped", f"{repeats - done} of {repeats} repeats, for lack of time")
            break
    return taken


def beside_bandwidth(
    machine: Machine, works: Mapping[K, Work], repeats: int, journal: Journal, share: float
) -> tuple[dict[K, list[float]], float]:
    """Their seconds, and the bytes a second of a large sum or a large copy, whichever is faster."""
    probe = torch.randn(machine.probe_bytes // 4, device=machine.device)
    source, destination = probe.chunk(2)
    probes: dict[Hashable, Work] = {
        "sum": lambda: [probe.sum() for _ in range(_PASSES)],
        "copy": lambda: [destination.copy_(source) for _ in range(_PASSES)],
    }
    measures = {key: partial(seconds, machine, work) for key, work in (probes | dict(works)).items()}
    taken = interleave(measures, repeats, journal, share)
    fastest = min(float(np.median(taken[name])) for name in probes)
    return {key: taken[key] for key in works}, _PASSES * probe.nbytes / fastest
