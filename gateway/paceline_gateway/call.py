"""A request's context (id, API key, trace, deadline), which either API passes to GatewayService."""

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
    # The RPC's name or the HTTP route. It becomes a metric label, so it must never be client-supplied.
    method: str
    request_id: str
    key: Key
    # The caller's W3C `traceparent` header, not yet validated.
    traceparent: str = ""
    # Returns the seconds until the caller's deadline, or None if there is none.
    seconds_left: Callable[[], float | None] = lambda: None
    # Charges the buffered answer's bytes to the tenant's memory budget, until the answer has been sent.
    charge_answer: Charge = lambda size: None
