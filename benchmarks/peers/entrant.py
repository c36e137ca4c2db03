"""What the engines in the comparison have in common."""

import asyncio
import multiprocessing
import os
import time
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, Protocol

CONTEXT = 2048  # tokens, for every engine; Spec-Bench's longest prompt fits


@dataclass(frozen=True)
class Setting:
    mode: Literal["plain", "lookup", "draft", "speculation"]
    length: int = 0  # the most tokens guessed in a round
    confidence: float = 0.0  # a draft model stops at a guess with less probability
    match: int = 0  # lookup tries n-grams from this long downwards

    def __str__(self) -> str:
        details = (
            f" {self.length}" * bool(self.length),
            f", p >= {self.confidence}" * bool(self.confidence),
            f", {self.match}-grams" * bool(self.match),
        )
        return self.mode + "".join(details)


PLAIN = Setting("plain")


@dataclass(frozen=True)
class Answer:
    tokens: tuple[int, ...]
    first_tokens: int  # how many came together at the start
    first_seconds: float
    seconds: float

    @property
    def decode_speed(self) -> float | None:
        decoded = len(self.tokens) - self.first_tokens
        return decoded / (self.seconds - self.first_seconds) if decoded else None

    @property
    def prefill_speed(self) -> float:
        """Prompts a second."""
        return 1 / self.first_seconds

    @property
    def end_to_end_speed(self) -> float:
        return len(self.tokens) / self.seconds


class Entrant(Protocol):
    pids: Sequence[int]

    async def answer(self, prompt: list[int], settings: Sequence[Setting], limit: int) -> list[Answer]:
        """A greedy answer of at most `limit` tokens for each setting."""


class Library(Protocol):
    """A peer, as it is called inside its process."""

    def read(self, prompt: list[int]) -> None:
        """Prefills, for every `generate` until the next call."""

    def generate(self, setting: Setting, limit: int, emit: Callable[[list[int]], None]) -> None: ...


class Peer:
    """A library in a process of its own, so that its memory and threads are its own."""

    def __init__(self, pool: ProcessPoolExecutor, pid: int) -> None:
        self._pool, self.pids = pool, [pid]

    async def answer(self, prompt: list[int], settings: Sequence[Setting], limit: int) -> list[Answer]:
        return await asyncio.wrap_future(self._pool.submit(_answer, prompt, settings, limit))


@asynccontextmanager
async def peer(load: Callable[[], Library]) -> AsyncIterator[Peer]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield Peer(pool, await asyncio.wrap_future(pool.submit(_load, load)))


_library: Library  # in a peer's process


def _load(load: Callable[[], Library]) -> int:
    global _library
    _library = load()
    return os.getpid()


def _answer(prompt: list[int], settings: Sequence[Setting], limit: int) -> list[Answer]:
    """The target's prefill is the same under every setting, so it runs once and counts in each."""
    return [_generate(setting, limit, _prefill_seconds(tuple(prompt))) for setting in settings]


@lru_cache(maxsize=1)
def _prefill_seconds(prompt: tuple[int, ...]) -> float:
    start = time.perf_counter()
    _library.read(list(prompt))
    return time.perf_counter() - start


def _generate(setting: Setting, limit: int, prefill: float) -> Answer:
    start = time.perf_counter() - prefill
    parts: list[tuple[list[int], float]] = []
    _library.generate(setting, limit, lambda tokens: parts.append((tokens, time.perf_counter() - start)))
    tokens = tuple(token for part, _ in parts for token in part)
    return Answer(tokens, len(parts[0][0]), parts[0][1], parts[-1][1])
