import os
from types import SimpleNamespace

import psutil
import pytest

from paceline_engine.host_limits import free_memory, usable_cores

V1 = "5:memory:/pod/app\n4:cpu,cpuacct:/pod/app\n1:name=systemd:/\n"
V2 = "0::/pod/app\n"


@pytest.fixture(autouse=True)
def _large_machine(monkeypatch):
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 16)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=9000))
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(12)), raising=False)


def host(root, membership, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()} | {"proc/self/cgroup": membership}
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def test_without_cgroups_the_machine_and_the_affinity_mask_are_the_limits(tmp_path):
    assert (usable_cores(tmp_path), free_memory(tmp_path)) == (12, 9000)


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        (V2, {"pod/app/cpu.max": "max 100000\n"}, 12),
        (V2, {"pod/app/cpu.max": "250000 100000\n"}, 2),
        (V2, {"pod/app/cpu.max": "50000 100000\n"}, 1),
        (V2, {"pod/app/cpu.max": "800000 100000\n", "pod/cpu.max": "300000 100000\n"}, 3),
        (V1, {"cpu,cpuacct/pod/cpu.cfs_quota_us": "-1", "cpu,cpuacct/pod/cpu.cfs_period_us": "100000"}, 12),
        (V1, {"cpu,cpuacct/cpu.cfs_quota_us": "400000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}, 4),
    ],
)
def test_the_tightest_cpu_quota_limits_the_cores(tmp_path, membership, files, cores):
    assert usable_cores(host(tmp_path, membership, files)) == cores


@pytest.mark.parametrize(
    ("membership", "files", "free"),
    [
        (V2, {"pod/app/memory.max": "max\n"}, 9000),
        (V2, {"pod/memory.max": "5000\n", "pod/memory.stat": "anon 1000\nfile 3000\n"}, 4000),
        (V2, {"memory.max": "500\n", "memory.stat": "anon 1000\n"}, 0),
        (V1, {"memory/pod/app/memory.limit_in_bytes": "9223372036854771712\n"}, 9000),
        (V1, {"memory/memory.limit_in_bytes": "5000", "memory/memory.stat": "rss 1\ntotal_rss 2000\n"}, 3000),
    ],
)
def test_free_memory_is_the_limit_less_anonymous_memory(tmp_path, membership, files, free):
    assert free_memory(host(tmp_path, membership, files)) == free
