"""The client's one exception, and how a failed call becomes it."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

import grpc
from google.protobuf import any_pb2, duration_pb2, empty_pb2
from google.protobuf.unknown_fields import UnknownFieldSet

_DETAILS_KEY = "grpc-status-details-bin"


class PacelineError(Exception):
    """A request was refused, or a call failed.

    `field` is the path of the request field at fault, such as "sampling.top_p", if one is.
    `retry_after` is the seconds to wait, if the server says that a retry can succeed.
    """

    def __init__(
        self, code: grpc.StatusCode, message: str, field: str | None = None, retry_after: float | None = None
    ) -> None:
        super().__init__(code, message, field, retry_after)
        self.code = code
        self.message = message
        self.field = field
        self.retry_after = retry_after

    def __str__(self) -> str:
        return f"{self.message} ({self.code.name})"


def invalid(field: str, problem: str) -> PacelineError:
    """An error for an argument that fails before it is sent, shaped like the server's own errors."""
    return PacelineError(grpc.StatusCode.INVALID_ARGUMENT, f"{field} {problem}", field)


@contextmanager
def translating_errors() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        raise _translate(error) from error
    except asyncio.CancelledError as error:
        # grpc.aio reports a call that `close` has ended as if the awaiting task had been cancelled.
        task = asyncio.current_task()
        if task is None or task.cancelling():
            raise
        raise PacelineError(grpc.StatusCode.CANCELLED, "the client was closed") from error


def _translate(error: grpc.RpcError) -> PacelineError:
    field, retry_after = None, None
    trailers: dict[str, bytes] = dict(tuple(error.trailing_metadata() or ()))  # type: ignore[arg-type]
    for detail in map(any_pb2.Any.FromString, _values(trailers.get(_DETAILS_KEY, b""), 3)):
        if detail.TypeName() == "google.rpc.BadRequest":
            fields = [name for violation in _values(detail.value, 1) for name in _values(violation, 1)]
            field = fields[0].decode() if fields else None
        elif detail.TypeName() == "google.rpc.RetryInfo":
            for delay in _values(detail.value, 1):
                retry_after = duration_pb2.Duration.FromString(delay).ToTimedelta().total_seconds()
    return PacelineError(error.code(), error.details() or "", field, retry_after)


def _values(message: bytes, number: int) -> list[bytes]:
    """Reads a field of a google.rpc message by number, so that the client needs no google.rpc stubs."""
    fields = UnknownFieldSet(empty_pb2.Empty.FromString(message))
    return [field.data for field in fields if field.field_number == number]  # type: ignore[attr-defined]
