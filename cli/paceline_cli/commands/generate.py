"""`paceline generate`: stream one answer."""

from typing import Any

import click

from paceline_cli.client.connection import Endpoint, connect, endpoint_options, find_model, model_option
from paceline_cli.client.display import Display
from paceline_cli.flags.options import option
from paceline_cli.flags.requests import request_flags, request_options


@click.command()
@click.argument("prompt")
@endpoint_options
@model_option
@option("--raw", is_flag=True, help="Continue PROMPT as it is, without the chat template.")
@request_flags
@option("--prediction", help="Text that much of the answer is expected to repeat.")
def generate(
    prompt: str, endpoint: Endpoint, raw: bool, system: str | None, color: bool | None, **flags: Any
) -> None:
    """Stream the answer to PROMPT, with statistics on stderr.

    If the model has a chat template, PROMPT is a user's message; otherwise it is text to continue.
    """
    display = Display(color)
    options = request_options(flags, spans=display.colours_tokens)
    with connect(endpoint) as client:
        as_chat = find_model(client, flags["model"]).has_chat_template and not raw
        if not as_chat and (system is not None or flags["chat_template_kwargs"]):
            cause = "--raw skips it" if raw else "this model has none"
            raise click.UsageError(f"--system and --chat-template-kwargs need the chat template, and {cause}")
        messages = [] if system is None else [{"role": "system", "content": system}]
        messages.append({"role": "user", "content": prompt})
        with client.stream(messages if as_chat else prompt, **options) as parts:
            display.show(parts)
