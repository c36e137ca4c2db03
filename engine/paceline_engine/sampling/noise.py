"""The Gumbel noise that couples a draft's sampling with its target's.

It is a fixed function of (key, position, token id). Changing it changes every seeded output, and costs a
proposer of another release its acceptance, so golden vectors pin it. The native kernels and the CUDA
backend compute the same.
"""

import hashlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

_MASK = 2**64 - 1


def noise_key(seed: int, choice: int, prompt: Sequence[int] | NDArray[np.uint64]) -> int:
    """Includes the prompt, so that one seed does not give different prompts the same luck."""
    data = np.array([seed & _MASK, choice], "<u8").tobytes() + np.asarray(prompt, "<u8").tobytes()
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little")


def noise_stream(key: int, position: int) -> int:
    """The 64 bits that all of one position's noise comes from, by SplitMix64."""
    stream = (key + (position + 1) * 0x9E3779B97F4A7C15) & _MASK
    stream = ((stream ^ stream >> 30) * 0xBF58476D1CE4E5B9) & _MASK
    stream = ((stream ^ stream >> 27) * 0x94D049BB133111EB) & _MASK
    return stream ^ stream >> 31


def gumbel(key: int, position: int, size: int) -> NDArray[np.float64]:
    """The noise for token ids 0 to size - 1, when sampling the token at `position`."""
    return gumbel_of(key, position, np.arange(size, dtype=np.uint32))


def gumbel_of(key: int, position: int, tokens: NDArray[np.uint32]) -> NDArray[np.float64]:
    """The same for these token ids alone."""
    high, low = divmod(noise_stream(key, position), 2**32)
    bits = _scramble(_scramble(tokens + np.uint32(low)) ^ np.uint32(high))
    # Strictly inside (0, 1). Floats are densest near 0, so that end gives the rare, large noise.
    uniform = np.minimum((bits >> 1 | 1).astype(np.float32).astype(np.float64) * 2.0**-31, 1 - 2.0**-24)
    noise: NDArray[np.float64] = -np.log(-np.log1p(-uniform))
    return noise


def _scramble(bits: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """MurmurHash3's finaliser."""
    bits = (bits ^ bits >> 16) * np.uint32(0x85EBCA6B)
    bits = (bits ^ bits >> 13) * np.uint32(0xC2B2AE35)
    return (bits ^ bits >> 16).astype(np.uint32)
