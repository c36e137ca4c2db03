"""Shows a comparison to a person."""

import textwrap

import click
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from paceline_cli.bench.advice import Advice
from paceline_cli.bench.comparison import Category, Comparison
from paceline_cli.client.timing import ratio
from paceline_services.telemetry.logs import printable


def number(value: float | None, form: str) -> str:
    return "-" if value is None else form.format(value)


def show(result: Comparison) -> None:
    if result.categories:
        Console().print(_category_table(result.categories))
    Console().print(_table(result))
    if result.outputs_identical:
        click.echo("Outputs: identical with speculation on and off.")
    else:
        click.echo(
            f"Outputs: DIFFERENT for prompts {', '.join(str(index + 1) for index in result.differing)}."
        )
    if result.on.acceptance_rate is None:
        click.echo("No drafts were verified, so both columns are plain decoding. See `paceline status`.")
    for use in result.memory:
        click.echo(printable(f"Verifier {use.address}: {use.backend}"))
        click.echo(
            f"  Peak memory: {_gb(use.resident_bytes)} resident, "
            f"with weights of {_gb(use.weight_bytes)} and {_gb(use.kv_bytes)} of KV in use."
        )


def show_advice(result: Comparison, advice: list[Advice]) -> None:
    if not advice:
        return
    if result.decode_speedup is None:
        click.echo("\nDecode speed could not be compared. What to change:")
    else:
        click.echo(
            f"\nSpeculation gains little or nothing here ({result.decode_speedup:.2f}x). What to change:"
        )
    # Flags and models' names stay whole, so that they can be copied.
    wrapper = textwrap.TextWrapper(
        100, initial_indent="- ", subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
    )
    for each in advice:
        click.echo(wrapper.fill(printable(each.text)))


def _table(result: Comparison) -> Table:
    table = Table("Speculation", box=box.SIMPLE_HEAD)
    for heading in ("off", "on", "speed-up"):
        table.add_column(heading, justify="right")

    def row(name: str, form: str, off: float | None, on: float | None, speedup: float | None = None) -> None:
        table.add_row(name, number(off, form), number(on, form), "" if speedup is None else f"{speedup:.2f}x")

    off, on = result.off, result.on
    off_all, on_all = result.off_throughput_tokens_per_second, result.on_throughput_tokens_per_second
    row(
        "Decode, tokens/s a request",
        "{:.1f}",
        off.decode_tokens_per_second,
        on.decode_tokens_per_second,
        result.decode_speedup,
    )
    row("Time to first token, s", "{:.2f}", off.mean_first_token_seconds, on.mean_first_token_seconds)
    row(
        "End to end, s",
        "{:.2f}",
        off.mean_end_to_end_seconds,
        on.mean_end_to_end_seconds,
        result.end_to_end_speedup,
    )
    row("Throughput, tokens/s in all", "{:.1f}", off_all, on_all, ratio(on_all, off_all))
    row("Tokens a round", "{:.2f}", off.tokens_per_round, on.tokens_per_round)
    row("Drafts accepted", "{:.0%}", off.acceptance_rate, on.acceptance_rate)
    return table


def _category_table(categories: list[Category]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, collapse_padding=True)
    table.add_column("Category", overflow="fold")
    for heading in ("prompts", "tokens/s\noff", "tokens/s\non", "speed-up", "tokens\na round", "accepted"):
        table.add_column(heading, justify="right", no_wrap=True)
    for each in categories:
        table.add_row(
            Text(printable(each.name)),
            str(each.prompts),
            number(each.off.decode_tokens_per_second, "{:.1f}"),
            number(each.on.decode_tokens_per_second, "{:.1f}"),
            number(each.decode_speedup, "{:.2f}x"),
            number(each.on.tokens_per_round, "{:.2f}"),
            number(each.on.acceptance_rate, "{:.0%}"),
        )
    return table


def _gb(size: int) -> str:
    return f"{size / 1e9:.2f} GB"
