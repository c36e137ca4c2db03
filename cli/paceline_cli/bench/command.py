"""The flags, the progress and the output files of `paceline bench`."""

import asyncio
import json
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

import click
import grpc

from paceline import AsyncClient, Client, Model, PacelineError
from paceline.v1 import generation_pb2 as pb
from paceline_cli.bench import plot, report
from paceline_cli.bench.advice import advise
from paceline_cli.bench.comparison import Batch, Comparison, Request, build_requests, compare
from paceline_cli.bench.prompt_files import read_prompts
from paceline_cli.bench.prompts import PROMPTS, Prompt, select
from paceline_cli.client.connection import (
    QUERY_TIMEOUT,
    Endpoint,
    connect,
    endpoint_options,
    find_model,
    model_option,
)
from paceline_cli.client.timing import summarize
from paceline_cli.failures import Failure
from paceline_cli.flags.options import option
from paceline_services.telemetry.logs import printable

_COUNT = click.IntRange(1, 1_000_000)
_FILE = click.Path(dir_okay=False, path_type=Path)


@dataclass(frozen=True)
class Workload:
    model: str
    prompt_file: str | None
    num_prompts: int
    concurrency: int
    max_tokens: int
    temperature: float

    def __str__(self) -> str:
        return (
            f"{printable(self.model)}: {self.num_prompts} prompts, {self.concurrency} at a time, "
            f"up to {self.max_tokens} tokens, temperature {self.temperature:g}"
        )


@click.command()
@endpoint_options
@model_option
@option(
    "--prompts",
    "source",
    type=_FILE,
    help=f"A JSON list, JSON Lines, ShareGPT, or one prompt a line; else the {len(PROMPTS)} built in.",
)
@option(
    "--num-prompts",
    type=_COUNT,
    help="How many to run, taken from each category in turn; else all, repeated to fill the last batch.",
)
@option("--concurrency", type=_COUNT, default=1, show_default=True, help="Requests sent at the same time.")
@option("--max-tokens", type=_COUNT, default=128, show_default=True, help="The most tokens in one answer.")
@option("--temperature", type=float, default=0.0, show_default=True, help="0 is greedy.")
@option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
@option("--output-json", "json_path", type=_FILE, help="Also write the JSON to this file.")
@option("--plot", "plot_path", type=_FILE, help=f"Draw the result in this file: {', '.join(plot.SUFFIXES)}.")
def bench(
    endpoint: Endpoint,
    model: str,
    source: Path | None,
    num_prompts: int | None,
    concurrency: int,
    max_tokens: int,
    temperature: float,
    as_json: bool,
    json_path: Path | None,
    plot_path: Path | None,
) -> None:
    """Compare speculation on with off, on a running stack, and say what to change if it does not pay."""
    if num_prompts and num_prompts < concurrency:
        raise click.UsageError(f"--concurrency {concurrency} needs --num-prompts of at least {concurrency}")
    _check_outputs(source, json_path, plot_path)
    built_in = [Prompt(content=text, category=task) for task, text in PROMPTS.items()]
    prompts = read_prompts(source) if source else built_in
    prompts = select(prompts, num_prompts or math.ceil(len(prompts) / concurrency) * concurrency)

    with connect(endpoint) as client:
        served = find_model(client, model)
        requests = build_requests(served, prompts, max_tokens=max_tokens, temperature=temperature)
        if source:
            for prompt, request in zip(prompts, requests, strict=True):
                if cause := _refusal(client, served, request):
                    raise Failure(f"{source}, line {prompt.line}: {cause}")
        before = _verifiers(client, served)
        result = asyncio.run(_measure(endpoint, requests, concurrency))
        after = _verifiers(client, served)
    advice = advise(
        result, before, after, prompts=len(prompts), concurrency=concurrency, temperature=temperature
    )

    prompt_file = str(source) if source else None
    workload = Workload(served.id, prompt_file, len(prompts), concurrency, max_tokens, temperature)
    fields = asdict(workload) | asdict(result) | {"advice": [asdict(each) for each in advice]}
    document = json.dumps(fields, indent=2)
    if as_json:
        click.echo(document)
    else:
        click.echo(f"\n{workload}")
        report.show(result)
        report.show_advice(result, advice)
    if json_path:
        with _writing(json_path):
            json_path.write_text(f"{document}\n")
    if plot_path:
        with _writing(plot_path):
            plot.draw(result, str(workload), plot_path)


def _verifiers(client: Client, model: Model) -> list[pb.VerifierStatus]:
    fleet = client.status(timeout=QUERY_TIMEOUT)
    return [each for each in fleet.verifiers if each.ready and model.id in (each.model, *each.aliases)]


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Failure(f"cannot write {path}: {error.strerror}") from error


def _check_outputs(source: Path | None, json_path: Path | None, plot_path: Path | None) -> None:
    """Checks before the run that the output files can be written, without changing them."""
    if plot_path and plot_path.suffix.lower() not in plot.SUFFIXES:
        raise click.UsageError(f"--plot must name a file that ends in one of {', '.join(plot.SUFFIXES)}")
    for path in filter(None, (json_path, plot_path)):
        with _writing(path):
            existed = path.exists()
            path.open("a").close()
            if not existed:
                path.resolve().unlink()
    named = [path.resolve() for path in (source, json_path, plot_path) if path]
    if len(set(named)) < len(named):
        raise click.UsageError("--prompts, --output-json and --plot must name different files")


def _refusal(client: Client, model: Model, request: Request) -> str | None:
    """Why the model cannot take a prompt, which would otherwise end the run halfway."""
    try:
        length = len(client.tokenize(request.prompt, model=model.id, timeout=QUERY_TIMEOUT))
    except PacelineError as error:
        if error.code != grpc.StatusCode.INVALID_ARGUMENT:
            raise
        return error.message
    if length >= model.max_model_len:
        return f"the prompt has {length} tokens, which leaves no room in the context of {model.max_model_len}"
    return None


async def _measure(endpoint: Endpoint, requests: Sequence[Request], concurrency: int) -> Comparison:
    done, seconds = 0, 0.0

    def progress(batch: Batch) -> None:
        nonlocal done, seconds
        count = len(batch.timings)
        done, seconds = done + count, seconds + batch.seconds
        left = round(seconds / done * (2 * len(requests) - done))
        what = (printable(requests[batch.start].category) or "prompt") if count == 1 else f"{count} prompts"
        speed = report.number(summarize(batch.timings).decode_tokens_per_second, "{:.1f}")
        mode = "on" if batch.speculation else "off"
        click.echo(
            f"[{batch.start + count}/{len(requests)}] {what}, speculation {mode}: {speed} tokens/s; "
            f"about {left // 60}:{left % 60:02} left",
            err=True,
        )

    click.echo("Warming up...", err=True)
    async with AsyncClient(
        endpoint.address, api_key=endpoint.api_key, credentials=endpoint.credentials
    ) as client:
        return await compare(client, requests, concurrency=concurrency, on_batch=progress)
