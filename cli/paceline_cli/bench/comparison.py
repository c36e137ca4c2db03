"""Measures speculation on against off on a running stack."""

import asyncio
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from paceline.v1 import generation_pb2 as pb
from paceline_cli.bench.memory import MemoryUse, PeakMemory
from paceline_cli.connection import prompt_request
from paceline_cli.timing import Summary, Timing, ratio, summarize, time_request

if TYPE_CHECKING:
    from paceline.v1.generation_pb2_grpc import GenerationServiceAsyncStub

_WARM_UP_TOKENS = 16


@dataclass(frozen=True, kw_only=True)
class Batch:
    """Requests that were sent at the same time."""

    # The index of its first request.
    start: int
    speculation: bool
    timings: list[Timing]
    seconds: float


@dataclass(frozen=True, kw_only=True)
class Comparison:
    on: Summary
    off: Summary
    decode_speedup: float | None
    end_to_end_speedup: float | None
    # All requests together, prefill included.
    on_throughput_tokens_per_second: float | None
    off_throughput_tokens_per_second: float | None
    outputs_identical: bool
    # The indices of the requests whose tokens differed.
    differing: list[int]
    memory: list[MemoryUse]


def build_requests(
    model: pb.Model, prompts: Sequence[str], *, max_tokens: int, temperature: float
) -> list[pb.GenerateStreamRequest]:
    """Each request has its own seed, so that on and off must give the same tokens at any temperature."""
    requests = [prompt_request(model, prompt) for prompt in prompts]
    for seed, request in enumerate(requests):
        request.sampling.CopyFrom(
            pb.SamplingOptions(max_tokens=max_tokens, temperature=temperature, seed=seed)
        )
    return requests


async def compare(
    stub: "GenerationServiceAsyncStub",
    requests: Sequence[pb.GenerateStreamRequest],
    *,
    concurrency: int = 1,
    on_batch: Callable[[Batch], None] | None = None,
) -> Comparison:
    """After a warm-up, run each batch in both modes back to back.

    The order alternates, so that drift in the machine's speed favours neither mode.
    """
    warm_up = pb.GenerateStreamRequest(model=requests[0].model, prompt="Here are the numbers: 1, 2, 3,")
    warm_up.sampling.CopyFrom(pb.SamplingOptions(max_tokens=_WARM_UP_TOKENS, temperature=0))
    for speculation in (False, True):
        await _run_batch(stub, [warm_up] * concurrency, 0, speculation)

    batches = []
    async with PeakMemory(stub, requests[0].model) as memory:
        for turn, start in enumerate(range(0, len(requests), concurrency)):
            for speculation in (False, True) if turn % 2 else (True, False):
                batches.append(
                    await _run_batch(stub, requests[start : start + concurrency], start, speculation)
                )
                if on_batch:
                    on_batch(batches[-1])
    return compare_batches(batches, memory.peaks())


def compare_batches(batches: Sequence[Batch], memory: list[MemoryUse]) -> Comparison:
    def mode(speculation: bool) -> tuple[list[Timing], Summary, float | None]:
        own = [batch for batch in batches if batch.speculation == speculation]
        timings = [timing for batch in own for timing in batch.timings]
        summary = summarize(timings)
        return timings, summary, ratio(summary.completion_tokens, sum(batch.seconds for batch in own))

    on_timings, on, on_throughput = mode(True)
    off_timings, off, off_throughput = mode(False)
    pairs = enumerate(zip(on_timings, off_timings, strict=True))
    differing = [index for index, (one, other) in pairs if one.token_ids != other.token_ids]
    return Comparison(
        on=on,
        off=off,
        decode_speedup=ratio(on.decode_tokens_per_second, off.decode_tokens_per_second),
        end_to_end_speedup=ratio(off.mean_end_to_end_seconds, on.mean_end_to_end_seconds),
        on_throughput_tokens_per_second=on_throughput,
        off_throughput_tokens_per_second=off_throughput,
        outputs_identical=not differing,
        differing=differing,
        memory=memory,
    )


async def _run_batch(
    stub: "GenerationServiceAsyncStub",
    requests: Sequence[pb.GenerateStreamRequest],
    start: int,
    speculation: bool,
) -> Batch:
    async def run(template: pb.GenerateStreamRequest) -> Timing:
        request = pb.GenerateStreamRequest()
        request.CopyFrom(template)
        request.speculation.enabled = speculation
        request.cache_salt = uuid.uuid4().hex  # or the second mode would find the first one's prompt cached
        return await time_request(stub, request)

    began = time.perf_counter()
    timings = await asyncio.gather(*map(run, requests))
    return Batch(start=start, speculation=speculation, timings=timings, seconds=time.perf_counter() - began)
