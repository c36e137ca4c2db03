"""Puts the gateway together."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from paceline.v1 import generation_pb2
from paceline_gateway.access.admission import Admission
from paceline_gateway.access.keys import read_keys
from paceline_gateway.failover.retry import Failover
from paceline_gateway.fleet.registry import Fleet
from paceline_gateway.grpc_api import GenerationApi
from paceline_gateway.http_api.listener import serve_http
from paceline_gateway.http_api.middleware import HttpApi
from paceline_gateway.metrics import GatewayMetrics
from paceline_gateway.service import GatewayService
from paceline_gateway.settings import GatewaySettings
from paceline_services.network.addresses import join_address, local_address
from paceline_services.network.discovery import follow_addresses
from paceline_services.network.tls import public_identity
from paceline_services.serving.process import run_service
from paceline_services.serving.request_parsing import add_undecoded
from paceline_services.serving.server import Server
from paceline_services.settings import ServerSettings

logger = logging.getLogger(__name__)


class Gateway:
    # Once the ports are open: the HTTP port, and its URL for a client on this machine.
    http_port: int
    http_url: str

    def __init__(self, settings: GatewaySettings, server: Server) -> None:
        self._settings = settings
        keys = read_keys(settings.api_keys, settings.api_key_file)
        self._identity = public_identity(settings.ssl_certfile, settings.ssl_keyfile)
        server.guard(self._identity, "" if keys else "--api-key or --api-key-file")
        metrics = GatewayMetrics(server.registry)
        self.fleet = Fleet(server.lifecycle, metrics, settings, server.peer_credentials)
        service = GatewayService(
            self.fleet, Failover(self.fleet, metrics, settings.resume_wait), server.lifecycle, metrics
        )
        admission = Admission(keys, settings, server.lifecycle, metrics)
        descriptor = generation_pb2.DESCRIPTOR.services_by_name["GenerationService"]
        server.add_servicer(
            GenerationApi(service, admission, metrics), partial(add_undecoded, service=descriptor), descriptor
        )
        server.add_listener(
            partial(self._listen, HttpApi(service, admission, metrics, settings.allowed_origins))
        )

    @asynccontextmanager
    async def _listen(self, api: HttpApi, host: str) -> AsyncIterator[None]:
        scheme, tls = ("https", self._identity.context) if self._identity else ("http", None)
        port, requests = self._settings.port, self._settings.max_open_requests
        async with serve_http(api, host, port, requests, tls) as self.http_port:
            self.http_url = f"{scheme}://{local_address(host, self.http_port)}"
            logger.info("HTTP on %s://%s", scheme, join_address(host, self.http_port))
            yield

    async def run(self) -> None:
        await follow_addresses(self._settings.verifiers, self.fleet.follow)


def run(settings: GatewaySettings, server: ServerSettings) -> None:
    run_service(partial(Gateway, settings), server)
