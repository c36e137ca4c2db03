"""A service's Prometheus registry and its /metrics endpoint."""

import asyncio
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from prometheus_client import CollectorRegistry, MetricsHandler, PlatformCollector, ProcessCollector

from paceline_services.network.addresses import listen
from paceline_services.network.connections import HEADER_SECONDS, Connection, ConnectionPool
from paceline_services.network.file_descriptors import METRICS_SHARE, descriptors_for
from paceline_services.telemetry.logs import OnceAMinute

logger = logging.getLogger(__name__)

# Kept low, because each connection gets a thread.
_MAX_CONNECTIONS = 16

# Seconds, from one token on a GPU to a long answer on a CPU.
LATENCY_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300)


def new_registry() -> CollectorRegistry:
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    PlatformCollector(registry=registry)
    return registry


class _Scrape(MetricsHandler):
    """Answers one connection in its own thread, so that collecting does not hold the event loop."""

    def __init__(self, connection: Connection, endpoint: "_Endpoint") -> None:
        self.registry = endpoint.registry
        self._endpoint = endpoint
        super().__init__(connection, connection.getpeername(), None)  # type: ignore[arg-type]

    def do_GET(self) -> None:
        self._endpoint.on_loop(self.request.mark_busy)
        super().do_GET()


class _Endpoint:
    def __init__(self, registry: CollectorRegistry) -> None:
        self.registry = registry
        self._loop = asyncio.get_running_loop()
        self._failures = OnceAMinute()

    def take(self, connection: Connection) -> None:
        connection.settimeout(HEADER_SECONDS)
        threading.Thread(target=self._answer, args=[connection], name="metrics", daemon=True).start()

    def on_loop(self, call: Callable[[], None]) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(call)

    def _answer(self, connection: Connection) -> None:
        try:
            with suppress(OSError):  # the scraper has left, or was hung up on
                _Scrape(connection, self)
        except Exception as error:
            if self._failures.allows(type(error).__name__):
                logger.warning("a request for metrics failed: %r", error)
        finally:
            self.on_loop(connection.close)


@contextmanager
def serve_metrics(registry: CollectorRegistry, host: str, port: int) -> Iterator[int]:
    """Serve the registry over HTTP, and yield the bound port."""
    limit = min(_MAX_CONNECTIONS, descriptors_for(METRICS_SHARE))
    pool = ConnectionPool("metrics", limit, _Endpoint(registry).take)
    with listen(host, port, "--metrics-port") as listener, pool.accepting(listener):
        yield listener.getsockname()[1]
