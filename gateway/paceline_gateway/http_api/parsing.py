"""From the bytes of a request to a checked body."""

import asyncio
import codecs
import logging
from collections.abc import Iterator
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails, from_json
from starlette.requests import Request

from paceline_gateway.http_api.bodies import Body
from paceline_gateway.http_api.errors import ApiError, bad_request, missing, too_large, unsupported
from paceline_gateway.http_api.shapes import to_json
from paceline_services.transport import MAX_MESSAGE_BYTES

logger = logging.getLogger(__name__)

B = TypeVar("B", bound=Body)

_BODY_SECONDS = 120
_MAX_LOGGED_NAMES = 100
_MAX_NAME_CHARACTERS = 64


class BodyReader:
    """Logs each unknown field once, and only so many, so that clients cannot fill the log."""

    def __init__(self) -> None:
        self._logged: set[str] = set()

    async def read(self, request: Request, kind: type[B]) -> B:
        data = _decode(await _receive(request))
        try:
            body = kind.model_validate(data)
        except ValidationError as error:
            raise _explain(error.errors(include_url=False, include_input=False), data) from None
        for path, part in _walk(body, ""):
            for name, value in (part.model_extra or {}).items():
                if value is None or name in part.ignored:
                    continue
                if name not in part.refused:
                    self._log_unknown(name[:_MAX_NAME_CHARACTERS])
                elif value not in (neutral := part.refused[name]):
                    alternative = f", or set it to {to_json(neutral[0])}" if neutral else ""
                    raise unsupported(path + name, f"leave it out{alternative}")
        return body

    def _log_unknown(self, name: str) -> None:
        if name not in self._logged and len(self._logged) < _MAX_LOGGED_NAMES:
            self._logged.add(name)
            last = "; no more will be logged" if len(self._logged) == _MAX_LOGGED_NAMES else ""
            logger.warning("ignoring the unknown request field %a%s", name, last)


async def _receive(request: Request) -> bytes:
    # Any site can make a browser post a form here, but not JSON. `curl -d` needs no header.
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if "origin" in request.headers and media_type != "application/json":
        raise ApiError(415, "a request from a web page must have Content-Type: application/json")
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > MAX_MESSAGE_BYTES:
        raise too_large("the body")
    content = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for chunk in request.stream():
                content += chunk
                if len(content) > MAX_MESSAGE_BYTES:
                    raise too_large("the body")
    except TimeoutError:
        raise ApiError(408, f"the body did not arrive within {_BODY_SECONDS:g} s") from None
    return bytes(content)


def _decode(content: bytes) -> dict[str, Any]:
    try:
        # Unlike the standard library's, this parser refuses lone surrogates and deep nesting.
        data = from_json(content.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(400, f"the body is not valid JSON in UTF-8: {error}") from None
    if not isinstance(data, dict):
        raise ApiError(400, "the body must be a JSON object")
    return data


def _walk(body: Body, path: str) -> Iterator[tuple[str, Body]]:
    yield path, body
    for name, value in vars(body).items():
        if isinstance(value, Body):
            yield from _walk(value, f"{path}{name}.")
        elif isinstance(value, list) and value and isinstance(value[0], Body):
            for index, item in enumerate(value):
                yield from _walk(item, f"{path}{name}[{index}].")


def _explain(errors: list[ErrorDetails], data: dict[str, Any]) -> ApiError:
    """A union fails once for each member. Those that got furthest into the value say what was meant."""
    located = [(_locate(error, data), error) for error in errors if error["loc"][0] == errors[0]["loc"][0]]
    path = max(
        (steps for steps, _ in located),
        key=lambda steps: (len(steps), [step for step in steps if isinstance(step, int)]),
    )
    param = "".join(
        f"[{step}]" if isinstance(step, int) else f".{step[:_MAX_NAME_CHARACTERS]}" for step in path
    ).removeprefix(".")
    there = [error for steps, error in located if steps == path]
    if there[0]["type"] == "missing":
        return missing(param)
    wanted = dict.fromkeys(
        "an object"
        if error["type"] in ("model_type", "dict_type")
        else error["msg"].removeprefix("Input should be ").replace("valid ", "").replace("a int", "an int")
        for error in there
    )
    return bad_request(param, f"must be {', or '.join(wanted)}")


def _locate(error: ErrorDetails, data: Any) -> list[str | int]:
    """The error's path, without the names that pydantic gives to a union's members."""
    path = []
    for step in error["loc"]:
        if (isinstance(data, dict) and step in data) or (isinstance(data, list) and isinstance(step, int)):
            path.append(step)
            data = data[step]  # type: ignore[index]
    return [*path, error["loc"][-1]] if error["type"] == "missing" else path
