"""`paceline chat`: a conversation in the terminal."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import click
import grpc

from paceline import Client, Model, Options, PacelineError
from paceline_cli.client.connection import (
    QUERY_TIMEOUT,
    Endpoint,
    connect,
    endpoint_options,
    explain,
    find_model,
    model_option,
)
from paceline_cli.client.display import Display
from paceline_cli.failures import Failure
from paceline_cli.flags.requests import request_flags, request_options

_PROMPT = ">>> "


class Conversation:
    def __init__(
        self, client: Client, model: Model, system: str | None, options: Options, display: Display
    ) -> None:
        self._client = client
        self._model = model
        self._options = options
        self._display = display
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self._turns: list[dict[str, str]] = []

    def clear(self) -> None:
        self._turns = []

    def ask(self, text: str) -> None:
        """Show the answer. What was shown of an interrupted one is kept; a failed turn is not."""
        question = {"role": "user", "content": text}
        messages = [*self._opening, *self._turns, question]
        self._display.text = ""
        try:
            with self._client.stream(messages, **self._options) as parts:
                usage = self._display.show(parts).usage
        except KeyboardInterrupt:
            if self._display.text:
                self._keep(question)
            raise
        except PacelineError as error:
            if error.field == "chat":
                self._check_length(messages)
            raise
        self._keep(question)
        if usage.prompt_tokens + usage.completion_tokens >= self._model.max_model_len:
            self._display.note(
                f"the context of {self._model.max_model_len} tokens is full; /clear starts over"
            )

    def _keep(self, question: dict[str, str]) -> None:
        self._turns += [question, {"role": "assistant", "content": self._display.text}]

    def _check_length(self, messages: list[dict[str, str]]) -> None:
        tokens = self._client.tokenize(
            messages,
            model=self._model.id,
            chat_template_kwargs=self._options.get("chat_template_kwargs"),
            timeout=QUERY_TIMEOUT,
        )
        if len(tokens) >= self._model.max_model_len:
            raise Failure(
                f"with this message the conversation has {len(tokens)} tokens, which leaves no room in the "
                f"model's context of {self._model.max_model_len}. "
                + ("Type /clear to start over." if self._turns else "Send a shorter one.")
            )


@click.command()
@endpoint_options
@model_option
@request_flags
def chat(endpoint: Endpoint, system: str | None, color: bool | None, **flags: Any) -> None:
    """Talk with a model. Ctrl-C interrupts an answer, /clear starts over, and Ctrl-D or /exit ends.

    From a pipe, each line is a message, and the first error ends the conversation.
    """
    display = Display(color)
    with connect(endpoint) as client:
        model = find_model(client, flags["model"])
        if not model.has_chat_template:
            raise Failure(
                f"{model.id} has no chat template. Continue text with `paceline generate`, "
                "serve a model that was tuned for chat, or serve this one with --chat-template."
            )
        options = request_options(flags | {"model": model.id}, spans=display.colours_tokens)
        conversation = Conversation(client, model, system, options, display)
        if interactive := sys.stdin.isatty():
            display.note(f"{model.id}. Ctrl-C interrupts, /clear starts over, Ctrl-D ends")
        for line in _typed_lines() if interactive else sys.stdin:
            text = line.removeprefix("\N{BYTE ORDER MARK}").strip()
            if text == "/exit":
                break
            if text == "/clear":
                conversation.clear()
                display.note("a new conversation")
            elif text and interactive:
                _ask_and_go_on(conversation, text, display, endpoint.address)
            elif text:
                conversation.ask(text)


def _ask_and_go_on(conversation: Conversation, text: str, display: Display, address: str) -> None:
    try:
        conversation.ask(text)
    except KeyboardInterrupt:
        display.note("interrupted")
    except Failure as error:
        error.show()
    except PacelineError as error:
        if error.code == grpc.StatusCode.INVALID_ARGUMENT and not (error.field or "").startswith("chat"):
            raise  # A flag is at fault, so every message would fail.
        explain(error, address).show()


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # gives `input` line editing and history

        # Keeps the lines of a paste together as one message.
        readline.parse_and_bind("set enable-bracketed-paste on")
    # readline must draw the prompt itself, but does so on stdout, which may be a file of answers.
    editing = sys.stdout.isatty()
    while True:
        try:
            click.echo("\n" if editing else f"\n{_PROMPT}", nl=False, err=True)
            line = input(_PROMPT if editing else "")
        except KeyboardInterrupt:
            continue
        except EOFError:
            click.echo(err=True)
            return
        yield line
