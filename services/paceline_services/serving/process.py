"""Runs a service as a process's main program: signal handling and exit."""

import asyncio
import gc
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from paceline_services.network.addresses import join_address
from paceline_services.network.file_descriptors import raise_descriptor_limit
from paceline_services.serving.server import Server, Service, serving
from paceline_services.settings import ServerSettings
from paceline_services.telemetry.json_logs import adopt_library_loggers

logger = logging.getLogger(__name__)

# After the drain, the time that threads get to end. The thread of a stalled step never would.
_EXIT_SECONDS = 5.0


def run_service(build: Callable[[Server], Service], settings: ServerSettings) -> None:
    """Serve until SIGTERM or SIGINT, drain, and return. Raises SetupError, or what the service raises.

    A second signal, or one that comes before the service was ever ready, ends the process at once with
    status 0: a thread that downloads or loads a model cannot be interrupted, and Python would wait for it.
    """
    if settings.log_format == "json":
        adopt_library_loggers()
    raise_descriptor_limit()
    gc.freeze()  # full collections block the event loop, so exclude the libraries' objects
    asyncio.run(_serve(build, settings))


async def _serve(build: Callable[[Server], Service], settings: ServerSettings) -> None:
    loop = asyncio.get_running_loop()
    stop: asyncio.Future[None] = loop.create_future()

    async with serving(build, settings) as running:

        def on_signal() -> None:
            if stop.done() or running.task.cancelling():
                _exit_now()
            elif running.lifecycle.was_ready:
                stop.set_result(None)
            else:  # cancelling the service first lets it end its worker processes
                running.task.add_done_callback(lambda _: _exit_now())
                running.task.cancel()

        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, on_signal)
        logger.info(
            "gRPC on %s, metrics on http://%s/metrics",
            join_address(settings.host, running.grpc_port),
            join_address(settings.host, running.metrics_port),
        )
        if running.health_port:
            logger.info("health checks on %s", join_address(settings.host, running.health_port))
        await running.watch(stop)
        logger.info("stopping; open requests have %g s to finish", settings.drain_timeout)
    last_resort = threading.Timer(_EXIT_SECONDS, _exit_now)
    last_resort.daemon = True
    last_resort.start()


def _exit_now() -> NoReturn:
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(0)


def volunteer_for_oom_kill() -> None:
    """When memory runs out, Linux then kills this process before a larger one. It needs no privilege."""
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
