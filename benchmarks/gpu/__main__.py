"""Checks and times the CUDA backend on models with random weights, within 8 minutes.

It needs only torch, Triton, transformers and this checkout. It exits with 1 unless every check passes and
every model that fits the GPU runs. A missed target or a failing peer does not change the exit status.
"""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from benchmarks.gpu.jobs import Job, run_wave, waves
from benchmarks.gpu.journal import Journal
from benchmarks.gpu.shapes import FAMILIES, Shape
from benchmarks.gpu.sizes import FULL, TINY, Sizes
from benchmarks.gpu.summary import Family, print_summary

_REHEARSAL = "This is a rehearsal on the CPU at a tiny size. Its times mean nothing."
_CLOSING_SECONDS = 15
_WORKING_BYTES = 4e9  # a job's CUDA context, activations, graphs and bandwidth probe
# The most of the remaining time that a wave of checks, or a family's timing, may take.
_CHECKS_SHARE, _SPEED_SHARE = 0.5, 0.6
_LEAST_PEER_SECONDS = 50  # with less, it would not finish compiling
_PEER = "peer"


def check_job(shape: Shape, sizes: Sizes) -> Job:
    shape = replace(shape, layers=sizes.checked_layers)
    reference = 3 * replace(shape, quantization=None).weight_bytes  # in fp32, and its temporaries
    return Job(f"check {shape.name}", "checks", (shape,), shape.weight_bytes + reference + _WORKING_BYTES)


def speed_job(family: Family, sizes: Sizes) -> Job:
    memory = sum(shape.weight_bytes + shape.kv_bytes(sizes.slots) for shape in family)
    return Job(f"time {family[0].name}", "speed", tuple(family), memory + _WORKING_BYTES)


def peer_jobs(families: Sequence[Family], sizes: Sizes) -> list[Job]:
    """Those that compare like with like come first."""
    jobs = []
    for shape in sorted(
        (each for family in families for each in family), key=lambda each: bool(each.quantization)
    ):
        for context in sizes.contexts:
            memory = replace(shape, quantization=None).weight_bytes + shape.kv_bytes(context) + _WORKING_BYTES
            jobs.append(Job(f"{_PEER} {shape.name} at {context}", "peer", (shape, context), memory))
    return jobs


def run_all(journal: Journal, sizes: Sizes, families: Sequence[Family], at_once: int) -> None:
    run_wave([Job("machine", "machine")], journal, sizes, _CHECKS_SHARE * journal.seconds_left)
    if not (found := journal.entries("machine")):
        return
    memory = found[0]["free"]
    # The checks time nothing, so they run side by side. They leave every kernel in Triton's cache.
    checks = [check_job(shape, sizes) for family in families for shape in family]
    for wave in waves(checks, journal, memory, at_once):
        run_wave(wave, journal, sizes, _CHECKS_SHARE * journal.seconds_left)
    timings = waves([speed_job(family, sizes) for family in families], journal, memory, 1)
    for wave in timings:
        run_wave(wave, journal, sizes, (1 if wave is timings[-1] else _SPEED_SHARE) * journal.seconds_left)
    for wave in waves(peer_jobs(families, sizes), journal, memory, at_once):
        if journal.seconds_left >= _LEAST_PEER_SECONDS:
            run_wave(wave, journal, sizes, journal.seconds_left)
        else:
            for job in wave:
                replace(journal, job=job.name).write("dropped", "no time is left")


def failed_jobs(journal: Journal) -> list[str]:
    """A job that was killed counts, because it may have hung."""
    entries = journal.entries("failed") + [each for each in journal.entries("dropped") if each.get("killed")]
    return list(dict.fromkeys(each["job"] for each in entries if not each["job"].startswith(_PEER)))


def main() -> int:
    started = time.monotonic()
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="run at a tiny size on the CPU")
    parser.add_argument("--models", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--seconds", type=float, default=480, help="the time limit (default: %(default)s)")
    parser.add_argument(
        "--jobs", type=int, help="how many processes may compile at once (default: half the cores)"
    )
    options = parser.parse_args()
    sizes, families = TINY if options.rehearse else FULL, [FAMILIES[name] for name in options.models]
    os.environ.update(TRITON_INTERPRET=str(int(options.rehearse)), TQDM_DISABLE="1", HF_HUB_OFFLINE="1")
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")  # for each of the peer's jobs
    if options.rehearse:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        families = [[shape.tiny() for shape in family] for family in families]
        print(_REHEARSAL, flush=True)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.environ.setdefault("TRITON_CACHE_DIR", f"{folder}/triton")  # so that the start-up times are cold
        journal = Journal(Path(folder), started, "all", started + options.seconds - _CLOSING_SECONDS)
        run_all(journal, sizes, families, options.jobs or max(1, len(os.sched_getaffinity(0)) // 2))
        if not journal.entries("machine"):
            print("Nothing could run. Without a GPU, use --rehearse.")
            return 1
        print_summary(journal, sizes, families)
        passed, failed = len(journal.entries("passed")), failed_jobs(journal)
        print()
        journal.say(f"{passed} checks passed; {'FAILED: ' + ', '.join(failed) if failed else 'none failed'}")
    if options.rehearse:
        print(_REHEARSAL)
    return 1 if failed or not passed else 0


if __name__ == "__main__":
    sys.exit(main())
