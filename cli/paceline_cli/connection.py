"""How the client commands reach a gateway."""

from collections.abc import Iterator
from contextlib import contextmanager

import click
import grpc

from paceline import Client, Model, PacelineError
from paceline_cli import options
from paceline_cli.flags import DEFAULT_PORTS
from paceline_services.logs import printable

DEFAULT_ADDRESS = f"127.0.0.1:{DEFAULT_PORTS['gateway']['grpc_port']}"
# For the calls that generate nothing. Above the time that a gateway waits for a silent verifier.
QUERY_TIMEOUT = 15.0


def address_option(command: options.F) -> options.F:
    return options.option(
        "--address",
        type=options.address,
        metavar="HOST:PORT",
        default=DEFAULT_ADDRESS,
        show_default=True,
        help="The gRPC address to call.",
    )(command)


def model_option(command: options.F) -> options.F:
    return options.option("--model", default="", help="The served model; needed if there are several.")(
        command
    )


@contextmanager
def connect(address: str) -> Iterator[Client]:
    """Yield a client, and turn a failed call into a message for the user."""
    try:
        with Client(address) as client:
            yield client
    except PacelineError as error:
        raise click.ClickException(explain(error, address)) from error


def explain(error: PacelineError, address: str) -> str:
    # The gateway's own UNAVAILABLE says when to retry; gRPC's transport errors do not.
    if error.code == grpc.StatusCode.UNAVAILABLE and error.retry_after is None:
        text = f"nothing answers at {address}. Run `paceline up`, or give --address. ({error.message})"
    elif error.code == grpc.StatusCode.UNIMPLEMENTED:
        text = f"the server at {address} is not a Paceline gateway"
    else:
        text = str(error)
    return printable(text)


def find_model(client: Client, name: str) -> Model:
    """The model that `name` means, which may be empty while one is served."""
    matches = [model for model in client.list_models(timeout=QUERY_TIMEOUT) if name in ("", model.id)]
    if len(matches) == 1:
        return matches[0]
    # The gateway's refusal has the cause: an unknown name, several models, or none that is ready.
    client.tokenize("", model=name, timeout=QUERY_TIMEOUT)
    raise click.ClickException("the served models have just changed; try again")
