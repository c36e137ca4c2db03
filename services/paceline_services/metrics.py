"""A service's Prometheus registry and its /metrics endpoint."""

import asyncio
import socket
import socketserver
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from prometheus_client import CollectorRegistry, MetricsHandler, PlatformCollector, ProcessCollector

from paceline_services.addresses import listen

# Seconds, from one token on a GPU to a long answer on a CPU.
LATENCY_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300)


def new_registry() -> CollectorRegistry:
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    PlatformCollector(registry=registry)
    return registry


class _Endpoint(socketserver.ThreadingMixIn, socketserver.BaseServer):
    """Answers each scrape in a thread. The event loop accepts, so nothing polls and closing is instant."""

    daemon_threads = True

    def shutdown_request(self, request: Any) -> None:
        request.close()

    def accept(self, listener: socket.socket) -> None:
        try:
            connection, peer = listener.accept()
        except OSError:  # The scraper has already left.
            return
        connection.settimeout(10)
        self.process_request(connection, peer)


@contextmanager
def serve_metrics(registry: CollectorRegistry, host: str, port: int) -> Iterator[int]:
    """Serve the registry over HTTP, and yield the bound port."""
    loop = asyncio.get_running_loop()
    with listen(host, port, "--metrics-port") as listener:
        listener.setblocking(False)
        endpoint = _Endpoint(listener.getsockname(), MetricsHandler.factory(registry))
        loop.add_reader(listener, endpoint.accept, listener)
        try:
            yield listener.getsockname()[1]
        finally:
            loop.remove_reader(listener)
