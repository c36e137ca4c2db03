"""The CPU in place of a GPU, with Triton's interpreter for the kernels and a recording for each graph."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar
from unittest.mock import patch

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity

import benchmarks.gpu.random_models  # noqa: F401 (so that the jobs, which are forked, need not import it)
from benchmarks.gpu.machine import Machine, Work
from paceline_engine import host_limits
from paceline_engine.backends.cuda import graphs
from tests.engine.cuda import interpreter
from tests.engine.cuda.recording import recorded_graphs

_MEMORY = 16 << 30  # nominal, because asking the host needs psutil


class StandIn(Machine):
    device = torch.device("cpu")
    probe_bytes = 1 << 20
    compile_options: ClassVar[dict[str, Any]] = {"backend": "eager"}  # inductor needs a C++ compiler here
    profiled = ProfilerActivity.CPU, DeviceType.CPU

    def describe(self) -> tuple[str, int]:
        return "the CPU", _MEMORY

    def wait(self) -> None:
        """The CPU has finished whatever has returned."""

    def waits_in(self, work: Work) -> int:
        """Counts the calls that would copy to the host. A capture refuses the other ways to wait."""
        calls = []

        def counted(original: Callable[..., Any]) -> Callable[..., Any]:
            return lambda tensor: calls.append(original) or original(tensor)

        with patch.multiple(torch.Tensor, cpu=counted(torch.Tensor.cpu), item=counted(torch.Tensor.item)):
            work()
        return len(calls)

    def runs_ahead(self, work: Work) -> bool:
        return not self.waits_in(work)

    def event_seconds(self, work: Work) -> float:
        with patch.multiple(torch.cuda, Event=_Event, _sleep=lambda cycles: None):
            return super().event_seconds(work)


class _Event:
    def __init__(self, enable_timing: bool = False) -> None:
        self._time = 0.0

    def record(self) -> None:
        self._time = time.perf_counter()

    def elapsed_time(self, end: "_Event") -> float:
        return (end._time - self._time) * 1e3


@contextmanager
def opened() -> Iterator[Machine]:
    interpreter.install()
    torch.set_num_threads(1)
    with (
        recorded_graphs(),
        patch.object(graphs, "_BUCKETS", (1, 16)),
        patch.object(host_limits, "free_memory", lambda: _MEMORY),
    ):
        yield StandIn()
