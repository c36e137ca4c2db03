"""A service with one slow request. As a program it takes `serve`, or `load` or `stall` to hang a thread."""

import asyncio
import sys
import time

from grpc_health.v1 import health_pb2, health_pb2_grpc

from paceline.v1 import generation_pb2 as pb
from paceline.v1 import generation_pb2_grpc
from paceline_services.errors import RequestError, abort
from paceline_services.serving import process
from paceline_services.serving.process import run_service
from paceline_services.settings import ServerSettings
from paceline_services.telemetry.logs import configure_logging


class SlowService(generation_pb2_grpc.GenerationServiceServicer):
    def __init__(self, server):
        self.lifecycle = server.lifecycle
        self.entered = asyncio.Event()
        self.release = asyncio.Event()
        server.add_servicer(
            self,
            generation_pb2_grpc.add_GenerationServiceServicer_to_server,
            pb.DESCRIPTOR.services_by_name["GenerationService"],
        )

    async def run(self):
        await self.lifecycle.set_ready(True)

    async def Generate(self, request, context):
        try:
            with self.lifecycle.admit():
                self.entered.set()
                await self.release.wait()
                return pb.GenerateResponse(id="done")
        except RequestError as error:
            await abort(context, error)


class LoadingService(SlowService):
    async def run(self):
        await asyncio.to_thread(time.sleep, 3600)


class StalledService(LoadingService):
    async def run(self):
        process._EXIT_SECONDS = 0.1
        await self.lifecycle.set_ready(True)
        await super().run()


async def is_serving(channel, name=""):
    reply = await health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=name))
    return reply.status == health_pb2.HealthCheckResponse.SERVING


if __name__ == "__main__":
    configure_logging("slow")
    run_service(
        {"serve": SlowService, "load": LoadingService, "stall": StalledService}[sys.argv[1]], ServerSettings()
    )
