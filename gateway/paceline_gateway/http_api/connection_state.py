"""Marks an HTTP request's connection as idle (evictable) or busy, and times out stalled bodies."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from starlette.datastructures import Headers
from starlette.types import Message, Receive, Scope, Send

from paceline_gateway.http_api.errors import ApiError, in_openai_terms
from paceline_services.errors import overloaded
from paceline_services.network.connections import HEADER_SECONDS, Connection

# Longer than clients and load balancers keep an idle connection, so that they are the ones to close it.
KEEP_ALIVE_SECONDS = 75
# The fraction of connections that may be busy with requests. The rest stay available for health checks.
BUSY_SHARE = 3 / 4
# A body has stalled if this many bytes take longer than this to arrive.
_STALL_BYTES, _STALL_SECONDS = 1024, 10.0


class ConnectionTracker:
    """Wraps one request's ASGI `receive` and `send`. Busy lasts from the body's end to the response's."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._connection: Connection = scope["state"]["connection"]
        self._receive = receive
        self._send = send
        headers = Headers(scope=scope)
        self._has_body = "transfer-encoding" in headers or headers.get("content-length", "0") != "0"
        self._received = False
        self._answered = False
        self._bytes_due, self._seconds_left = _STALL_BYTES, _STALL_SECONDS
        self._connection.mark_idle(KEEP_ALIVE_SECONDS)

    @contextmanager
    def queued(self) -> Iterator[None]:
        self._connection.mark_queued()
        try:
            yield
        finally:
            self._connection.mark_idle(KEEP_ALIVE_SECONDS)

    async def receive(self) -> Message:
        """Raises ApiError."""
        if self._received:
            return await self._receive()
        message = await self._receive_in_time()
        if not message.get("more_body"):
            self._received = True
            if message["type"] == "http.request":
                self._begin_work()
        return message

    async def send(self, message: Message) -> None:
        await self._send(message)
        # Mark it idle here, not in `end`: the next request may begin before this handler returns.
        if message["type"] == "http.response.body" and not message.get("more_body"):
            self._answered = True
            # The rest of an unread body is discarded for a while, so that its sender can read the answer.
            unread = self._has_body and not self._received
            self._connection.mark_idle(HEADER_SECONDS if unread else KEEP_ALIVE_SECONDS)

    def end(self) -> None:
        """Sets a deadline after a cut-off response: uvicorn would wait for the client to read the rest."""
        if not self._answered:
            self._connection.mark_idle(HEADER_SECONDS)

    async def _receive_in_time(self) -> Message:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + self._seconds_left
        try:
            async with asyncio.timeout_at(deadline):
                message = await self._receive()
        except TimeoutError:
            raise ApiError(
                408,
                f"the body stalled: less than {_STALL_BYTES:,} bytes of it came in {_STALL_SECONDS:g} s",
                headers={"connection": "close"},
            ) from None
        self._seconds_left = deadline - loop.time()
        self._bytes_due -= len(message.get("body", b""))
        if self._bytes_due <= 0:
            self._bytes_due, self._seconds_left = _STALL_BYTES, _STALL_SECONDS
            self._connection.mark_idle(KEEP_ALIVE_SECONDS)
        return message

    def _begin_work(self) -> None:
        pool = self._connection.pool
        if len(pool.busy) >= (limit := int(pool.limit * BUSY_SHARE)):
            with in_openai_terms():
                raise overloaded(
                    f"the gateway has file descriptors for only {limit:,} open HTTP requests (ulimit -n)"
                )
        self._connection.mark_busy()
