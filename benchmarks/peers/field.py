"""The peers, and the settings among which each one's best is sought."""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks.peers.entrant import Library, Setting

# PACE pins a transformers that Paceline cannot use, so the Makefile installs it apart.
PACE_FOLDER = Path(__file__).parents[2] / ".tools" / "pace"
# llama.cpp compiled without AVX-512, which it cannot turn off at run time.
LLAMA_AVX2_FOLDER = PACE_FOLDER.with_name("llama-avx2")

# On a CPU a step's cost rises with every few rows, so the best lengths are far below the libraries' defaults.
_LLAMA_SETTINGS = (
    *(Setting("lookup", length, match=3) for length in (1, 3, 5)),
    *(Setting("draft", length) for length in (2, 3, 4)),
    *(Setting("draft", length, confidence) for length, confidence in ((3, 0.4), (7, 0.6))),
)
_TRANSFORMERS_SETTINGS = (
    *(Setting("lookup", length, match=3) for length in (1, 3)),
    Setting("draft", 1),
    Setting("draft", 20, 0.4),  # its default
)


@dataclass(frozen=True)
class Contender:
    name: str
    variants: dict[str, Callable[[], Library]]  # the ways to load it
    settings: tuple[Setting, ...]


def contender(
    name: str, target: str, draft: str, end: int, threads: int, folder: Path, avx2: bool
) -> Contender:
    if name == "transformers":
        dtypes = ("bfloat16", "float16")
        variants = {dtype: partial(_transformers, target, draft, threads, dtype) for dtype in dtypes}
        return Contender(name, variants, _TRANSFORMERS_SETTINGS)
    if name == "PACE":
        variants = {cache: partial(_pace, target, threads, cache) for cache in ("slab_pool", "paged", "bmc")}
        return Contender(name, variants, ())
    from benchmarks.peers.gguf_files import gguf_file

    files = gguf_file(target, name.removeprefix("llama.cpp "), folder), gguf_file(draft, "Q8_0", folder)
    variants = {
        f"{'AVX2, ' * avx2}flash attention {'on' if flash else 'off'}": partial(
            _llama, *files, end, threads, flash, avx2
        )
        for flash in (False, True)
    }
    return Contender(name, variants, _LLAMA_SETTINGS)


# These run in a peer's process, which must import its own library alone.
def _llama(target: Path, draft: Path, end: int, threads: int, flash: bool, avx2: bool) -> Library:
    if avx2:
        sys.path.insert(0, str(LLAMA_AVX2_FOLDER))
    from benchmarks.peers.llama import LlamaCpp

    return LlamaCpp(target, draft, end, threads, flash)


def _transformers(target: str, draft: str, threads: int, dtype: str) -> Library:
    from benchmarks.peers.hugging_face import Transformers

    return Transformers(target, draft, threads, dtype)


def _pace(target: str, threads: int, cache: str) -> Library:
    sys.path.insert(0, str(PACE_FOLDER))
    os.environ.setdefault("PACE_LOG_LEVEL", "error")
    from benchmarks.peers.pace import Pace

    return Pace(target, threads, cache)
