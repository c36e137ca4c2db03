"""Failures in OpenAI's and Anthropic's shapes, with their status codes and names for the parameters."""

import logging
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import grpc
from starlette.types import Scope

from paceline_gateway.http_api.shapes import AnthropicErrorResponse, ErrorResponse, JsonResponse
from paceline_gateway.service import FAULT
from paceline_services.errors import CONTEXT_LENGTH_EXCEEDED, RequestError
from paceline_services.network.transport import MAX_MESSAGE_BYTES

logger = logging.getLogger(__name__)

_STATUSES = {
    grpc.StatusCode.INVALID_ARGUMENT: 400,
    grpc.StatusCode.FAILED_PRECONDITION: 400,
    grpc.StatusCode.OUT_OF_RANGE: 400,
    grpc.StatusCode.UNAUTHENTICATED: 401,
    grpc.StatusCode.PERMISSION_DENIED: 403,
    grpc.StatusCode.NOT_FOUND: 404,
    grpc.StatusCode.RESOURCE_EXHAUSTED: 429,
    grpc.StatusCode.UNAVAILABLE: 503,
    grpc.StatusCode.DEADLINE_EXCEEDED: 504,
}
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {
    404: "not_found_error",
    413: "request_too_large",
    503: "overloaded_error",
    504: "timeout_error",
}
ANTHROPIC_ROUTES = "/v1/messages"
_MAX_MESSAGE_CHARACTERS = 1000

# Paths in paceline.v1 whose parameter is not just the path without its first part.
_PARAMETERS = {
    "chat": "messages",
    "chat.tool_name": "tool_choice",
    "sampling.prompt_logprobs": "logprobs",
    "token_ids": "tokens",
    "tokens": "prompt",
    "tokens.ids": "prompt",
}
_PATH = re.compile(r"\b(?:sampling|chat|structured_output)(?:\.\w+(?:\[\d+\])?)+")
_FUNCTION_FIELD = re.compile(r"((?:tools|tool_calls)\[\d+\])\.(name|description|parameters|arguments)$")


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.param = param
        self.code = code
        self.headers = headers

    def __reduce__(self) -> tuple[type["ApiError"], tuple[object, ...]]:
        """Makes it picklable, since the worker process that parses large bodies may raise one."""
        return ApiError, (self.status, self.message, self.param, self.code, self.headers)

    def body(self) -> ErrorResponse:
        kind = _TYPES.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        message = self.message[:_MAX_MESSAGE_CHARACTERS]
        return {"error": {"message": message, "type": kind, "param": self.param, "code": self.code}}

    def anthropic_body(self) -> AnthropicErrorResponse:
        kind = _ANTHROPIC_TYPES.get(
            self.status, "api_error" if self.status >= 500 else "invalid_request_error"
        )
        # This shape has no code, so clients shorten their history on Anthropic's own words.
        message = "prompt is too long: " * (self.code == "context_length_exceeded") + self.message
        return {"type": "error", "error": {"type": kind, "message": message[:_MAX_MESSAGE_CHARACTERS]}}

    def response(self, scope: Scope) -> JsonResponse:
        """In the shape of the API that was called."""
        body = self.anthropic_body() if scope["path"].startswith(ANTHROPIC_ROUTES) else self.body()
        return JsonResponse(body, self.status, self.headers)


def bad_request(param: str, problem: str, code: str | None = None) -> ApiError:
    """The message is the parameter's name followed by `problem`."""
    return ApiError(400, f"{param} {problem}", param, code)


def missing(param: str) -> ApiError:
    return bad_request(param, "is required", "missing_required_parameter")


def unsupported(param: str, remedy: str) -> ApiError:
    return bad_request(param, f"is not supported: {remedy}", "unsupported_parameter")


def too_large(what: str) -> ApiError:
    return ApiError(413, f"{what} is larger than {MAX_MESSAGE_BYTES >> 20} MiB", code="request_too_large")


def as_api_error(error: BaseException) -> ApiError:
    """Anything but an ApiError is a bug: it is logged, and the client gets a 500 with no details."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, ApiError):
        return error
    logger.error("an HTTP request failed", exc_info=error)
    return ApiError(500, FAULT)


@contextmanager
def in_openai_terms(parameters: Mapping[str, str] | None = None) -> Iterator[None]:
    """Turns RequestError into ApiError. `parameters` maps field paths to this request's parameter names."""
    try:
        yield
    except RequestError as error:
        raise _translate(error, parameters or {}) from error


def _translate(error: RequestError, parameters: Mapping[str, str]) -> ApiError:
    names = {**_PARAMETERS, **parameters}
    param, subject, rest = None, "", error.message
    if error.field:
        param = _parameter(error.field, names)
        if rest.startswith(error.field):
            subject, rest = param, rest.removeprefix(error.field)
    message = subject + _PATH.sub(lambda path: _parameter(path[0], names), rest)
    code = None
    if error.status is grpc.StatusCode.NOT_FOUND and error.field == "model":
        code = "model_not_found"
    elif error.reason == CONTEXT_LENGTH_EXCEEDED:
        code = "context_length_exceeded"  # clients shorten their history on this
    headers = {} if error.retry_after is None else {"retry-after": str(math.ceil(error.retry_after))}
    if error.status is grpc.StatusCode.UNAUTHENTICATED:
        code, headers = "invalid_api_key", {"www-authenticate": "Bearer"}
    elif error.status is grpc.StatusCode.RESOURCE_EXHAUSTED:
        code = "rate_limit_exceeded"
    return ApiError(_STATUSES.get(error.status, 500), message, param, code, headers)


def _parameter(path: str, names: Mapping[str, str]) -> str:
    if path.startswith("structured_output"):
        return names.get("structured_output", path)
    stem, bracket, rest = path.partition("[")
    name = names.get(stem) or stem.removeprefix("sampling.").removeprefix("chat.")
    # The entries "function" and "parameters" say how an API spells the fields of a tool.
    infix = names.get("function", ".function")
    return _FUNCTION_FIELD.sub(lambda x: f"{x[1]}{infix}.{names.get(x[2], x[2])}", name + bracket + rest)
