"""Runs uvicorn inside the gateway's event loop. The gateway accepts connections and handles signals."""

import asyncio
import logging
import math
import socket
import ssl
from asyncio import sslproto
from collections.abc import AsyncIterator, Generator
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial

import h11
import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from paceline_gateway.http_api.connection_state import BUSY_SHARE, KEEP_ALIVE_SECONDS
from paceline_services.network.addresses import listen
from paceline_services.network.connections import Connection, ConnectionPool
from paceline_services.network.file_descriptors import HTTP_SHARE, descriptors_for
from paceline_services.telemetry.logs import OnceAMinute

# After the drain, the time that finished answers get to leave. Other connections are then cut.
_FLUSH_SECONDS = 0.25
# However few requests may be open, there is room for this many connections.
_MIN_CONNECTIONS = 1024


class _Protocol(H11Protocol):
    def send_400_response(self, msg: str) -> None:
        """A body can turn invalid while its request is being answered. uvicorn would log a traceback."""
        if self.cycle:
            self.cycle.disconnected = True
        with suppress(h11.LocalProtocolError):
            super().send_400_response(msg)
        self.transport.close()


class _Server(uvicorn.Server):
    """Has no socket of its own: it is handed each connection."""

    def __init__(self, config: uvicorn.Config, tls: ssl.SSLContext | None) -> None:
        super().__init__(config)
        self._tls = tls
        self._handshakes: set[asyncio.Task[None]] = set()

    @contextmanager
    def capture_signals(self) -> Generator[None, None, None]:
        yield

    def take(self, connection: Connection) -> None:
        self._handshakes.add(task := asyncio.create_task(self._connect(connection)))
        task.add_done_callback(self._handshakes.discard)

    async def _connect(self, connection: Connection) -> None:
        protocol = partial(_Protocol, self.config, self.server_state, {"connection": connection})
        with suppress(OSError):  # a failed TLS handshake, after which asyncio closes the socket
            await asyncio.get_running_loop().connect_accepted_socket(protocol, connection, ssl=self._tls)

    async def close(self, pool: ConnectionPool) -> None:
        """Replaces uvicorn's `shutdown`, which always sleeps, and logs a traceback per cancelled request."""
        state = self.server_state
        for protocol in list(state.connections):
            if not protocol.transport.is_closing():
                protocol.shutdown()
        with suppress(TimeoutError):
            async with asyncio.timeout(_FLUSH_SECONDS):
                while state.connections:  # noqa: ASYNC110 (uvicorn has no event for this)
                    await asyncio.sleep(0.002)
        for connection in list(pool.open):
            connection.hang_up()
        await asyncio.gather(*self._handshakes)
        for protocol in list(state.connections):
            protocol.transport.abort()
        # Each handler sees its client gone, and cancels its request.
        await asyncio.gather(*state.tasks)


@asynccontextmanager
async def serve_http(
    app: ASGIApp, host: str, port: int, max_open_requests: int, tls: ssl.SSLContext | None = None
) -> AsyncIterator[int]:
    """Serve the app, and yield the bound port. A request's scope has its Connection in `state`."""
    config = uvicorn.Config(
        app,
        interface="asgi3",
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
    )
    config.load()
    server = _Server(config, tls)
    # asyncio allocates this buffer even for an idle TLS connection (default 256 KiB). A record is 16 KiB.
    sslproto.SSLProtocol.max_size = 32 * 1024
    # Where file descriptors are plentiful, this still bounds the memory of connections.
    wanted = max(_MIN_CONNECTIONS, math.ceil(max_open_requests / BUSY_SHARE))
    pool = ConnectionPool("HTTP", min(wanted, descriptors_for(HTTP_SHARE)), server.take)
    with listen(host, port, "--port") as listener, _few_warnings():
        # Accepted sockets inherit this; asyncio sets it only on its own. Nagle would delay stream chunks.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        clock = asyncio.create_task(server.serve([]))  # keeps the Date header current
        try:
            with pool.accepting(listener):
                yield listener.getsockname()[1]
        finally:
            listener.close()
            clock.cancel()
            await server.close(pool)


@contextmanager
def _few_warnings() -> Generator[None, None, None]:
    """uvicorn warns of each invalid request and each request to upgrade, so any client could fill the log."""
    logger, warnings = logging.getLogger("uvicorn.error"), OnceAMinute()

    def keep(record: logging.LogRecord) -> bool:
        return record.levelno != logging.WARNING or warnings.allows(record.msg)

    logger.addFilter(keep)
    try:
        yield
    finally:
        logger.removeFilter(keep)
