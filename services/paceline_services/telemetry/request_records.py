"""The log line and trace span that a service emits for each request. Neither holds a prompt or output."""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import grpc

from paceline_services.errors import RequestError
from paceline_services.telemetry.tracing import Span

# Its level decides whether requests are logged.
logger = logging.getLogger("paceline.requests")

_FAULTS = ("INTERNAL", "UNAVAILABLE", "UNKNOWN", "DATA_LOSS", "DEADLINE_EXCEEDED")


class RequestRecord:
    def __init__(self, operation: str, request_id: str, traceparent: str) -> None:
        self._operation = operation
        self._start = time.monotonic()
        self.request_id = request_id
        self.span = Span(operation, traceparent)
        self.fields: dict[str, str | int | float] = {}

    @property
    def ids(self) -> dict[str, str]:
        trace = {"trace_id": self.span.trace_id} if self.span.trace_id else {}
        return {"request_id": self.request_id} | trace

    def end(self) -> None:
        self.span.end({"request_id": self.request_id} | self.fields, self.fields.get("code") in _FAULTS)
        if logger.isEnabledFor(logging.INFO):
            fields = self.fields | {"seconds": round(time.monotonic() - self._start, 4)}
            text = " ".join(f"{name}={value}" for name, value in fields.items())
            extra = {"fields": self.ids | {"operation": self._operation} | fields}
            logger.info("%s %s: %s", self._operation, self.request_id, text, extra=extra)


# The request that the current task is serving. Threads from `asyncio.to_thread` inherit it.
current_record: ContextVar[RequestRecord | None] = ContextVar("current_record", default=None)


def current_traceparent() -> str:
    record = current_record.get()
    return record.span.traceparent if record else ""


@contextmanager
def recording(operation: str, request_id: str, traceparent: str) -> Iterator[RequestRecord]:
    """Makes a record current for the block. Its `code` field defaults to the block's final status."""
    record, code = RequestRecord(operation, request_id, traceparent), grpc.StatusCode.UNKNOWN
    token = current_record.set(record)
    try:
        yield record
        code = grpc.StatusCode.OK
    except RequestError as error:
        code = error.status
        raise
    except (asyncio.CancelledError, grpc.aio.InternalError):  # the latter: a write found the caller gone
        code = grpc.StatusCode.CANCELLED
        raise
    finally:
        current_record.reset(token)
        record.fields.setdefault("code", code.name)
        record.end()
