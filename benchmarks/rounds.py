"""Where the time of a round goes, between the first token and the last as the client sees them."""

import asyncio
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import click
import numpy as np
from numpy.typing import NDArray

from benchmarks import workloads
from benchmarks.processes import services
from benchmarks.tables import header, row
from benchmarks.traced import read_calls
from paceline_cli.client.timing import Timing, time_request
from paceline_cli.commands.up import DEFAULT_DRAFT, DEFAULT_TARGET
from paceline_engine.kernels import native

_PREFILL_ROWS = 12  # a draft's pass of more rows for each request is reading the prompt
_COLUMNS = ("Tokens", "Rows", "Draft steps", "Round, ms", "Target", "Drafting", "Draft's prefill", "Outside")


def between(log: Path, start: float, end: float) -> NDArray[np.void]:
    calls = read_calls(log)
    calls = calls[(calls["end"] > start) & (calls["start"] < end)]
    calls["start"], calls["end"] = calls["start"].clip(min=start), calls["end"].clip(max=end)
    return calls


def profile(
    target: NDArray[np.void], draft: NDArray[np.void], tokens: int, seconds: float, at_once: int
) -> list[float]:
    """A request's figures, in the order of the columns. The two models share cores, and so take turns."""
    heads, reading = target[target["head"] == 1], draft["rows"] > _PREFILL_ROWS * at_once
    shares = [
        (each["end"] - each["start"]).sum() / seconds for each in (target, draft[~reading], draft[reading])
    ]
    for_a_round = np.array([tokens, heads["rows"].sum(), draft["head"].sum(), seconds * 1e3]) / len(heads)
    return [*for_a_round, *shares, 1 - sum(shares)]


async def measure(
    workload: workloads.Workload, logs: Path, target: str, variant: str, at_once: int
) -> dict[str, list[list[float]]]:
    def traced(log: str) -> list[str]:
        return [sys.executable, "-m", "benchmarks.traced", str(logs / log), variant]

    profiles = defaultdict(list)
    async with services() as fleet:
        proposer = fleet.start(
            "proposer", DEFAULT_DRAFT, "--no-enable-prefix-caching", program=traced("draft")
        )
        verifier = fleet.verifier(
            "target", target, [proposer], f"--tokenizer={DEFAULT_TARGET}", program=traced("target")
        )
        stub = await fleet.gateway([verifier])

        async def ask(batch: list[tuple[str, str]], max_tokens: int) -> list[Timing]:
            requests = (workloads.request("target", prompt, max_tokens=max_tokens) for _, prompt in batch)
            return await asyncio.gather(*(time_request(stub, each) for each in requests))

        turns = workloads.in_turns(workload.prompts)
        if at_once > len(turns):
            raise click.UsageError(f"--at-once needs {at_once} prompts, and there are {len(turns)}")
        for first in range(0, len(turns) - at_once + 1, at_once):
            batch = turns[first : first + at_once]
            if at_once > 1:  # so that no request's prefill falls among the others' rounds
                await ask(batch, 1)
            sent = time.monotonic()
            timings = await ask(batch, workload.max_tokens)
            start = sent + min(each.first_token_seconds for each in timings)
            end = sent + max(each.total_seconds for each in timings)
            if tokens := sum(each.decoded_tokens for each in timings):
                calls = (between(logs / log, start, end) for log in ("target", "draft"))
                task = batch[0][0] if at_once == 1 else f"{at_once} at once"
                profiles[task].append(profile(*calls, tokens, end - start, at_once))
    return profiles


@click.command(help=__doc__)
@workloads.options(per_task=2)
@click.option("--target", default=DEFAULT_TARGET, help="The default target, or a GGUF file of it.")
@click.option("--variant", type=click.Choice(native.variants()), default=native.variants()[0])
@click.option("--at-once", type=click.IntRange(1), default=1, help="Requests that run together.")
def main(workload: workloads.Workload, **options: Any) -> None:
    with tempfile.TemporaryDirectory() as logs:
        profiles = asyncio.run(measure(workload, Path(logs), **options))
    means = {task: np.mean(each, axis=0) for task, each in profiles.items()}
    means["Mean"] = np.mean(list(means.values()), axis=0)
    print(
        "For each round: what it yields and takes, and the shares of its time in and outside model kernels."
    )
    header("Task", *_COLUMNS)
    for task, figures in means.items():
        row(task, *map(format, figures, (".2f", ".1f", ".1f", ".0f", ".1%", ".1%", ".1%", ".1%")))


if __name__ == "__main__":
    main()
