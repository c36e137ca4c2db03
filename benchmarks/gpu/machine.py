"""All that the benchmark asks of CUDA itself. rehearsal.py has a stand-in."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar
from unittest.mock import patch

import torch
import transformers
import triton
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from benchmarks.gpu.journal import Journal
from benchmarks.gpu.sizes import Sizes
from paceline_engine.runner import Runner

Work = Callable[[], object]

_BUSY_CYCLES = 1_000_000_000  # half a second, which is ample for launching a step on a busy host
_HEAD_START_CYCLES = 10_000_000


class Machine:
    device = torch.device("cuda", 0)
    probe_bytes = 2 << 30  # far more than any cache holds
    compile_options: ClassVar[dict[str, Any]] = {"mode": "reduce-overhead"}  # which uses CUDA graphs
    profiled = ProfilerActivity.CUDA, DeviceType.CUDA

    def describe(self) -> tuple[str, int]:
        """Its name, and its free bytes."""
        return torch.cuda.get_device_name(self.device), torch.cuda.mem_get_info(self.device)[0]

    def wait(self) -> None:
        torch.cuda.synchronize(self.device)

    def waits_in(self, work: Work) -> int:
        """How many of torch's operations in `work` wait for the device."""
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                work()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return sum("called a synchronizing" in str(each.message) for each in caught)

    def runs_ahead(self, work: Work) -> bool:
        """Whether `work` returns while the device is still busy. It finds waits that torch cannot see."""
        self.wait()
        torch.cuda._sleep(_BUSY_CYCLES)
        (awake := torch.cuda.Event()).record()
        work()
        return not awake.query()

    def profiled_seconds(self, work: Work) -> float:
        """The time inside kernels, without copies. It is 0 where the driver allows no profiling."""
        activity, device_type = self.profiled
        with profile(activities=[activity], acc_events=True) as profiler:
            work()
            self.wait()
        events = (each for each in profiler.events() if each.device_type == device_type)
        kernels = (each for each in events if not each.name.startswith(("Memcpy", "Memset")))
        return sum(each.time_range.elapsed_us() for each in kernels if not each.cpu_parent) / 1e6

    def event_seconds(self, work: Work) -> float:
        """The device's time from the start to the end of each step, with its launches queued beforehand."""
        step, pairs = Runner.step, []

        def timed(*arguments: Any) -> Any:
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            torch.cuda._sleep(_HEAD_START_CYCLES)
            start.record()
            samples = step(*arguments)
            end.record()
            pairs.append((start, end))
            return samples

        with patch.object(Runner, "step", timed):
            work()
        self.wait()
        return sum(start.elapsed_time(end) for start, end in pairs) / 1e3


@contextmanager
def opened() -> Iterator[Machine]:
    # As torch's profiler does for compiled models: starting it twice can crash a process that has graphs.
    os.environ.update(TEARDOWN_CUPTI="0", DISABLE_CUPTI_LAZY_REINIT="1")
    torch.cuda.init()  # its error says what is wrong with the driver
    torch.set_num_threads(1)  # several jobs share the host
    yield Machine()


def run(machine: Machine, journal: Journal, sizes: Sizes) -> None:
    name, free = machine.describe()
    versions = ", ".join(f"{each.__name__} {each.__version__}" for each in (torch, triton, transformers))
    journal.write("machine", f"{name}, {free / 1e9:.0f} GB free; {versions}", free=free)
