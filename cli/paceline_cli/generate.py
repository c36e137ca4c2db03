"""`paceline generate`: stream one answer."""

import asyncio
from typing import Any

import click

from paceline.v1 import generation_pb2 as pb
from paceline_cli.connection import address_option, connect, find_model, model_option, prompt_request
from paceline_cli.options import option
from paceline_cli.timing import Timing, summarize, time_request
from paceline_services.logs import printable


@click.command()
@click.argument("prompt")
@address_option
@model_option
@option("--raw", is_flag=True, help="Continue PROMPT as it is, without the chat template.")
@option("--max-tokens", type=int, help="The most tokens to generate; else until the model stops.")
@option("--temperature", type=float, help="0 is greedy. Unset options are the model's defaults.")
@option("--top-p", type=float, help="Keep the likeliest tokens whose probabilities sum to this.")
@option("--top-k", type=int, help="Keep this many of the likeliest tokens.")
@option("--seed", type=int, help="Makes sampling repeatable.")
@option("--stop", multiple=True, help="End before this string. Repeatable.")
@option("--speculation/--no-speculation", default=True, help="Use drafts. The text is the same either way.")
@option("--max-depth", type=int, help="The most draft tokens in a row.")
@option("--source", "sources", multiple=True, help="Draft only from this: a model or lookup. Repeatable.")
@option("--prediction", default="", help="Text that much of the answer is expected to repeat.")
def generate(
    prompt: str,
    address: str,
    model: str,
    raw: bool,
    speculation: bool,
    max_depth: int | None,
    sources: tuple[str, ...],
    prediction: str,
    **sampling: Any,
) -> None:
    """Stream the answer to PROMPT, with statistics on stderr.

    If the model has a chat template, PROMPT is a user's message; otherwise it is text to continue.
    """
    try:
        options = pb.GenerateStreamRequest(
            sampling=pb.SamplingOptions(**sampling),
            speculation=pb.SpeculationOptions(enabled=speculation, max_depth=max_depth, drafts=sources),
            prediction=pb.Prediction(content=prediction) if prediction else None,
        )
        (prompt + model).encode()
    except ValueError as error:  # A number that does not fit its field, or bytes that are not UTF-8.
        raise click.UsageError(f"the request cannot be encoded: {error}") from error
    timing = asyncio.run(_stream(address, model, prompt, raw, options))
    click.secho(_statistics(timing), err=True, dim=True)


async def _stream(
    address: str, model: str, prompt: str, raw: bool, options: pb.GenerateStreamRequest
) -> Timing:
    line_is_open = False

    def show(text: str) -> None:
        nonlocal line_is_open
        if text:
            line_is_open = not text.endswith("\n")
            click.echo(printable(text), nl=False)

    async with connect(address) as stub:
        request = prompt_request(await find_model(stub, model), prompt, raw=raw)
        request.MergeFrom(options)
        try:
            return await time_request(stub, request, show)
        finally:
            if line_is_open:
                click.echo()


def _statistics(timing: Timing) -> str:
    summary = summarize([timing])
    parts = [f"{summary.completion_tokens} tokens", f"first after {timing.first_token_seconds:.2f} s"]
    if summary.decode_tokens_per_second:
        parts.append(f"then {summary.decode_tokens_per_second:.1f} tokens/s")
    if summary.acceptance_rate is None or summary.tokens_per_round is None:
        parts.append("no drafts")
    else:
        parts.append(f"{summary.acceptance_rate:.0%} of drafts accepted")
        parts.append(f"{summary.tokens_per_round:.2f} tokens a round")
    if timing.reached_limit:
        parts.append("cut at the length limit")
    return f"[{', '.join(parts)}]"
