"""Decode speed-up at concurrency 1 for each task, and what each part of speculation contributes."""

import asyncio
import statistics
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import click

from benchmarks import workloads
from benchmarks.processes import services
from benchmarks.tables import header, row
from paceline_cli.client.timing import Timing, summarize, time_request
from paceline_cli.commands.up import DEFAULT_DRAFT, DEFAULT_TARGET

_SECOND_DRAFT = "HuggingFaceTB/SmolLM2-360M-Instruct"
_THE_DRAFT = "the draft"  # in a mode's options, stands for --draft


@dataclass(frozen=True)
class Pair:
    target: str = DEFAULT_TARGET
    draft: str = DEFAULT_DRAFT
    flags: tuple[str, ...] = ()  # of every verifier
    template_kwargs: str = ""  # of every request


@dataclass(frozen=True)
class Mode:
    flags: tuple[str, ...] = ()  # a mode with flags has a verifier of its own
    options: dict[str, Any] = field(default_factory=dict)  # of the request

    def options_for(self, draft: str) -> dict[str, Any]:
        return self.options | ({"drafts": [draft]} if self.options.get("drafts") == [_THE_DRAFT] else {})


MODES = {
    "off": Mode(options={"enabled": False}),
    "greedy": Mode(),
    "sampled": Mode(options={"temperature": 0.7}),
    "no-lookup": Mode(options={"drafts": [_THE_DRAFT]}),
    "lookup-only": Mode(options={"drafts": ["lookup"]}),
    "chains": Mode(("--speculative-width=1",)),
    "fixed-chain": Mode(
        (
            "--speculative-width=1",
            "--speculation-budget=fixed",
            "--num-speculative-tokens=4",
            "--no-prompt-lookup",
        )
    ),
    "rejection": Mode(("--acceptance=rejection",), {"temperature": 0.7, "seed": None}),
    "two-drafts": Mode((f"--draft={_SECOND_DRAFT}",)),
}


async def measure(
    prompts: dict[str, list[str]], names: list[str], max_tokens: int, pair: Pair
) -> dict[str, dict[str, list[Timing]]]:
    served = {name: name if MODES[name].flags else "default" for name in names}
    timings: dict[str, dict[str, list[Timing]]] = defaultdict(lambda: defaultdict(list))
    async with services() as fleet:
        # With no prefix cache, the draft reads each prompt anew in every mode, at the decoding's expense.
        drafts = [pair.draft, *([_SECOND_DRAFT] if "two-drafts" in names else [])]
        proposer = fleet.start("proposer", *drafts, "--no-enable-prefix-caching")
        flags = {model: MODES[name].flags for name, model in served.items()}
        stub = await fleet.gateway(
            [
                fleet.verifier(model, pair.target, [proposer], f"--draft={pair.draft}", *pair.flags, *own)
                for model, own in flags.items()
            ]
        )
        turns = workloads.in_turns(prompts)
        for turn, (task, prompt) in enumerate(turns):
            shift = turn % len(names)
            for name in names[shift:] + names[:shift]:
                request = workloads.request(
                    served[name], prompt, max_tokens=max_tokens, **MODES[name].options_for(pair.draft)
                )
                request.chat.chat_template_kwargs = pair.template_kwargs
                timings[task][name].append(await time_request(stub, request))
            latest = {name: each[-1] for name, each in timings[task].items()}
            speeds = ", ".join(
                f"{name} {summarize([latest[name]]).decode_tokens_per_second or 0:.1f}" for name in names
            )
            click.echo(
                f"[{turn + 1}/{len(turns)}] {task}, {len(latest['off'].token_ids)} tokens; {speeds}",
                err=True,
            )
            for name in names:
                if (
                    "temperature" not in MODES[name].options
                    and latest[name].token_ids != latest["off"].token_ids
                ):
                    raise click.ClickException(f"the output with {name} differs from plain decoding")
    return timings


@click.command(help=__doc__)
@workloads.options(per_task=3)
@click.option(
    "--mode", "modes", type=click.Choice(list(MODES)[1:]), multiple=True, default=["greedy", "sampled"]
)
@click.option("--target", default=DEFAULT_TARGET, show_default=True)
@click.option("--draft", default=DEFAULT_DRAFT, show_default=True)
@click.option(
    "--verifier-flag",
    "flags",
    multiple=True,
    help="For every verifier, as in --verifier-flag=--translate-drafts.",
)
@click.option("--no-thinking", is_flag=True, help="Have a reasoning model answer at once.")
def main(
    workload: workloads.Workload,
    modes: tuple[str, ...],
    target: str,
    draft: str,
    flags: tuple[str, ...],
    no_thinking: bool,
) -> None:
    prompts, max_tokens = workload.prompts, workload.max_tokens
    pair = Pair(target, draft, flags, '{"enable_thinking": false}' if no_thinking else "")
    timings = asyncio.run(measure(prompts | {"editing": workloads.EDITS}, ["off", *modes], max_tokens, pair))

    def speed_up(task: str, mode: str) -> float:
        on, off = (summarize(timings[task][name]).decode_tokens_per_second or 0 for name in (mode, "off"))
        return on / off

    print("Decode speed against speculation off, with tokens a round in brackets.")
    header("Task", *modes)
    for task in timings:
        if task == "editing":
            row(
                "Mean of the tasks above",
                *(f"{statistics.fmean(speed_up(each, mode) for each in prompts):.2f}" for mode in modes),
            )
        row(
            task,
            *(
                f"{speed_up(task, mode):.2f} ({summarize(timings[task][mode]).tokens_per_round or 1:.1f})"
                for mode in modes
            ),
        )


if __name__ == "__main__":
    main()
