"""The two clients. They differ only in their channel, and in what they await."""

import re
import threading
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self, Unpack

import grpc

from paceline._errors import invalid, translating_errors
from paceline._options import Options, Prompt, TokenizeOptions
from paceline._requests import detokenize_request, generate_request, tokenize_request
from paceline._responses import Model, Response, read_models, read_response
from paceline._streams import AsyncStream, Stream
from paceline.v1 import generation_pb2 as pb
from paceline.v1.generation_pb2_grpc import GenerationServiceStub

if TYPE_CHECKING:
    from paceline.v1.generation_pb2_grpc import GenerationServiceAsyncStub

_CHANNEL_OPTIONS = (
    # An answer with prompt logprobs easily passes the default of 4 MiB.
    ("grpc.max_receive_message_length", -1),
    # A call can be silent for long while it is queued, so only pings can tell that the gateway is gone.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.ping_timeout_ms", 20_000),
    # The default backoff grows to two minutes, and new channels would inherit it.
    ("grpc.max_reconnect_backoff_ms", 1_000),
    ("grpc.use_local_subchannel_pool", 1),
    # An http_proxy variable would otherwise capture calls to localhost too.
    ("grpc.enable_http_proxy", 0),
)
# Threads may make their first calls at once, and from Python 3.12 cached_property takes no lock.
_OPENING = threading.Lock()


class _Connection:
    def __init__(
        self,
        address: str = "127.0.0.1:50051",
        *,
        api_key: str | None = None,
        credentials: grpc.ChannelCredentials | None = None,
        timeout: float | None = None,
    ) -> None:
        """`address` is the gateway's gRPC HOST:PORT. Without `credentials` the channel is not encrypted.

        `timeout` is the seconds that a whole call may take, unless the call gives its own.
        """
        if "/" in address:
            raise invalid("address", f"must be the gRPC port as HOST:PORT, not a URL: got {address!r}")
        self._target = f"dns:///{address}"
        self._credentials = credentials
        self._timeout = timeout
        self._opened: Any = None
        self._metadata = (("authorization", f"Bearer {_header('api_key', api_key)}"),) if api_key else ()

    def _channel(self, api: Any) -> Any:
        """The client's one channel, of `grpc` or `grpc.aio`. The first call opens it."""
        with _OPENING:
            if self._opened is None and self._credentials is None:
                self._opened = api.insecure_channel(self._target, options=_CHANNEL_OPTIONS)
            elif self._opened is None:
                self._opened = api.secure_channel(self._target, self._credentials, options=_CHANNEL_OPTIONS)
        return self._opened

    def _call(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """The keyword arguments of a gRPC call."""
        timeout, request_id = options.get("timeout"), options.get("request_id")
        named = (("x-request-id", _header("request_id", request_id)),) if request_id else ()
        return {"timeout": self._timeout if timeout is None else timeout, "metadata": self._metadata + named}


def _header(name: str, value: str) -> str:
    # gRPC's own error would quote the key.
    if not re.fullmatch("[ -~]+", value):
        raise invalid(name, "must hold only printable ASCII characters, and no line break")
    return value


class Client(_Connection):
    """A connection to a gateway, which threads may share. Failures are raised as `PacelineError`."""

    @cached_property
    def _stub(self) -> GenerationServiceStub:
        channel: grpc.Channel = self._channel(grpc)
        return GenerationServiceStub(channel)

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Response:
        """The whole answer to text, token ids or a list of chat messages."""
        request = generate_request(pb.GenerateRequest, prompt, options)
        with translating_errors():
            return read_response(self._stub.Generate(request, **self._call(options)))

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Stream:
        """The same answer as it grows. Each part has only what is new."""
        request = generate_request(pb.GenerateStreamRequest, prompt, options)
        return Stream(self._stub.GenerateStream(request, **self._call(options)))

    def tokenize(
        self, prompt: str | Sequence[Mapping[str, Any]], **options: Unpack[TokenizeOptions]
    ) -> list[int]:
        """The token ids that the model would see for text or chat messages."""
        request = tokenize_request(prompt, options)
        with translating_errors():
            return list(self._stub.Tokenize(request, **self._call(options)).token_ids)

    def detokenize(
        self, tokens: Sequence[int], *, model: str | None = None, timeout: float | None = None
    ) -> str:
        """The text of token ids, special tokens included."""
        request = detokenize_request(tokens, model)
        with translating_errors():
            return self._stub.Detokenize(request, **self._call({"timeout": timeout})).text

    def list_models(self, *, timeout: float | None = None) -> list[Model]:
        """The models that have a ready verifier."""
        with translating_errors():
            return read_models(
                self._stub.ListModels(pb.ListModelsRequest(), **self._call({"timeout": timeout}))
            )

    def status(self, *, timeout: float | None = None) -> pb.GetStatusResponse:
        """The verifiers and their proposers, as the protocol's own message."""
        with translating_errors():
            return self._stub.GetStatus(pb.GetStatusRequest(), **self._call({"timeout": timeout}))

    def close(self) -> None:
        """End the connection, and any calls on it."""
        self._channel(grpc).close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(_Connection):
    """`Client` for asyncio. It can be made anywhere, and belongs to the event loop of its first call."""

    @cached_property
    def _stub(self) -> "GenerationServiceAsyncStub":
        channel: grpc.aio.Channel = self._channel(grpc.aio)
        return GenerationServiceStub(channel)

    async def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Response:
        """The whole answer to text, token ids or a list of chat messages."""
        request = generate_request(pb.GenerateRequest, prompt, options)
        with translating_errors():
            return read_response(await self._stub.Generate(request, **self._call(options)))

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> AsyncStream:
        """The same answer as it grows. Each part has only what is new."""
        request = generate_request(pb.GenerateStreamRequest, prompt, options)
        return AsyncStream(self._stub.GenerateStream(request, **self._call(options)))

    async def tokenize(
        self, prompt: str | Sequence[Mapping[str, Any]], **options: Unpack[TokenizeOptions]
    ) -> list[int]:
        """The token ids that the model would see for text or chat messages."""
        request = tokenize_request(prompt, options)
        with translating_errors():
            return list((await self._stub.Tokenize(request, **self._call(options))).token_ids)

    async def detokenize(
        self,
        tokens: Sequence[int],
        *,
        model: str | None = None,
        timeout: float | None = None,  # noqa: ASYNC109
    ) -> str:
        """The text of token ids, special tokens included."""
        request = detokenize_request(tokens, model)
        with translating_errors():
            return (await self._stub.Detokenize(request, **self._call({"timeout": timeout}))).text

    async def list_models(self, *, timeout: float | None = None) -> list[Model]:  # noqa: ASYNC109
        """The models that have a ready verifier."""
        with translating_errors():
            call = self._stub.ListModels(pb.ListModelsRequest(), **self._call({"timeout": timeout}))
            return read_models(await call)

    async def status(self, *, timeout: float | None = None) -> pb.GetStatusResponse:  # noqa: ASYNC109
        """The verifiers and their proposers, as the protocol's own message."""
        with translating_errors():
            return await self._stub.GetStatus(pb.GetStatusRequest(), **self._call({"timeout": timeout}))

    async def close(self) -> None:
        """End the connection, and any calls on it."""
        await self._channel(grpc.aio).close(None)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
