"""Measures speculation on against off on a running stack."""

import asyncio
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from paceline import AsyncClient, Model, Options
from paceline_cli.bench.memory import MemoryUse, PeakMemory
from paceline_cli.bench.prompts import Messages, Prompt
from paceline_cli.client.timing import Stopwatch, Summary, Timing, ratio, summarize

_WARM_UP_TOKENS = 16


@dataclass(frozen=True, kw_only=True)
class Request:
    prompt: str | Messages
    options: Options
    category: str = ""


@dataclass(frozen=True, kw_only=True)
class Batch:
    """Requests that were sent at the same time."""

    start: int  # the index of its first request
    speculation: bool
    timings: list[Timing]
    seconds: float


@dataclass(frozen=True, kw_only=True)
class Category:
    name: str
    prompts: int
    on: Summary
    off: Summary
    decode_speedup: float | None
    end_to_end_speedup: float | None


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
    differing: list[int]  # the indices of the requests whose tokens differed
    categories: list[Category]  # empty if no prompt has a category
    memory: list[MemoryUse]


def build_requests(
    model: Model, prompts: Sequence[Prompt], *, max_tokens: int, temperature: float
) -> list[Request]:
    """Each request has its own seed, so that on and off must give the same tokens at any temperature."""
    return [
        Request(
            prompt=_as_input(prompt.content, model),
            options=Options(model=model.id, max_tokens=max_tokens, temperature=temperature, seed=seed),
            category=prompt.category,
        )
        for seed, prompt in enumerate(prompts)
    ]


def _as_input(content: str | Messages, model: Model) -> str | Messages:
    """A single user message is sent as a chat if the model has a template, and otherwise as raw text."""
    match content:
        case str(text) if model.has_chat_template:
            return [{"role": "user", "content": text}]
        case [{"role": "user", "content": str(text)}] if not model.has_chat_template:
            return text
    return content


async def compare(
    client: AsyncClient,
    requests: Sequence[Request],
    *,
    concurrency: int = 1,
    on_batch: Callable[[Batch], None] | None = None,
) -> Comparison:
    """After a warm-up, run each batch in both modes back to back.

    The order alternates, so that drift in the machine's speed favours neither mode.
    """
    model = requests[0].options.get("model") or ""
    warm_up = Request(
        prompt="Here are the numbers: 1, 2, 3,",
        options=Options(model=model, max_tokens=_WARM_UP_TOKENS, temperature=0),
    )
    for speculation in (False, True):
        await _run_batch(client, [warm_up] * concurrency, 0, speculation)

    batches = []
    async with PeakMemory(client, model) as memory:
        for turn, start in enumerate(range(0, len(requests), concurrency)):
            for speculation in (False, True) if turn % 2 else (True, False):
                batches.append(
                    await _run_batch(client, requests[start : start + concurrency], start, speculation)
                )
                if on_batch:
                    on_batch(batches[-1])
    return compare_batches(batches, memory.peaks(), [request.category for request in requests])


def compare_batches(
    batches: Sequence[Batch], memory: list[MemoryUse], categories: Sequence[str] = ()
) -> Comparison:
    """`categories` has the name of each request's category."""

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
        categories=_by_category(categories, on_timings, off_timings) if any(categories) else [],
        memory=memory,
    )


def _by_category(
    names: Sequence[str], on_timings: Sequence[Timing], off_timings: Sequence[Timing]
) -> list[Category]:
    members = defaultdict(list)
    for index, name in enumerate(names):
        members[name or "(none)"].append(index)
    categories = []
    for name, indices in members.items():
        on, off = (summarize([timings[index] for index in indices]) for timings in (on_timings, off_timings))
        categories.append(
            Category(
                name=name,
                prompts=len(indices),
                on=on,
                off=off,
                decode_speedup=ratio(on.decode_tokens_per_second, off.decode_tokens_per_second),
                end_to_end_speedup=ratio(off.mean_end_to_end_seconds, on.mean_end_to_end_seconds),
            )
        )
    return categories


async def _run_batch(
    client: AsyncClient, requests: Sequence[Request], start: int, speculation: bool
) -> Batch:
    async def run(request: Request) -> Timing:
        # Without a salt, the second mode would find the first one's prompt cached.
        options = request.options | Options(speculation=speculation, cache_salt=uuid.uuid4().hex)
        watch = Stopwatch()
        async for part in client.stream(request.prompt, **options):
            watch.record(part)
        return watch.timing()

    began = time.perf_counter()
    timings = await asyncio.gather(*map(run, requests))
    return Batch(start=start, speculation=speculation, timings=timings, seconds=time.perf_counter() - began)
