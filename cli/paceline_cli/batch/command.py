"""`paceline run-batch`: its flags, and the stack that it may start."""

import asyncio
import os
from contextlib import ExitStack, suppress
from itertools import pairwise
from pathlib import Path
from subprocess import DEVNULL

import click

from paceline_cli.batch.files import Line, open_output, read_batch
from paceline_cli.client.connection import first_key
from paceline_cli.failures import Failure, startup_errors
from paceline_cli.flags.config_file import read_config
from paceline_cli.flags.options import VARIABLE_PREFIX, option
from paceline_cli.flags.services import DEFAULT_PORTS
from paceline_cli.launch.local_stack import CHILD_COMMAND
from paceline_cli.launch.supervisor import Child, Supervisor, supervise, while_alive
from paceline_services.network.addresses import reserved_port
from paceline_services.network.tls import read_authorities

_FILE = click.Path(dir_okay=False, path_type=Path)
_STOP_SECONDS = 20.0
# The stack of a batch is private, so it takes no variable that says how to reach it.
_NOT_FOR_THE_STACK = tuple(
    VARIABLE_PREFIX + each for each in ("API_KEY", "SSL_", "MODEL", "HEALTH_PORT", "CONFIG")
)


class _PassingOn(click.Command):
    """Words that are not its own flags become arguments. click itself would find -o in -tokens."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options = [each for each in self.get_params(ctx) if isinstance(each, click.Option)]
        own = {name: each for each in options for name in each.opts}
        ours, others, words = [], [], iter(args)
        for word in words:
            name, equals, value = word.partition("=")
            found = own.get(name.replace("_", "-"))
            if not found:
                if word != "--":
                    others.append(word)
            elif equals:
                ours += [name, value]
            elif found.is_flag:
                ours.append(name)
            elif value := next(words, ""):
                ours += [name, value]
            else:
                raise click.UsageError(f"Option '{name}' requires an argument.", ctx)
        return super().parse_args(ctx, [*ours, "--", *others])


@click.command("run-batch", cls=_PassingOn)
@option("--input-file", "-i", "source", type=_FILE, required=True, help="Requests, in OpenAI's batch format.")
@option("--output-file", "-o", "target", type=_FILE, required=True, help="Answers, added as they finish.")
@option(
    "--url",
    help=f"A running gateway's HTTP port.  [default: http://127.0.0.1:{DEFAULT_PORTS['gateway']['port']}]",
)
@option("--api-key", type=first_key, metavar="KEY", help="The key, if that gateway needs one.")
@option("--ssl-ca-certs", metavar="FILE", help="The certificates to trust, for an https URL.")
@option("--model", help="Start a stack for this model instead. The flags of `up` then apply.")
@option("--concurrency", type=click.IntRange(1), default=64, show_default=True, help="Requests at once.")
@click.argument("up_flags", nargs=-1, type=click.UNPROCESSED)
@startup_errors()
def run_batch(
    source: Path,
    target: Path,
    url: str | None,
    api_key: str | None,
    ssl_ca_certs: str | None,
    model: str | None,
    concurrency: int,
    up_flags: tuple[str, ...],
) -> None:
    """Answer a file of requests.

    Run it again to go on after an interruption: the answers in the output are kept, and failed lines are
    tried again.
    """
    from paceline_cli.batch import sending  # its HTTP client would slow every command's start

    if url and _is_from_variable("model"):
        model = None
    elif model and _is_from_variable("url"):
        url = None
    if url and model:
        raise click.UsageError(
            "give --url for a running gateway, or --model for a stack of its own, not both"
        )
    if up_flags and not model:
        raise click.UsageError(f"{up_flags[0]} is not one of its flags; those of `up` need --model")
    if url and not sending.is_url(url):
        raise click.UsageError("--url must be like http://HOST:PORT or https://HOST:PORT")
    config = os.environ.get(f"{VARIABLE_PREFIX}CONFIG")
    if model and config and not any(word.partition("=")[0] == "--config" for word in up_flags):
        up_flags = (f"--config={config}", *up_flags)
    _refuse_access_flags(up_flags)
    lines = read_batch(source)
    trusted = read_authorities("--ssl-ca-certs", ssl_ca_certs).decode() if ssl_ca_certs else None
    with ExitStack() as held:
        output = held.enter_context(open_output(target))
        due = _unanswered(lines, output.answered, target)
        progress = sending.Progress(len(lines), len(lines) - len(due))
        port = held.enter_context(reserved_port()) if model else DEFAULT_PORTS["gateway"]["port"]

        async def run(supervisor: Supervisor) -> None:
            async with sending.connect(url or f"http://127.0.0.1:{port}", api_key, trusted) as client:
                stack = []
                if model and any(not line.problem for line in due):
                    stack.append(await _start_stack(supervisor, model, up_flags, port))
                    await while_alive(stack, sending.until_healthy(client))
                await while_alive(stack, sending.send_all(client, due, output, progress, concurrency))

        try:
            asyncio.run(supervise(run, _STOP_SECONDS))
        finally:
            click.echo(progress, err=True)
    if not progress.complete:
        raise Failure("interrupted; run the same command again to go on")


def _is_from_variable(name: str) -> bool:
    return click.get_current_context().get_parameter_source(name) is click.core.ParameterSource.ENVIRONMENT


def _refuse_access_flags(flags: tuple[str, ...]) -> None:
    words = [part for word in flags for part in word.split("=", 1)]
    for flag, value in pairwise(words.copy()):
        if flag == "--config":
            with suppress(ValueError):  # `up` reports it
                words += read_config(value)
    if found := [each for each in words if each.replace("_", "-").startswith(("--api-key", "--ssl-"))]:
        raise click.UsageError(f"a batch's own stack is private, so leave {found[0]} out")


def _unanswered(lines: list[Line], answered: dict[str, str], target: Path) -> list[Line]:
    for line in lines:
        if not line.problem and answered.get(line.custom_id or "", line.id) != line.id:
            raise Failure(
                f"{target} has the answer to another request with the custom_id {line.custom_id!r}; "
                "delete that line, or choose another output file"
            )
    return [line for line in lines if line.problem or line.custom_id not in answered]


async def _start_stack(supervisor: Supervisor, model: str, flags: tuple[str, ...], port: int) -> Child:
    ports = ["--host=127.0.0.1", f"--port={port}", "--grpc-port=0", "--metrics-port=0", "--drain-timeout=0"]
    variables = {
        name: value
        for name, value in os.environ.items()
        if name.startswith(VARIABLE_PREFIX) and not name.startswith(_NOT_FOR_THE_STACK)
    }
    command = [*CHILD_COMMAND, "up", f"--model={model}", *flags, *ports]
    return await supervisor.start("stack", command, variables, stdout=DEVNULL)  # the answers may go to ours
