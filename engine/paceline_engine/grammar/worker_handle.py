"""The service's handle on one worker process. `worker.py` is the code that runs inside it."""

import asyncio
import socket
import subprocess
import sys
from contextlib import suppress
from typing import Any

import psutil

from paceline_engine.grammar.protocol import HEADER, decode, encode

# -P keeps the current folder off the import path.
_COMMAND = (sys.executable, "-P", "-m", "paceline_engine.grammar.worker")


class WorkerLost(Exception):
    """A worker has crashed, has passed a limit, or could not be started."""


class Worker:
    """A worker process, which takes one call at a time. A cancelled or failed call kills the process."""

    def __init__(self, connection: socket.socket, parent: "Worker | None" = None) -> None:
        self._connection = connection
        self.parent = parent  # its process outlives this one, even after `close`
        self._process: psutil.Process | None = None
        self._initial_memory = 0
        self.reniced = False

    @classmethod
    def root(cls) -> tuple["Worker", subprocess.Popen[bytes]]:
        """Starts the root worker, in its own session so that Ctrl-C does not kill it during the drain."""
        ours, theirs = socket.socketpair()
        with theirs:
            process = subprocess.Popen(_COMMAND, stdin=theirs.fileno(), start_new_session=True)
        ours.setblocking(False)
        return cls(ours), process

    async def fork(self) -> "Worker":
        """Raises WorkerLost. Unlike `call`, this is safe to cancel, and to run several times at once."""
        try:
            ours, theirs = socket.socketpair()
        except OSError as error:
            raise WorkerLost from error
        ours.setblocking(False)
        child = Worker(ours, parent=self)
        with theirs, suppress(OSError):  # on failure `theirs` closes, so the call below sees EOF
            socket.send_fds(self._connection, [b"."], [theirs.fileno()])
        pid = await child.call(None)
        with suppress(psutil.Error):
            child._process = psutil.Process(pid)
        child._initial_memory = child.memory()
        return child

    async def call(self, message: Any) -> Any:
        """Sends the message, unless it is None, and returns the next reply. Raises WorkerLost."""
        try:
            if message is not None:
                await asyncio.get_running_loop().sock_sendall(self._connection, encode(message))
            return decode(await self._read(*HEADER.unpack(await self._read(HEADER.size))))
        except BaseException as error:
            self.kill()
            self.close()
            if isinstance(error, OSError | EOFError):
                raise WorkerLost from error
            raise

    @property
    def alive(self) -> bool:
        """Valid only between calls, when the socket is readable only if the worker has exited."""
        try:
            self._connection.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def memory(self) -> int:
        """The bytes by which it has grown since the fork."""
        with suppress(psutil.Error):
            return self._process.memory_info().vms - self._initial_memory if self._process else 0
        return 0

    def cpu_seconds(self) -> float:
        with suppress(psutil.Error):
            return sum(self._process.cpu_times()[:2]) if self._process else 0.0
        return 0.0

    def renice(self, niceness: int) -> None:
        self.reniced = True
        with suppress(psutil.Error):
            if self._process and self._process.nice() < niceness:
                self._process.nice(niceness)

    def kill(self) -> None:
        """Kills the process. A call in progress raises WorkerLost."""
        with suppress(psutil.Error):
            if self._process:
                self._process.kill()

    def close(self) -> None:
        """Call only between calls. The process exits once its children have."""
        self._connection.close()

    async def _read(self, size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
            if not (part := await asyncio.get_running_loop().sock_recv(self._connection, size - len(data))):
                raise EOFError
            data += part
        return bytes(data)
