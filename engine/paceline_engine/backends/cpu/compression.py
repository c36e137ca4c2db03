"""Whether bf16 weights run faster in 12 bits. That trades arithmetic for memory traffic, so it is timed."""

from time import perf_counter

import numpy as np

from paceline_engine.allocation import Arena
from paceline_engine.backends.cpu.panels.base import CHUNK, PANEL, take_panels
from paceline_engine.kernels import native

_OUTPUTS, _INPUTS = 65536, 2048  # 268 MB in bf16, so that the caches hold little of it
# On a busy machine each pair of timings is a coin toss. Then the smaller form is taken, 98 times in 100.
_PAIRS, _WINS_FOR_PLAIN = 15, 12
_LEAST_WEIGHTS = 4 * _OUTPUTS * _INPUTS  # a smaller model is not worth the probe's time and memory


def compression_pays(weights: int, threads: int, *, narrow_inputs: bool) -> bool:
    """For a model of so many weights, at the rows of a usual speculative step."""
    if weights < _LEAST_WEIGHTS:
        return False
    native.set_threads(threads)
    data = take_panels(Arena(), _OUTPUTS, 2 * _INPUTS).fill_(0x3C).numpy()
    starts = np.zeros(_OUTPUTS // PANEL * _INPUTS // CHUNK + 1, np.int32)
    exceptions = np.full(16, 0x3C, np.uint8), starts, np.zeros(1, np.uint32)
    fewer = data.ravel()[: data.size * 3 // 4].reshape(len(data), -1)
    matrices = (
        native.matrix(data, "bfloat16", _OUTPUTS, _INPUTS, None, narrow_inputs=narrow_inputs),
        native.matrix(
            fewer, "bf12", _OUTPUTS, _INPUTS, None, narrow_inputs=narrow_inputs, exceptions=exceptions
        ),
    )
    x, out = (np.ones((native.TILE_ROWS, size), np.float32) for size in (_INPUTS, _OUTPUTS))

    def seconds(matrix: "native.Matrix") -> float:
        start = perf_counter()
        native.linear(matrix, x, out)
        return perf_counter() - start

    pairs = [[*map(seconds, matrices)] for _ in range(_PAIRS)]
    return sum(plain < compressed for plain, compressed in pairs) < _WINS_FOR_PLAIN
