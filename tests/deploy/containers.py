"""Containers without a container engine: local processes in a network that has only loopback.

Each gets an address of its own in place of 0.0.0.0, folders in place of its mounts, a root file system that
it cannot write to, and a real DNS server whose records the test changes.
"""

import ctypes
import json
import os
import re
import signal
import sys
import urllib.request
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import pytest

from tests.deploy.programs import PATIENCE, attempt, background, run, wait_for

_CLONE_NEWNET = 0x40000000
_DNS = "127.0.0.11"
# "bind" limits the remount to this namespace's view of the file system.
_CONFINE = (
    'mount --bind "$1" /etc/resolv.conf && mount --bind "$2" "$2" && mount -o remount,bind,ro / '
    '&& shift 2 && exec "$@"'
)
_LOG_TAIL = 6000  # characters
_HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass
class Container:
    command: list
    environment: dict
    # From the path inside to the folder here, or to None for an empty one.
    mounts: dict = field(default_factory=dict)


class Instance:
    def __init__(self, container, ip, folder, resolver):
        self.ip, self.log = ip, folder.with_suffix(".log")
        self.stopped = False  # by the test
        self._container, self._folder, self._resolver = container, folder, resolver
        self._mounts = {path: given or folder / path[1:] for path, given in container.mounts.items()}
        for path in self._mounts.values():
            path.mkdir(parents=True, exist_ok=True)

    def _local(self, text):
        text = re.sub(r"\b(0\.0\.0\.0|127\.0\.0\.1)\b", self.ip, text)
        for inside, here in self._mounts.items():
            if inside != "/tmp":  # the test's own files are there
                text = re.sub(rf"(^|=){inside}(?=/|$)", rf"\g<1>{here}", text)
        return text

    def _confined(self, command):
        environment = {name: self._local(value) for name, value in self._container.environment.items()}
        environment |= {name: os.environ[name] for name in ("PYTHONPATH",) if name in os.environ}
        environment |= dict.fromkeys(["HOME", "TMPDIR"], str(self._mounts["/tmp"]))
        environment["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        shell = ["sh", "-c", _CONFINE, "sh", self._resolver, self._folder]
        return ["unshare", "--mount", *shell, *map(self._local, command)], environment

    @contextmanager
    def running(self):
        command, environment = self._confined(self._container.command)
        with background(self.log, *command, env=environment, cwd="/") as self.process:
            try:
                yield self
            finally:
                with suppress(psutil.NoSuchProcess):
                    if self.process.poll() is None:
                        for child in psutil.Process(self.process.pid).children(recursive=True):
                            child.kill()

    def execute(self, *command):
        command, environment = self._confined(command)
        return attempt(*command, env=environment, cwd="/")

    def stop(self):
        self.stopped = True
        self.process.terminate()
        return self.process.wait(PATIENCE)

    def records(self):
        return [json.loads(line) for line in self.log.read_text().splitlines()]

    def fetch(self, port, path, body=None, headers=None):
        data = None if body is None else json.dumps(body).encode()
        headers = {"content-type": "application/json"} | (headers or {})
        request = urllib.request.Request(f"http://{self.ip}:{port}{path}", data, headers)
        with _HTTP.open(request, timeout=PATIENCE) as response:
            return response.read().decode()


class Network:
    def __init__(self, folder, stack):
        self._folder, self._stack = folder, stack
        self._instances, self._names = [], {}
        self._resolver, self._hosts = folder / "resolv.conf", folder / "hosts"
        self._resolver.write_text(f"nameserver {_DNS}\n")
        self._hosts.touch()
        flags = ["--no-daemon", "--conf-file=/dev/null", "--no-resolv", "--no-hosts", "--local=/#/"]
        flags += ["--bind-interfaces", f"--listen-address={_DNS}", f"--addn-hosts={self._hosts}"]
        log = folder / "dnsmasq.log"
        self._dns = stack.enter_context(background(log, "dnsmasq", *flags))
        wait_for(lambda: str(self._hosts) in log.read_text(), log.read_text)

    def start(self, name, container):
        number = len(self._instances) + 1
        instance = Instance(container, f"127.0.1.{number}", self._folder / f"{name}-{number}", self._resolver)
        self._instances.append(instance)
        return self._stack.enter_context(instance.running())

    def wait_for(self, condition, explain=lambda: ""):
        """Fails at once, and with its log, if an instance ends that the test has not stopped."""

        def logs(instances):
            return "".join(
                f"\n--- {each.log.name}\n{each.log.read_text()[-_LOG_TAIL:]}" for each in instances
            )

        def while_alive():
            ended = [each for each in self._instances if not each.stopped and each.process.poll() is not None]
            assert not ended, logs(ended)
            return condition()

        return wait_for(while_alive, lambda: f"{explain()}{logs(self._instances)}")

    def publish(self, name, instances):
        """From now on, the name has these instances' addresses and no others."""
        self._names[name] = [each.ip for each in instances]
        self._hosts.write_text("".join(f"{ip} {name}\n" for name, ips in self._names.items() for ip in ips))
        self._dns.send_signal(signal.SIGHUP)


@contextmanager
def private_network(folder):
    """Moves this thread, and what it starts, into a new network namespace. gRPC's threads stay outside."""
    libc = ctypes.CDLL(None, use_errno=True)
    with Path("/proc/thread-self/ns/net").open() as outside, ExitStack() as stack:
        if libc.unshare(_CLONE_NEWNET):
            pytest.skip(f"a network namespace needs root: {os.strerror(ctypes.get_errno())}")
        stack.callback(libc.setns, outside.fileno(), _CLONE_NEWNET)
        run("ip", "link", "set", "lo", "up")
        yield Network(folder, stack)
