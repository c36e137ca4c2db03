"""The `paceline` command as real processes, on free loopback ports."""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, asynccontextmanager, closing, contextmanager, suppress
from http.client import HTTPConnection

import psutil
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

from paceline_services.network.addresses import reserved_port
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
    def __init__(self, log, command, variables):
        self._log = log
        self.address = None  # of its gRPC port, if `started` chose that
        self.descendants = set()  # all that have been seen
        with log.open("w") as output:
            self.popen = psutil.Popen(command, stdout=output, stderr=output, env=_environment() | variables)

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

    def wait_until(self, condition, *needed):
        """Fails as soon as this process ends, or one of the others that are `needed` for the condition."""
        watched = (self, *needed)
        deadline = time.monotonic() + _PATIENCE
        while True:
            for each in watched:
                each.note_descendants()
            ended = any(each.popen.poll() is not None for each in watched)
            if condition():
                return
            assert not ended, logs_of(watched)
            assert time.monotonic() < deadline, logs_of(watched)
            time.sleep(0.1)

    def note_descendants(self):
        with suppress(psutil.NoSuchProcess):
            self.descendants.update(self.popen.children(recursive=True))

    def report(self):
        state = "still runs" if self.popen.poll() is None else f"ended with status {self.popen.returncode}"
        return f"--- {self._log} ({self.address or 'no address'}) {state}\n{self.output}"

    def exit_status(self):
        self.wait_until(lambda: self.popen.poll() is not None)
        return self.popen.returncode

    def interrupt(self):
        self.popen.send_signal(signal.SIGINT)
        return self.exit_status()

    def survivors(self):
        return [each for each in self.descendants if each.is_running()]


def logs_of(processes):
    return "\n".join(each.report() for each in processes)


@contextmanager
def running(log, *command, **variables):
    """Any command. Whatever is left of it when the block ends is killed."""
    process = Process(log, command, variables)
    try:
        yield process
    finally:
        process.note_descendants()
        for each in (process.popen, *process.descendants):
            with suppress(psutil.NoSuchProcess):
                each.kill()
        process.popen.wait()


@contextmanager
def started(folder, *arguments, port=0, command=COMMAND):
    """A `paceline` command that serves. A `port` that is given must be reserved."""
    with ExitStack() as stack:
        port = port or stack.enter_context(reserved_port())
        flags = [f"--grpc-port={port}", "--metrics-port=0"]
        if arguments[0] in ("up", "serve", "gateway"):
            flags.append("--port=0")
        process = stack.enter_context(running(folder / f"{arguments[0]}.log", *command, *arguments, *flags))
        process.address = f"127.0.0.1:{port}"
        yield process


@asynccontextmanager
async def client_of(process):
    async with open_channel(process.address) as channel:
        yield Client(channel)
