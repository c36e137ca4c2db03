"""Runs jobs in processes of their own, so that a crash, a hang or a lost CUDA context costs only one job."""

import importlib
import multiprocessing
import signal
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from benchmarks.gpu.journal import Journal
from benchmarks.gpu.sizes import Sizes

_PACKAGE = "benchmarks.gpu"
_EXIT_SECONDS = 5


@dataclass(frozen=True)
class Job:
    name: str
    module: str  # it has `run(machine, journal, sizes, *arguments)`, and only the job's process imports it
    arguments: tuple[Any, ...] = ()
    memory: float = 0.0  # an estimate of the device's bytes that it takes


def waves(jobs: Sequence[Job], journal: Journal, memory: float, at_once: int) -> list[list[Job]]:
    """Groups that can run together, in order. A job that is too large even alone is dropped."""
    groups: list[list[Job]] = []
    for job in jobs:
        if job.memory > memory:
            reason = f"it needs about {job.memory / 1e9:.0f} GB, and the device has {memory / 1e9:.0f} free"
            replace(journal, job=job.name).write("dropped", reason)
        elif (
            groups and len(groups[-1]) < at_once and sum(each.memory for each in (*groups[-1], job)) <= memory
        ):
            groups[-1].append(job)
        else:
            groups.append([job])
    return groups


def run_wave(wave: Sequence[Job], journal: Journal, sizes: Sizes, seconds: float) -> None:
    """Kills the jobs that are still running after `seconds`."""
    # Forking saves the imports, but CUDA cannot be used after a fork if an import has started it.
    context: Any = multiprocessing.get_context("forkserver" if sizes.rehearsal else "spawn")
    if sizes.rehearsal:
        context.set_forkserver_preload([f"{_PACKAGE}.rehearsal"])
    deadline = time.monotonic() + seconds
    journals = [replace(journal, job=job.name, deadline=deadline) for job in wave]
    processes = [
        context.Process(target=_run, args=(*each, sizes)) for each in zip(wave, journals, strict=True)
    ]
    for process in processes:
        process.start()
    for process, own in zip(processes, journals, strict=True):
        process.join(max(0.0, own.seconds_left))
        if process.exitcode in (None, -signal.SIGALRM):
            process.kill()
            own.write("dropped", f"the rest of it, which did not fit into its {seconds:.0f} s", killed=True)
        elif process.exitcode:
            own.write("failed", f"its process ended with status {process.exitcode}")
    for process in processes:  # so that their memory is free for the next wave
        process.join(max(0.0, deadline + _EXIT_SECONDS - time.monotonic()))


def _run(job: Job, journal: Journal, sizes: Sizes) -> None:
    with journal.section("stopped"):
        module = importlib.import_module(f"{_PACKAGE}.{job.module}")
        machine = importlib.import_module(f"{_PACKAGE}.{'rehearsal' if sizes.rehearsal else 'machine'}")
        with machine.opened() as opened:
            module.run(opened, journal, sizes, *job.arguments)
