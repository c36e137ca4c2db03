"""Puts the gateway together."""

from functools import partial

from paceline.v1 import generation_pb2, generation_pb2_grpc
from paceline_gateway.fleet import Fleet
from paceline_gateway.grpc_api import GenerationApi
from paceline_gateway.metrics import GatewayMetrics
from paceline_gateway.settings import GatewaySettings
from paceline_services.discovery import follow_addresses
from paceline_services.process import run_service
from paceline_services.server import Server
from paceline_services.settings import ServerSettings


class Gateway:
    def __init__(self, settings: GatewaySettings, server: Server) -> None:
        self._settings = settings
        metrics = GatewayMetrics(server.registry)
        self.fleet = Fleet(server.lifecycle, metrics, settings.poll_interval)
        server.add_servicer(
            GenerationApi(self.fleet, server.lifecycle, metrics),
            generation_pb2_grpc.add_GenerationServiceServicer_to_server,
            generation_pb2.DESCRIPTOR.services_by_name["GenerationService"],
        )

    async def run(self) -> None:
        await follow_addresses(self._settings.verifiers, self.fleet.follow)


def run(settings: GatewaySettings, server: ServerSettings) -> None:
    run_service(partial(Gateway, settings), server)
