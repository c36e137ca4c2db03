"""Parses and validates a request body, and converts it with the route's translator."""

import codecs
import logging
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

from anyio import BrokenWorkerProcess, to_process
from pydantic import ValidationError
from pydantic_core import ErrorDetails, from_json
from starlette.requests import Request

from paceline_gateway.access.byte_budget import Charge
from paceline_gateway.access.pacing import Pacer, SizeFairLock
from paceline_gateway.http_api.body.json_counter import JsonCounter
from paceline_gateway.http_api.body.model import Body
from paceline_gateway.http_api.body.receiving import receive_body
from paceline_gateway.http_api.errors import ApiError, bad_request, missing, unsupported
from paceline_gateway.http_api.shapes import to_json

logger = logging.getLogger(__name__)

B = TypeVar("B", bound=Body)
T = TypeVar("T")

_BODY_SECONDS = 120
_MAX_LOGGED_NAMES = 100
_MAX_NAME_CHARACTERS = 64
# A body within all three limits is parsed in this process, in up to about 50 ms.
_LIGHT_BYTES, _LIGHT_ITEMS, _LIGHT_COMMAS = 1 << 20, 1 << 14, 1 << 16
_WORKER_LOST = "the process that parses large bodies has ended, or could not start"


class BodyReader:
    """Parses heavy bodies in a worker process, one at a time. A thread would not free the event loop,
    because the parsers hold the GIL."""

    def __init__(self) -> None:
        self._pacer = Pacer()
        self._worker = SizeFairLock()
        self._logged: set[str] = set()

    async def translate(
        self, request: Request, kind: type[B], translator: Callable[[B], T], charge: Charge | None = None
    ) -> T:
        """Returns `translator(body)`. It may run in the worker, so its result should be cheap to pickle."""
        content, counter = await receive_body(request, _BODY_SECONDS, charge)
        if _is_light(counter):
            result, unknown = await self._pacer.run(counter.size, partial(_parse, content, kind, translator))
        else:
            async with self._worker.hold(counter.size):
                try:
                    result, unknown = await to_process.run_sync(_parse, content, kind, translator)
                except (BrokenWorkerProcess, OSError) as error:  # the next heavy body starts another
                    logger.warning("%s: %r", _WORKER_LOST, error.__cause__ or error)
                    raise ApiError(503, f"{_WORKER_LOST}; try again", headers={"retry-after": "1"}) from None
        for name in unknown:
            self._log_unknown(name)
        return result

    def _log_unknown(self, name: str) -> None:
        """Logs each name once, up to a limit, so that clients cannot fill the log."""
        if name not in self._logged and len(self._logged) < _MAX_LOGGED_NAMES:
            self._logged.add(name)
            last = "; no more will be logged" if len(self._logged) == _MAX_LOGGED_NAMES else ""
            logger.warning("ignoring the unknown request field %a%s", name, last)


def _is_light(counter: JsonCounter) -> bool:
    items = counter.containers + counter.strings
    return counter.size <= _LIGHT_BYTES and items <= _LIGHT_ITEMS and counter.commas <= _LIGHT_COMMAS


def _parse(content: bytearray, kind: type[B], translator: Callable[[B], T]) -> tuple[T, list[str]]:
    """Returns the translated body, and the names of its first unknown fields."""
    body = _validate(_decode(content), kind)
    unknown: dict[str, None] = {}
    for path, part in _walk(body, ""):
        for name, value in (part.model_extra or {}).items():
            if value is None or name in part.ignored:
                continue
            if name not in part.refused:
                if len(unknown) < _MAX_LOGGED_NAMES:
                    unknown[name[:_MAX_NAME_CHARACTERS]] = None
            elif value not in (neutral := part.refused[name]):
                alternative = f", or set it to {to_json(neutral[0])}" if neutral else ""
                raise unsupported(path + name, f"leave it out{alternative}")
    return translator(body), list(unknown)


def _validate(data: dict[str, Any], kind: type[B]) -> B:
    try:
        return kind.model_validate(data)
    except ValidationError as error:
        raise _explain(error.errors(include_url=False, include_input=False), data) from None


def _decode(content: bytearray) -> dict[str, Any]:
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
    """Builds one error. pydantic reports a union once per member; the deepest path is the likely intent."""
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
