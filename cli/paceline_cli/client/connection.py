"""How the client commands reach a gateway."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import grpc

from paceline import Client, Model, PacelineError
from paceline_cli.failures import Failure, startup_errors
from paceline_cli.flags import options
from paceline_cli.flags.services import DEFAULT_PORTS
from paceline_gateway.access.keys import read_key_file, secret
from paceline_services.network.tls import read_authorities

DEFAULT_ADDRESS = f"127.0.0.1:{DEFAULT_PORTS['gateway']['grpc_port']}"
# For calls that generate nothing. Longer than a gateway waits for an unresponsive verifier.
QUERY_TIMEOUT = 15.0


@dataclass(frozen=True)
class Endpoint:
    address: str
    credentials: grpc.ChannelCredentials | None = None
    api_key: str | None = field(default=None, repr=False)


def endpoint_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the flags that say whom to call and how. The command gets them as one `endpoint`."""

    @options.option(
        "--address",
        type=options.address,
        metavar="HOST:PORT",
        default=DEFAULT_ADDRESS,
        show_default=True,
        help="The gRPC address to call.",
    )
    @options.option("--api-key", type=first_key, metavar="KEY", help="The key, if the gateway needs one.")
    @options.option("--api-key-file", metavar="FILE", help="A gateway's key file; its first key is used.")
    @options.option("--tls", is_flag=True, help="Use TLS, and trust the public authorities.")
    @options.option("--ssl-ca-certs", metavar="FILE", help="Use TLS, and trust these certificates.")
    @functools.wraps(command)
    def with_endpoint(
        address: str,
        api_key: str | None,
        api_key_file: str | None,
        tls: bool,
        ssl_ca_certs: str | None,
        **others: Any,
    ) -> None:
        with startup_errors():
            key = api_key or (read_key_file(api_key_file)[0].secret if api_key_file else None)
            trusted = read_authorities("--ssl-ca-certs", ssl_ca_certs) if ssl_ca_certs else None
        credentials = grpc.ssl_channel_credentials(trusted) if tls or trusted else None
        command(endpoint=Endpoint(address, credentials, key), **others)

    return with_endpoint


def first_key(text: str) -> str:
    """PACELINE_API_KEY may hold a gateway's comma-separated list of keys; a client uses the first."""
    return secret(text.partition(",")[0])


def model_option(command: options.F) -> options.F:
    return options.option("--model", default="", help="The served model; needed if there are several.")(
        command
    )


@contextmanager
def connect(endpoint: Endpoint) -> Iterator[Client]:
    """Yield a client, and turn a failed call into a message for the user."""
    try:
        with Client(endpoint.address, api_key=endpoint.api_key, credentials=endpoint.credentials) as client:
            yield client
    except PacelineError as error:
        raise explain(error, endpoint.address) from error


def explain(error: PacelineError, address: str) -> Failure:
    # The gateway's own UNAVAILABLE says when to retry; gRPC's transport errors do not.
    if error.code == grpc.StatusCode.UNAVAILABLE and error.retry_after is None:
        text = (
            f"nothing answers at {address}. Run `paceline up`, or give --address, and for a gateway with TLS "
            f"--tls or --ssl-ca-certs. ({error.message})"
        )
    elif error.code == grpc.StatusCode.UNAUTHENTICATED:
        text = f"the gateway at {address} needs a valid key: give --api-key, or set PACELINE_API_KEY"
    elif error.code == grpc.StatusCode.UNIMPLEMENTED:
        text = f"the server at {address} is not a Paceline gateway"
    else:
        text = str(error)
    return Failure(text)


def find_model(client: Client, name: str) -> Model:
    """The served model called `name`. An empty name means the only served model."""
    matches = [model for model in client.list_models(timeout=QUERY_TIMEOUT) if name in ("", model.id)]
    if len(matches) == 1:
        return matches[0]
    # Provoke the gateway's own error, which gives the cause: unknown name, several models, or none ready.
    client.tokenize("", model=name, timeout=QUERY_TIMEOUT)
    if matches:  # one model with several names
        return matches[0]
    raise Failure("the served models have just changed; try again")
