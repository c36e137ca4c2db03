"""Speed here against another checkout of Paceline, such as a release, with its kernels built."""

import asyncio
import time
from operator import eq
from pathlib import Path
from typing import Any

import click
import numpy as np
from scipy import stats

from benchmarks import workloads
from benchmarks.processes import program_in, program_with, services
from benchmarks.tables import header, row
from paceline_cli.client.timing import summarize, time_request
from paceline_cli.commands.up import DEFAULT_DRAFT, DEFAULT_TARGET

_SIDES = ("here", "other")
# How many requests run at once, and their options.
MODES: dict[str, tuple[int, dict[str, Any]]] = {
    "plain": (1, {"enabled": False}),
    "greedy": (1, {}),
    "sampled": (1, {"temperature": 0.7}),
    "four": (4, {}),
    "sixteen": (16, {}),
    "prefill": (1, {"enabled": False, "max_tokens": 1}),
}


async def speed(stub: Any, side: str, prompts: list[str], **options: Any) -> tuple[float, list[Any]]:
    """Tokens a second, and the tokens. One request is timed from its first token, and several end to end.

    With one token asked for, it is the prompt's characters a second.
    """
    start = time.perf_counter()
    timings = await asyncio.gather(
        *(time_request(stub, workloads.request(side, each, **options)) for each in prompts)
    )
    tokens = [each.token_ids for each in timings]
    if options["max_tokens"] == 1:
        return len(prompts[0]) / timings[0].first_token_seconds, tokens
    if len(prompts) > 1:
        return sum(map(len, tokens)) / (time.perf_counter() - start), tokens
    return summarize(timings).decode_tokens_per_second or float("nan"), tokens


async def measure(
    other: Path,
    workload: workloads.Workload,
    modes: tuple[str, ...],
    repeats: int,
    pin: bool,
    quantization: str,
    variant: str | None,
) -> None:
    prompts = [prompt for _, prompt in workloads.in_turns(workload.prompts)]
    async with services() as fleet:
        verifiers = []
        for side, program in zip(_SIDES, (program_with(variant), program_in(other, variant)), strict=True):
            # With no prefix cache, the draft reads each prompt anew in every repeat.
            flag, cores = "--no-enable-prefix-caching", ([0], [1]) if pin else ((), ())
            proposer = fleet.start("proposer", DEFAULT_DRAFT, flag, program=program, cpus=cores[1])
            weights = f"--quantization={quantization}"
            verifiers.append(
                fleet.verifier(side, DEFAULT_TARGET, [proposer], weights, program=program, cpus=cores[0])
            )
            stub = await fleet.gateway(
                verifiers
            )  # one side at a time, as each times its steps when it starts
        for side in _SIDES:  # fills the target's prefix cache, and lets each side learn its costs
            await speed(stub, side, prompts if modes != ("prefill",) else prompts[:1], max_tokens=8)

        header("Mode", "Pairs", "Here", "Other", "Ratio (95% interval)", "Same tokens")
        for mode in modes:
            count, options = MODES[mode]
            pairs, same = [], []
            for turn in range(repeats * len(prompts)):
                batch = [prompts[(turn + index) % len(prompts)] for index in range(count)]
                found, asked = {}, {"max_tokens": workload.max_tokens} | options
                if mode == "prefill":
                    asked["salt"] = str(turn)  # so that nothing is cached
                for side in _SIDES[:: 1 if (turn + turn // len(prompts)) % 2 else -1]:
                    found[side] = await speed(stub, side, batch, **asked)
                same += map(eq, found["here"][1], found["other"][1])  # the checkouts may round differently
                pairs.append([found[side][0] for side in _SIDES])
            logs = np.log([pair for pair in pairs if np.isfinite(pair).all()])
            ratios = logs[:, 0] - logs[:, 1]
            low, high = np.exp(stats.ttest_1samp(ratios, 0).confidence_interval())
            speeds = (f"{each:.1f}" for each in np.exp(logs.mean(axis=0)))
            ratio = f"{np.exp(ratios.mean()):.3f} ({low:.3f} to {high:.3f})"
            row(mode, len(ratios), *speeds, ratio, f"{sum(same)} of {len(same)}")


@click.command(help=__doc__)
@click.argument("other", type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path))
@workloads.options(per_task=2)
@click.option("--mode", "modes", type=click.Choice(list(MODES)), multiple=True, default=list(MODES))
@click.option("--repeats", type=click.IntRange(1), default=3, show_default=True)
@click.option("--pin", is_flag=True, help="Give the verifier and the proposer one core each.")
@click.option("--quantization", default="none", show_default=True, help="That of both targets.")
@click.option("--variant", help="The instruction set of both sides' kernels, such as avx2.")
def main(workload: workloads.Workload, other: Path, **options: Any) -> None:
    asyncio.run(measure(other, workload, **options))


if __name__ == "__main__":
    main()
