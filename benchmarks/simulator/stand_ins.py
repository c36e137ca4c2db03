"""What the simulator replaces: the models, and the connection between a verifier and a proposer."""

import asyncio
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from paceline_engine.batch import Span
from paceline_engine.cache.pages import Moves
from paceline_engine.cache.pool import NO_SIDE_POOLS
from paceline_engine.cost import StepCost
from paceline_engine.sampling.samples import SampleRequest

# The best tokens for (a request's number, a position, how much of the context's start was not read).
Oracle = Callable[[int, int, int], list[tuple[int, float]]]

_JITTER = 0.05  # of a step's time, as a standard deviation
_STALL_CHANCE, _STALL_FACTOR = 0.005, 4


@dataclass(frozen=True)
class _Replayed:
    """Stands for `Samples`. Off the answer's path a draft guesses as it did on it, and is never accepted."""

    oracle: Oracle
    request: SampleRequest
    skipped: int

    def top(self, row: int) -> list[tuple[int, float]]:
        position = self.request.length + len(self.request.paths[row])
        return self.oracle(self.request.sampling.key, position, self.skipped)


class ReplayedModel:
    """Stands for `Runner`. Its steps take what `cost` says, with seeded noise."""

    vocabulary_size = max_model_len = 1 << 20
    pool = SimpleNamespace(pages=1 << 13, side=NO_SIDE_POOLS)
    backend = SimpleNamespace(threads=1, gpu="")

    def __init__(self, oracle: Oracle, cost: StepCost, processor: asyncio.Lock, seed: int) -> None:
        self._oracle, self._cost, self._processor = oracle, cost, processor
        self._dice = random.Random(seed)

    def step(self, spans: Sequence[Span], requests: Sequence[SampleRequest], moves: Moves) -> list[_Replayed]:
        moves.clear()
        noise = (
            _STALL_FACTOR if self._dice.random() < _STALL_CHANCE else self._dice.lognormvariate(0, _JITTER)
        )
        seconds = self._cost.seconds_of(spans)
        # A long step averages the noise out.
        asyncio.get_running_loop().charge(self._processor, seconds + (noise - 1) * self._cost.floor)
        return [
            _Replayed(self._oracle, request, request.length - span.trunk)
            for span, request in zip(spans, requests, strict=True)
        ]


class Pipe:
    """One end of a two-way gRPC stream."""

    def __init__(self, delay: float, other: "Pipe | None" = None) -> None:
        self._delay = delay
        self._inbox: asyncio.Queue[tuple[float, Any]] = asyncio.Queue()
        self.other = other or Pipe(delay, self)

    async def write(self, message: Any) -> None:
        self.other._inbox.put_nowait((asyncio.get_running_loop().time() + self._delay, message))

    async def read(self) -> Any:
        arrival, message = await self._inbox.get()
        return await asyncio.sleep(arrival - asyncio.get_running_loop().time(), message)

    def peer(self) -> str:
        return "the simulated verifier"

    def cancel(self) -> None:
        """The simulation ends both sides together."""
