"""CUDA graphs: a step's launches are recorded once for each bucket of rows, and then replayed as one."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

# A step is padded up to the next of these. A longer one keeps the GPU busy without a graph.
_BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, *range(64, 256, 32), *range(256, 513, 64))

Launch = Callable[[], torch.Tensor]


def row_buckets(most_rows: int) -> tuple[int, ...]:
    largest = min(most_rows, _BUCKETS[-1])
    return (*(rows for rows in _BUCKETS if rows < largest), largest)


@contextmanager
def refusing_waits() -> Iterator[None]:
    """An operation that waits for the device raises. In a capture it would fail, and leave a mess behind."""
    with warnings.catch_warnings(action="ignore"):  # torch calls the mode a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


class Graphs:
    """They share their memory, so a replay's result holds only until the next replay of any of them."""

    def __init__(self) -> None:
        self._memory = torch.cuda.graph_pool_handle()

    def capture(self, launch: Launch) -> Launch:
        """Returns a function that replays `launch`, which must have run before, to compile its kernels."""
        graph = torch.cuda.CUDAGraph()
        # A failed capture leaves its own stream current; the outer block restores ours.
        with (
            torch.cuda.stream(torch.cuda.current_stream()),
            torch.cuda.graph(graph, pool=self._memory, capture_error_mode="thread_local"),
        ):
            result = launch()

        def replay() -> torch.Tensor:
            graph.replay()
            return result

        return replay
