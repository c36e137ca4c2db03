"""Runs uvicorn in the gateway's event loop, on its socket, and leaves signals and the drain to it."""

import asyncio
import socket
import ssl
from collections.abc import AsyncIterator, Generator
from contextlib import asynccontextmanager, contextmanager, suppress

import uvicorn
from starlette.types import ASGIApp

from paceline_services.addresses import listen

# After the drain, the time that finished answers get to leave. Other connections are then cut.
_FLUSH_SECONDS = 0.25
# Longer than clients and load balancers keep an idle connection, so that they are the ones to close it.
_KEEP_ALIVE_SECONDS = 75


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self.accepting = asyncio.Event()

    @contextmanager
    def capture_signals(self) -> Generator[None, None, None]:
        yield

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        try:
            await super().startup(sockets)
        finally:
            self.accepting.set()

    async def close(self) -> None:
        """In place of `shutdown`, which always sleeps, and logs a traceback for each request that it cuts."""
        state = self.server_state
        for server in self.servers:
            server.close()
        for connection in list(state.connections):
            connection.shutdown()
        with suppress(TimeoutError):
            async with asyncio.timeout(_FLUSH_SECONDS):
                while state.connections:  # noqa: ASYNC110 (uvicorn has no event for this)
                    await asyncio.sleep(0.002)
        for connection in list(state.connections):
            connection.transport.abort()
        # Each handler sees its client gone, and cancels its request.
        await asyncio.gather(*state.tasks)


@asynccontextmanager
async def serve_http(
    app: ASGIApp, host: str, port: int, tls: ssl.SSLContext | None = None
) -> AsyncIterator[int]:
    """Serve the app, and yield the bound port."""
    config = uvicorn.Config(
        app,
        interface="asgi3",
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
    )
    config.load()
    config.ssl = tls
    server = _Server(config)
    with listen(host, port, "--port") as listener:
        # Connections inherit this. asyncio sets it only on sockets of its own making, and a chunk would wait.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        task = asyncio.create_task(server.serve([listener]))
        try:
            await server.accepting.wait()
            if not server.started:
                await task
            yield listener.getsockname()[1]
        finally:
            task.cancel()
            if server.started:
                await server.close()
