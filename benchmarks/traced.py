"""`paceline`, with each model kernel's calls logged: python -m benchmarks.traced LOG VARIANT ARGUMENTS."""

import os
import runpy
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from paceline_engine.kernels import native

# The clock is CLOCK_MONOTONIC, which the processes of a host share. `head` is 1 for a pass's last call.
CALL = np.dtype([("start", "f8"), ("end", "f8"), ("rows", "f8"), ("head", "f8")])


def read_calls(log: Path) -> NDArray[np.void]:
    return np.fromfile(log, CALL)


def _logged(kernel: Callable[..., None], log: int, head: bool) -> Callable[..., None]:
    def call(weights: object, rows: NDArray[np.float32], *rest: object) -> None:
        start = time.monotonic()
        kernel(weights, rows, *rest)
        os.write(log, np.array([start, time.monotonic(), len(rows), head]))

    return call


if __name__ == "__main__":
    log = os.open(sys.argv.pop(1), os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    native.use_variant(sys.argv.pop(1))
    native.run_blocks = _logged(native.run_blocks, log, head=False)
    native.linear = _logged(native.linear, log, head=True)
    runpy.run_module("paceline_cli.child", run_name="__main__")
