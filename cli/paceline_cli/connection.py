"""How the client commands reach a gateway."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

import click
import grpc

from paceline.v1 import generation_pb2 as pb
from paceline.v1 import generation_pb2_grpc
from paceline_cli import options
from paceline_cli.flags import DEFAULT_PORTS
from paceline_services.logs import printable
from paceline_services.transport import open_channel

if TYPE_CHECKING:
    from paceline.v1.generation_pb2_grpc import GenerationServiceAsyncStub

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


@asynccontextmanager
async def connect(address: str) -> AsyncIterator["GenerationServiceAsyncStub"]:
    """Yield a stub, and turn a failed call into a message for the user."""
    try:
        async with open_channel(address) as channel:
            yield generation_pb2_grpc.GenerationServiceStub(channel)
    except grpc.aio.AioRpcError as error:
        raise click.ClickException(printable(explain(error, address))) from error


def explain(error: grpc.aio.AioRpcError, address: str) -> str:
    # Paceline's own errors have details in the trailers; gRPC's transport errors have none.
    if error.code() == grpc.StatusCode.UNAVAILABLE and not error.trailing_metadata():
        return f"nothing answers at {address}. Run `paceline up`, or give --address. ({error.details()})"
    if error.code() == grpc.StatusCode.UNIMPLEMENTED:
        return f"the server at {address} is not a Paceline gateway"
    return f"{error.details()} ({error.code().name})"


async def find_model(stub: "GenerationServiceAsyncStub", name: str) -> pb.Model:
    """The model that `name` means. Failing that, a bare entry: the gateway explains when it is used."""
    models = (await stub.ListModels(pb.ListModelsRequest(), timeout=QUERY_TIMEOUT)).models
    matches = [model for model in models if name in ("", model.id)]
    return matches[0] if len(matches) == 1 else pb.Model(id=name)


def prompt_request(model: pb.Model, prompt: str, *, raw: bool = False) -> pb.GenerateStreamRequest:
    """The prompt as a user's message where the model has a chat template, else as text to continue."""
    if model.has_chat_template and not raw:
        chat = pb.Chat(messages=[pb.ChatMessage(role="user", content=prompt)])
        return pb.GenerateStreamRequest(model=model.id, chat=chat)
    return pb.GenerateStreamRequest(model=model.id, prompt=prompt)
