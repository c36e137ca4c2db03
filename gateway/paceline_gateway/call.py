"""What the core learns of a request from the API that it came through."""

import re
import uuid
from collections.abc import Callable
from dataclasses import dataclass

from paceline_gateway.access.byte_budget import Charge
from paceline_gateway.access.keys import Key
from paceline_services.errors import invalid_argument

REQUEST_ID_KEY = "x-request-id"
_REQUEST_ID = re.compile("[ -~]{1,128}")


def request_id(given: str | bytes | None = None) -> str:
    """The caller's id for its request, or a new one."""
    if not given:
        return uuid.uuid4().hex
    if not isinstance(given, str) or not _REQUEST_ID.fullmatch(given):
        raise invalid_argument(REQUEST_ID_KEY, "must be at most 128 printable ASCII characters")
    return given


@dataclass(frozen=True, kw_only=True)
class Call:
    # The RPC's name or the HTTP route. It is a metric label, so it is never a client's text.
    method: str
    request_id: str
    key: Key
    # The caller's span, unchecked.
    traceparent: str = ""
    # Until the caller's deadline, if it has one.
    seconds_left: Callable[[], float | None] = lambda: None
    # Counts what the gateway holds of the answer against the tenant's budget, until it has been sent.
    charge_answer: Charge = lambda size: None
