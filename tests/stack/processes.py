"""The `paceline` command as real processes, on free loopback ports."""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from http.client import HTTPConnection

import psutil
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

from paceline_services.network.addresses import available_port
from paceline_services.network.transport import open_channel
from tests.stack.harness import Client

COMMAND = (sys.executable, "-m", "paceline_cli")
_PATIENCE = 240  # seconds; it only turns a hang into a failure


def _environment():
    return {name: value for name, value in os.environ.items() if not name.startswith("PACELINE_")}


def paceline(*arguments):
    return subprocess.run(
        [*COMMAND, *arguments], capture_output=True, text=True, timeout=_PATIENCE, env=_environment()
    )


class Process:
    def __init__(self, arguments, log, port=0, command=COMMAND):
        port = port or available_port("127.0.0.1", 0, "--grpc-port")
        self.address, self._log = f"127.0.0.1:{port}", log
        flags = [f"--grpc-port={port}", "--metrics-port=0"]
        if arguments[0] in ("up", "serve", "gateway"):
            flags.append("--port=0")
        self.descendants = set()  # all that have been seen
        with log.open("w") as output:
            self.popen = psutil.Popen(
                [*command, *arguments, *flags],
                stdout=output,
                stderr=output,
                env=_environment(),
            )

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    @property
    def url(self):
        """That of the gateway's HTTP port, once it is open."""
        return re.findall(r"HTTP on (\S+)", self.output)[0]

    def metric(self, name, **labels):
        """The sum of the samples `paceline_<name>` that have these labels."""
        with closing(HTTPConnection(re.findall(r"metrics on http://([^/]+)", self.output)[0])) as connection:
            connection.request("GET", "/metrics")
            families = text_string_to_metric_families(connection.getresponse().read().decode())
        samples = [each for family in families for each in family.samples if each.name == f"paceline_{name}"]
        return sum(each.value for each in samples if labels.items() <= each.labels.items())

    async def health(self, name=""):
        """Whether its --health-port says SERVING."""
        async with open_channel(re.findall(r"health checks on (\S+)", self.output)[0]) as channel:
            reply = await health_pb2_grpc.HealthStub(channel).Check(
                health_pb2.HealthCheckRequest(service=name)
            )
        return reply.status == reply.SERVING

    def wait_until(self, condition):
        deadline = time.monotonic() + _PATIENCE
        while True:
            with suppress(psutil.NoSuchProcess):
                self.descendants.update(self.popen.children(recursive=True))
            ended = self.popen.poll() is not None
            if condition():
                return
            assert not ended, self.output
            assert time.monotonic() < deadline, self.output
            time.sleep(0.1)

    def exit_status(self):
        self.wait_until(lambda: self.popen.poll() is not None)
        return self.popen.returncode

    def interrupt(self):
        self.popen.send_signal(signal.SIGINT)
        return self.exit_status()

    def survivors(self):
        return [each for each in self.descendants if each.is_running()]


@contextmanager
def started(folder, *arguments, **options):
    """A command that serves. Whatever is left of it when the block ends is killed."""
    process = Process(arguments, folder / f"{arguments[0]}.log", **options)
    try:
        yield process
    finally:
        for each in (process.popen, *process.descendants):
            with suppress(psutil.NoSuchProcess):
                each.kill()
        process.popen.wait()


@asynccontextmanager
async def client_of(process):
    async with open_channel(process.address) as channel:
        yield Client(channel)
