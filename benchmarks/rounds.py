"""Where the time of a round goes, between the first token and the last as the client sees them."""

import asyncio
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import click
import numpy as np
from numpy.typing import NDArray

from benchmarks import workloads
from benchmarks.processes import services
from benchmarks.tables import header, row
from benchmarks.traced import read_calls
from paceline_cli.client.timing import time_request
from paceline_cli.commands.up import DEFAULT_DRAFT, DEFAULT_TARGET

_PREFILL_ROWS = 12  # a draft's pass of more rows is reading the prompt
_COLUMNS = ("Tokens", "Rows", "Draft steps", "Round, ms", "Target", "Drafting", "Draft's prefill", "Outside")


def between(log: Path, start: float, end: float) -> NDArray[np.void]:
    calls = read_calls(log)
    calls = calls[(calls["end"] > start) & (calls["start"] < end)]
    calls["start"], calls["end"] = calls["start"].clip(min=start), calls["end"].clip(max=end)
    return calls


def profile(target: NDArray[np.void], draft: NDArray[np.void], tokens: int, seconds: float) -> list[float]:
    """A request's figures, in the order of the columns. The two models share cores, and so take turns."""
    heads, reading = target[target["head"] == 1], draft["rows"] > _PREFILL_ROWS
    shares = [
        (each["end"] - each["start"]).sum() / seconds for each in (target, draft[~reading], draft[reading])
    ]
    for_a_round = np.array([tokens, heads["rows"].sum(), draft["head"].sum(), seconds * 1e3]) / len(heads)
    return [*for_a_round, *shares, 1 - sum(shares)]


async def measure(prompts: dict[str, list[str]], max_tokens: int, logs: Path) -> dict[str, list[list[float]]]:
    def traced(log: str) -> list[str]:
        return [sys.executable, "-m", "benchmarks.traced", str(logs / log)]

    profiles = defaultdict(list)
    async with services() as fleet:
        proposer = fleet.start("proposer", DEFAULT_DRAFT, program=traced("draft"))
        verifier = fleet.verifier("target", DEFAULT_TARGET, [proposer], program=traced("target"))
        stub = await fleet.gateway([verifier])
        for task, prompt in workloads.in_turns(prompts):
            sent = time.monotonic()
            timing = await time_request(stub, workloads.request("target", prompt, max_tokens=max_tokens))
            start, end = sent + timing.first_token_seconds, sent + timing.total_seconds
            if timing.decoded_tokens:
                calls = (between(logs / log, start, end) for log in ("target", "draft"))
                profiles[task].append(profile(*calls, timing.decoded_tokens, end - start))
    return profiles


@click.command(help=__doc__)
@workloads.options(per_task=2)
def main(workload: workloads.Workload) -> None:
    with tempfile.TemporaryDirectory() as logs:
        profiles = asyncio.run(measure(workload.prompts, workload.max_tokens, Path(logs)))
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
