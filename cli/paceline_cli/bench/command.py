"""The flags and the progress of `paceline bench`."""

import asyncio
import json
import math
from dataclasses import asdict, dataclass, replace
from itertools import cycle, islice

import click

from paceline_cli.bench import report
from paceline_cli.bench.comparison import Batch, Comparison, build_requests, compare
from paceline_cli.bench.prompts import PROMPTS
from paceline_cli.connection import address_option, connect, find_model, model_option
from paceline_cli.options import option
from paceline_cli.timing import summarize
from paceline_services.logs import printable

_COUNT = click.IntRange(1, 1_000_000)


@dataclass(frozen=True)
class Workload:
    model: str
    num_prompts: int
    concurrency: int
    max_tokens: int
    temperature: float


@click.command()
@address_option
@model_option
@option(
    "--num-prompts",
    type=_COUNT,
    help=f"How many to run; else the {len(PROMPTS)} built in, repeated to fill each batch.",
)
@option("--concurrency", type=_COUNT, default=1, show_default=True, help="Requests sent at the same time.")
@option("--max-tokens", type=_COUNT, default=128, show_default=True, help="The most tokens in one answer.")
@option("--temperature", type=float, default=0.0, show_default=True, help="0 is greedy.")
@option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
def bench(
    address: str,
    model: str,
    num_prompts: int | None,
    concurrency: int,
    max_tokens: int,
    temperature: float,
    as_json: bool,
) -> None:
    """Compare speculation on with off, on a running stack."""
    num_prompts = num_prompts or math.ceil(len(PROMPTS) / concurrency) * concurrency
    if num_prompts < concurrency:
        raise click.UsageError(f"--concurrency {concurrency} needs --num-prompts of at least {concurrency}")
    workload, result = asyncio.run(
        _measure(address, Workload(model, num_prompts, concurrency, max_tokens, temperature))
    )
    if as_json:
        click.echo(json.dumps(asdict(workload) | asdict(result), indent=2))
        return
    click.echo(
        f"\n{printable(workload.model)}: {num_prompts} prompts, {concurrency} at a time, "
        f"up to {max_tokens} tokens, temperature {temperature:g}"
    )
    report.show(result)


async def _measure(address: str, workload: Workload) -> tuple[Workload, Comparison]:
    kinds = list(islice(cycle(PROMPTS), workload.num_prompts))

    def progress(batch: Batch) -> None:
        end = batch.start + len(batch.timings)
        what = kinds[batch.start] if len(batch.timings) == 1 else f"{len(batch.timings)} prompts"
        speed = report.number(summarize(batch.timings).decode_tokens_per_second, "{:.1f}")
        mode = "on" if batch.speculation else "off"
        click.echo(f"[{end}/{len(kinds)}] {what}, speculation {mode}: {speed} tokens/s", err=True)

    async with connect(address) as stub:
        model = await find_model(stub, workload.model)
        prompts = [PROMPTS[kind] for kind in kinds]
        requests = build_requests(
            model, prompts, max_tokens=workload.max_tokens, temperature=workload.temperature
        )
        click.echo("Warming up...", err=True)
        result = await compare(stub, requests, concurrency=workload.concurrency, on_batch=progress)
    return replace(workload, model=model.id), result
