"""Which host, CPUs and GPU a service uses, and whether two services compete for them."""

import os
import socket
from pathlib import Path

import psutil

from paceline.internal.v1 import draft_pb2 as pb

_CPUS = psutil.cpu_count() or 1
_CPUS_PER_CORE = max(1, _CPUS // (psutil.cpu_count(logical=False) or _CPUS))  # 1 if the cores are unknown


def own_placement(threads: int, gpu: str, cores: int) -> pb.Placement:
    try:
        host = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        cgroup = f"{Path('/proc/self/ns/cgroup').readlink()} {Path('/proc/self/cgroup').read_text()}"
    except OSError:
        host, cgroup = socket.gethostname(), ""
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    return pb.Placement(host=host, cpus=sorted(cpus), threads=threads, gpu=gpu, cores=cores, cgroup=cgroup)


def compete(ours: pb.Placement, theirs: pb.Placement, cpus_per_core: int = _CPUS_PER_CORE) -> bool:
    """Whether two processes slow each other down by computing at the same time."""
    if ours.host != theirs.host:
        return False
    if ours.gpu or theirs.gpu:
        return ours.gpu == theirs.gpu
    mine, others, threads = set(ours.cpus), set(theirs.cpus), ours.threads + theirs.threads
    if (mine, ours.cgroup) == (others, theirs.cgroup):
        return threads > ours.cores
    return bool(mine & others) and threads * cpus_per_core > len(mine | others)
