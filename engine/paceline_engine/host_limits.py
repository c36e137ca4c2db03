"""How many cores and how much memory this process may really use."""

import math
import os
from collections.abc import Iterator
from pathlib import Path


def usable_cores(root: Path = Path("/")) -> int:
    """The least of the physical cores, the affinity mask and the cgroup's CPU quota."""
    import psutil  # here, so that the GPU benchmark runs with only torch and transformers

    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    for group in _cgroups(root, "cpu"):
        quota = _numbers(group / "cpu.max") or (
            _numbers(group / "cpu.cfs_quota_us") + _numbers(group / "cpu.cfs_period_us")
        )
        if len(quota) == 2 and quota[0] > 0:
            # Rounded down: threads that overrun a quota are all paused, in the middle of a step.
            limits.append(max(1, math.floor(quota[0] / quota[1])))
    return min(limits)


def free_memory(root: Path = Path("/")) -> int:
    """Bytes that can be taken without swapping or passing the cgroup's limit."""
    import psutil

    limits = [int(psutil.virtual_memory().available)]
    for group in _cgroups(root, "memory"):
        if limit := _numbers(group / "memory.max") or _numbers(group / "memory.limit_in_bytes"):
            # Only anonymous memory counts as used: cached files, such as the weights just read, give way.
            stats = dict(line.split()[:2] for line in _text(group / "memory.stat").splitlines())
            limits.append(limit[0] - int(stats.get("anon") or stats.get("total_rss") or 0))
    return max(0, min(limits))


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup folders and their ancestors, version 2 or 1; any of them may set a limit."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for folder in (group, *group.parents):
                yield root / "sys/fs/cgroup" / controllers / folder


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _numbers(path: Path) -> list[int]:
    """The file's integers; none if it is missing or says "max"."""
    try:
        return [int(word) for word in _text(path).split()]
    except ValueError:
        return []
