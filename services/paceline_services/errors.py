"""Expected failures, and how they travel over gRPC."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NoReturn

import grpc
from google.protobuf.message import Message
from google.rpc import error_details_pb2, status_pb2

ERROR_DOMAIN = "paceline"
CONTEXT_LENGTH_EXCEEDED = "CONTEXT_LENGTH_EXCEEDED"
_DETAILS_KEY = "grpc-status-details-bin"
# A message travels in the trailers three times, and clients drop trailers above 8 KiB.
_MAX_MESSAGE_BYTES = 1000


class SetupError(Exception):
    """A service cannot start with its flags. The message gives the cause and the remedy."""


class ListenError(SetupError):
    """A service cannot open one of its ports."""


@dataclass(eq=False)
class RequestError(Exception):
    """One request cannot be served. `field` is the path of the request field at fault, if one is.

    `message` is for people. Code reads `reason`, which defaults to the status's name, and is sent over gRPC
    only if `field` is set.
    """

    status: grpc.StatusCode
    field: str | None
    message: str
    reason: str = ""
    retry_after: float | None = None

    def __post_init__(self) -> None:
        super().__init__(self.message)
        self.reason = self.reason or self.status.name


def invalid_argument(field: str, problem: str, reason: str = "") -> RequestError:
    """The message is the field's name followed by `problem`, as in "must be at least 1, got 0"."""
    return RequestError(grpc.StatusCode.INVALID_ARGUMENT, field, f"{field} {problem}", reason=reason)


def unavailable(message: str) -> RequestError:
    return RequestError(grpc.StatusCode.UNAVAILABLE, None, message, retry_after=1.0)


def internal(message: str) -> RequestError:
    return RequestError(grpc.StatusCode.INTERNAL, None, message)


def overloaded(message: str) -> RequestError:
    return RequestError(grpc.StatusCode.RESOURCE_EXHAUSTED, None, message, retry_after=1.0)


def verifier_full(places: int) -> RequestError:
    flags = "--max-num-seqs plus --max-waiting-requests"
    return overloaded(f"the verifier is at its limit of {places:,} open choices ({flags})")


async def abort(
    context: grpc.aio.ServicerContext[Any, Any], error: RequestError, *trailers: tuple[str, str]
) -> NoReturn:
    """End the call with the error's status and its google.rpc details."""
    status = _to_status(error)
    await context.abort(error.status, status.message, ((_DETAILS_KEY, status.SerializeToString()), *trailers))


def read_error(error: grpc.aio.AioRpcError) -> RequestError:
    """The inverse of `abort`. A transport failure has no `field` and no `retry_after`."""
    result = RequestError(error.code(), None, error.details() or error.code().name)
    for key, value in error.trailing_metadata() or ():
        if key == _DETAILS_KEY:
            for detail in status_pb2.Status.FromString(value).details:
                if detail.Unpack(bad := error_details_pb2.BadRequest()) and bad.field_violations:
                    violation = bad.field_violations[0]
                    result.field = violation.field
                    result.reason = violation.reason or _reason_from_legacy_message(result)
                elif detail.Unpack(retry := error_details_pb2.RetryInfo()):
                    result.retry_after = retry.retry_delay.ToTimedelta().total_seconds()
    return result


def _reason_from_legacy_message(error: RequestError) -> str:
    """Older verifiers send no reason. Older gateways match these words too, so our messages keep them."""
    too_long = error.field in ("prompt", "tokens", "chat") and "the context" in error.message
    return CONTEXT_LENGTH_EXCEEDED if too_long else error.reason


def _to_status(error: RequestError) -> status_pb2.Status:
    message = _clip(error.message)
    details: list[Message] = [error_details_pb2.ErrorInfo(reason=error.status.name, domain=ERROR_DOMAIN)]
    if error.field:
        violation = {"field": error.field, "description": message, "reason": error.reason}
        details.append(error_details_pb2.BadRequest(field_violations=[violation]))
    if error.retry_after is not None:
        details.append(error_details_pb2.RetryInfo(retry_delay=timedelta(seconds=error.retry_after)))
    status = status_pb2.Status(code=error.status.value[0], message=message)
    for detail in details:
        status.details.add().Pack(detail)
    return status


def _clip(message: str) -> str:
    """The limit includes the "...", so clipping a message again in the next service changes nothing."""
    encoded = message.encode(errors="replace")
    if len(encoded) > _MAX_MESSAGE_BYTES:
        encoded = encoded[: _MAX_MESSAGE_BYTES - 3] + b"..."
    return encoded.decode(errors="ignore")
