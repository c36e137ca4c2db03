"""Accepts a port's connections up to a limit, and evicts idle ones to make room for new ones."""

import asyncio
import errno
import logging
import socket
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice

from paceline_services.telemetry.logs import OnceAMinute

logger = logging.getLogger(__name__)

# The time allowed for a new connection's TLS handshake and request headers together.
HEADER_SECONDS = 10.0
_BACKLOG = 2048
# The most connections that are accepted, or evicted, in one turn of the event loop.
_BATCH = 64
_PAUSE_SECONDS = 0.005
# A new connection cannot be evicted during a grace period, so that it can send its request. The period scales
# with the pool's size, so that even a small pool can turn over 1,000 connections a second.
_GRACE_SECONDS_PER_SLOT, _MAX_GRACE_SECONDS = 0.001, 0.25
_EXHAUSTED = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)


class Connection(socket.socket):
    """An accepted socket, in one of three states: idle (waiting for its client), queued or busy.

    Call `close` and the methods defined here only from the event loop.
    """

    def __init__(self, accepted: socket.socket, pool: "ConnectionPool") -> None:
        super().__init__(accepted.family, accepted.type, accepted.proto, accepted.detach())
        self.pool = pool
        self._deadline: asyncio.TimerHandle | None = None

    def mark_idle(self, seconds: float | None) -> None:
        """Hang up after `seconds`, or sooner if the pool is full."""
        if self._reset():
            loop = asyncio.get_running_loop()
            self.pool.idle[self] = loop.time()
            if seconds is not None:
                self._deadline = loop.call_later(seconds, self.hang_up)

    def mark_busy(self) -> None:
        if self._reset():
            self.pool.busy.add(self)

    def mark_queued(self) -> None:
        """For a short wait inside the server: the connection is neither evictable nor counted as busy."""
        self._reset()

    def hang_up(self) -> None:
        """Shuts the socket down. Its reader or writer then sees EOF, and closes it."""
        self._reset()
        with suppress(OSError):  # the client has hung up first
            self.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._reset()
        self.pool.open.discard(self)
        super().close()

    def _reset(self) -> bool:
        """Forget the state, and say whether the socket is still open."""
        if self._deadline:
            self._deadline.cancel()
            self._deadline = None
        self.pool.idle.pop(self, None)
        self.pool.busy.discard(self)
        return self in self.pool.open


class ConnectionPool:
    """Holds at most `limit` connections. When it is full, those idle longest are evicted."""

    def __init__(self, name: str, limit: int, serve: Callable[[Connection], None]) -> None:
        self.limit = limit
        self.open: set[Connection] = set()
        self.busy: set[Connection] = set()
        # When each became idle, oldest first.
        self.idle: OrderedDict[Connection, float] = OrderedDict()
        self._name = name
        self._serve = serve
        self._loop = asyncio.get_running_loop()
        self._pause: asyncio.TimerHandle | None = None
        self._warnings = OnceAMinute()

    @contextmanager
    def accepting(self, listener: socket.socket) -> Iterator[None]:
        listener.setblocking(False)
        listener.listen(_BACKLOG)
        self._watch(listener)
        try:
            yield
        finally:
            self._loop.remove_reader(listener)
            if self._pause:
                self._pause.cancel()

    def _watch(self, listener: socket.socket) -> None:
        self._loop.add_reader(listener, self._accept, listener)

    def _accept(self, listener: socket.socket) -> None:
        if (room := self.limit - len(self.open)) <= 0:
            self._make_room(listener, f"has its limit of {self.limit:,} connections")
        for _ in range(min(room, _BATCH)):
            try:
                accepted, _ = listener.accept()
            except OSError as error:  # most often, nobody else is waiting
                if error.errno in _EXHAUSTED:
                    self._make_room(listener, f"cannot take a connection ({error.strerror})")
                return
            self.open.add(connection := Connection(accepted, self))
            connection.mark_idle(HEADER_SECONDS)
            self._serve(connection)

    def _make_room(self, listener: socket.socket, cause: str) -> None:
        if self._warnings.allows(cause):
            logger.warning("the %s port %s; closing those that have been idle longest", self._name, cause)
        grace = min(self.limit * _GRACE_SECONDS_PER_SLOT, _MAX_GRACE_SECONDS)
        for connection, since in list(islice(self.idle.items(), min(_BATCH, self.limit // 2))):
            if self._loop.time() - since >= grace:
                connection.hang_up()
        # Pause the listener: it stays readable while the pool is full, so the loop would spin.
        self._loop.remove_reader(listener)
        self._pause = self._loop.call_later(_PAUSE_SECONDS, self._watch, listener)
