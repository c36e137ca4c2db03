"""Speed-up over plain decoding in each scenario, from recorded traces and given step costs.

It runs the real scheduler, drafting policy and proposer on a virtual clock, so a result repeats exactly.
"""

import ast
import logging
import statistics
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import click

from benchmarks.simulator.replay import simulate
from benchmarks.simulator.scenarios import SCENARIOS, Machine, Scenario
from benchmarks.simulator.traces import BUILT_IN, Trace, read_traces
from benchmarks.tables import header, row
from paceline_engine.cost import StepCost

_POLICY = "paceline_verifier.speculation.policy"


def speed(scenario: Scenario, traces: list[Trace], seeds: int, change: str = "") -> float:
    with ExitStack() as patches:
        for assignment in change.split():
            name, _, value = assignment.partition("=")
            try:
                patches.enter_context(
                    patch(name if "." in name else f"{_POLICY}.{name}", ast.literal_eval(value))
                )
            except (AttributeError, ImportError, SyntaxError, ValueError) as error:
                raise click.BadParameter(f"{assignment}: {error}", param_hint="--try") from error
        return statistics.fmean(
            simulate(scenario, traces, seed=seed).tokens_per_second for seed in range(seeds)
        )


@click.command(help=__doc__)
@click.option(
    "--traces", "path", type=click.Path(exists=True, dir_okay=False, path_type=Path), default=BUILT_IN
)
@click.option("--scenario", "names", type=click.Choice(list(SCENARIOS)), multiple=True, help="Default: all.")
@click.option(
    "--try",
    "changes",
    multiple=True,
    metavar="NAME=VALUE",
    help="Also run with a constant changed: one of policy.py, or any other by its dotted path.",
)
@click.option(
    "--costs",
    type=click.FloatRange(0, min_open=True),
    nargs=4,
    metavar="MS MS MS MS",
    help="Replaces each scenario's machine: the target's one-row step and further row, then the draft's.",
)
@click.option("--seeds", type=click.IntRange(1), default=1, show_default=True, help="Of the steps' jitter.")
def main(
    path: Path, names: tuple[str, ...], changes: tuple[str, ...], costs: tuple[float, ...] | None, seeds: int
) -> None:
    logging.disable(logging.WARNING)
    traces = read_traces(path)
    header("Scenario", "Speed-up", *changes)
    for name in names or SCENARIOS:
        scenario = SCENARIOS[name]
        if costs:
            target, draft = (
                StepCost(floor / 1000, per_row / 1000) for floor, per_row in (costs[:2], costs[2:])
            )
            scenario = replace(scenario, machine=Machine(target, draft))
        plain, usual = (
            simulate(scenario, traces, speculate=False).tokens_per_second,
            speed(scenario, traces, seeds),
        )
        tried = (f"{speed(scenario, traces, seeds, change) / usual - 1:+.1%}" for change in changes)
        row(name, f"{usual / plain:.3f}", *tried)


if __name__ == "__main__":
    main()
