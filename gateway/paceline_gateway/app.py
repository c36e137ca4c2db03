"""Puts the gateway together."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from paceline.v1 import generation_pb2, generation_pb2_grpc
from paceline_gateway.core import Core
from paceline_gateway.fleet import Fleet
from paceline_gateway.grpc_api import GenerationApi
from paceline_gateway.http_api.edge import HttpApi
from paceline_gateway.http_api.listener import serve_http
from paceline_gateway.metrics import GatewayMetrics
from paceline_gateway.settings import GatewaySettings
from paceline_services.addresses import join_address, local_address
from paceline_services.discovery import follow_addresses
from paceline_services.process import run_service
from paceline_services.server import Server
from paceline_services.settings import ServerSettings

logger = logging.getLogger(__name__)


class Gateway:
    # Once the ports are open: the HTTP port, and its URL for a client on this machine.
    http_port: int
    http_url: str

    def __init__(self, settings: GatewaySettings, server: Server) -> None:
        self._settings = settings
        metrics = GatewayMetrics(server.registry)
        self.fleet = Fleet(server.lifecycle, metrics, settings.poll_interval)
        core = Core(self.fleet, server.lifecycle, metrics)
        server.add_servicer(
            GenerationApi(core),
            generation_pb2_grpc.add_GenerationServiceServicer_to_server,
            generation_pb2.DESCRIPTOR.services_by_name["GenerationService"],
        )
        server.add_listener(partial(self._listen, HttpApi(core, metrics)))

    @asynccontextmanager
    async def _listen(self, api: HttpApi, host: str) -> AsyncIterator[None]:
        async with serve_http(api, host, self._settings.port) as self.http_port:
            self.http_url = f"http://{local_address(host, self.http_port)}"
            logger.info("HTTP on http://%s", join_address(host, self.http_port))
            yield

    async def run(self) -> None:
        await follow_addresses(self._settings.verifiers, self.fleet.follow)


def run(settings: GatewaySettings, server: ServerSettings) -> None:
    run_service(partial(Gateway, settings), server)
