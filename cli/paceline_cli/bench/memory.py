"""Watches the memory of a model's verifiers while a benchmark runs."""

import asyncio
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from paceline import AsyncClient
from paceline.v1 import generation_pb2 as pb
from paceline_cli.client.connection import QUERY_TIMEOUT

# `bound_bytes` is what a verifier should need: its weights with this margin, its KV in use, and the runtime.
# It and `within_bound` appear only in the JSON, for scripts that already read them.
_WEIGHT_MARGIN, _RUNTIME_BYTES = 1.2, 600_000_000
_SAMPLE_SECONDS = 1.0


@dataclass(frozen=True, kw_only=True)
class MemoryUse:
    """One verifier's peaks."""

    address: str
    backend: str
    resident_bytes: int
    weight_bytes: int
    kv_bytes: int
    bound_bytes: int
    within_bound: bool


class PeakMemory:
    """Samples the fleet's status for as long as its `async with` block runs."""

    def __init__(self, client: AsyncClient, model: str) -> None:
        self._client = client
        self._model = model
        self._samples: defaultdict[str, list[pb.VerifierStatus]] = defaultdict(list)
        self._stop = asyncio.Event()

    async def __aenter__(self) -> Self:
        self._sampling = asyncio.create_task(self._sample())
        return self

    async def __aexit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self._stop.set()
        if failure:
            self._sampling.cancel()
            await asyncio.gather(self._sampling, return_exceptions=True)
        else:
            await self._sampling

    def peaks(self) -> list[MemoryUse]:
        return [_peak(samples) for _, samples in sorted(self._samples.items())]

    async def _sample(self) -> None:
        stopped = False
        while not stopped:
            with suppress(TimeoutError):
                stopped = await asyncio.wait_for(self._stop.wait(), _SAMPLE_SECONDS)
            for status in (await self._client.status(timeout=QUERY_TIMEOUT)).verifiers:
                if status.ready and self._model in ("", status.model):
                    self._samples[status.address].append(status)


def _peak(samples: list[pb.VerifierStatus]) -> MemoryUse:
    resident = max(sample.resident_memory_bytes for sample in samples)
    kv = max(sample.kv_bytes_used for sample in samples)
    bound = round(_WEIGHT_MARGIN * samples[-1].weight_bytes) + kv + _RUNTIME_BYTES
    return MemoryUse(
        address=samples[-1].address,
        backend=samples[-1].backend,
        resident_bytes=resident,
        weight_bytes=samples[-1].weight_bytes,
        kv_bytes=kv,
        bound_bytes=bound,
        within_bound=resident <= bound,
    )
