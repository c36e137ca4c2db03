"""Reads a request body, and enforces the limits that need no parsing."""

import asyncio

from starlette.requests import Request

from paceline_gateway.access.byte_budget import Charge
from paceline_gateway.http_api.body.json_counter import JsonCounter
from paceline_gateway.http_api.errors import ApiError, in_openai_terms, too_large
from paceline_services.network.transport import MAX_MESSAGE_BYTES

# docs/api.md lists these limits.
MAX_CONTAINERS = 1 << 18  # 16 for each message of the longest chat
MAX_STRINGS = 1 << 20
MAX_VALUES = 6 << 20  # more than the five-digit token ids that fit in a body


async def receive_body(
    request: Request, seconds: float, charge: Charge | None
) -> tuple[bytearray, JsonCounter]:
    _check_headers(request)
    content, counter, size = bytearray(), JsonCounter(), 0
    refusal = None
    try:
        async with asyncio.timeout(seconds):
            async for chunk in request.stream():
                if (size := size + len(chunk)) > MAX_MESSAGE_BYTES:
                    raise too_large("the body")
                if refusal:
                    continue  # many clients read no answer until they have sent everything
                try:
                    counter.add(chunk)
                    _check_counts(counter)
                    if charge:
                        with in_openai_terms():
                            charge(size)
                    content += chunk
                except ApiError as error:
                    refusal = error
                    content.clear()
    except TimeoutError:
        raise ApiError(408, f"the body did not arrive within {seconds:g} s") from None
    if refusal:
        raise refusal
    return content, counter


def _check_headers(request: Request) -> None:
    # Against CSRF: any site can make a browser post a form here, but not JSON. curl sends no Origin.
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if "origin" in request.headers and media_type != "application/json":
        raise ApiError(415, "a request from a web page must have Content-Type: application/json")
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > MAX_MESSAGE_BYTES:
        raise too_large("the body")


def _check_counts(counter: JsonCounter) -> None:
    if counter.containers > MAX_CONTAINERS:
        raise ApiError(400, f"the body must hold at most {MAX_CONTAINERS:,} JSON objects and lists")
    if counter.strings > MAX_STRINGS:
        raise ApiError(400, f"the body must hold at most {MAX_STRINGS:,} JSON strings, counting keys")
    if counter.commas >= MAX_VALUES:  # n commas separate at least n + 1 values
        raise ApiError(400, f"the body must hold at most {MAX_VALUES:,} JSON values")
