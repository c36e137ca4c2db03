"""Measures this machine's memory bandwidth and peak arithmetic."""

import ctypes
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from paceline_engine.allocation import Arena

_BYTES = 2 << 30  # far larger than any cache
# (streams a thread, prefetch distance). The bandwidth is that of the best.
_PATTERNS = ((1, 0), (1, 2048), (2, 0), (2, 1024), (4, 0), (4, 512), (8, 0))


class Machine:
    def __init__(self, threads: int) -> None:
        with tempfile.TemporaryDirectory() as folder:
            library = Path(folder) / "probe.so"
            source = Path(__file__).with_name("probe.c")
            flags = ["-O3", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC"]
            subprocess.run(["cc", *flags, source, "-o", library], check=True)
            self._probe = ctypes.CDLL(str(library))
        self._probe.read_memory.argtypes = [ctypes.c_size_t] * 4
        self._products = self._probe.multiply_add, self._probe.multiply_add_bf16
        for product in self._products:
            product.argtypes = [ctypes.c_size_t, ctypes.c_float, ctypes.POINTER(ctypes.c_float)]
            product.restype = ctypes.c_double
        self._threads = threads
        self._pool = ThreadPoolExecutor(threads)
        self._data = Arena().take(_BYTES).random_()
        self._pattern = max(_PATTERNS, key=lambda pattern: sorted(self._read(*pattern) for _ in range(5))[2])

    def bandwidth(self) -> float:
        """Bytes a second."""
        return self._read(*self._pattern)

    def arithmetic(self) -> float:
        """Operations a second, in fp32 or in bf16, whichever is faster."""
        return max(map(self._arithmetic, self._products))

    def _arithmetic(self, product: Callable[..., float]) -> float:
        return self._rate(lambda _: product(10_000_000, 0.5, ctypes.c_float()))

    def _read(self, streams: int, ahead: int) -> float:
        share = _BYTES // self._threads // 4096 * 4096

        def read(thread: int) -> float:
            self._probe.read_memory(self._data.data_ptr() + thread * share, share, streams, ahead)
            return share

        return self._rate(read)

    def _rate(self, work: Callable[[int], float]) -> float:
        start = time.perf_counter()
        return sum(self._pool.map(work, range(self._threads))) / (time.perf_counter() - start)
