"""Starts, watches and stops the child processes of `up`."""

import asyncio
import os
import signal
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from paceline_cli.failures import Failure
from paceline_cli.flags.keys import KEY_VARIABLES
from paceline_cli.flags.options import VARIABLE_PREFIX

T = TypeVar("T")


class ChildError(Failure):
    """A child ended when it should not have."""


@dataclass(frozen=True)
class Child:
    name: str
    process: asyncio.subprocess.Process

    async def ending(self) -> str:
        """Wait for the child to end, and say how it did."""
        status = await self.process.wait()
        if status == -signal.SIGKILL:
            return f"the {self.name} was killed (SIGKILL), which can mean that memory ran out"
        if status < 0:
            return f"the {self.name} was ended by signal {-status} ({signal.strsignal(-status)})"
        return f"the {self.name} exited with status {status}" + ("; its error is above" if status else "")

    def send(self, number: signal.Signals) -> None:
        if self.process.returncode is None:
            with suppress(ProcessLookupError, PermissionError):  # It has just ended.
                os.killpg(self.process.pid, number)


class Supervisor:
    def __init__(self, stop_timeout: float) -> None:
        self._stop_timeout = stop_timeout
        self._children: list[Child] = []

    async def start(
        self,
        name: str,
        command: Sequence[str],
        variables: Mapping[str, str] | None = None,
        *,
        stdout: int | None = None,
    ) -> Child:
        """Start a child that writes straight to our stderr, so its progress bars work."""
        inherited = {
            key: value
            for key, value in os.environ.items()
            if not key.startswith(VARIABLE_PREFIX) and key not in KEY_VARIABLES
        }
        inherited.pop("RANK", None)  # an inherited RANK would make the verifier wait for other ranks
        process = await asyncio.create_subprocess_exec(
            *command,
            # Never written to: see exit_with_parent.
            stdin=asyncio.subprocess.PIPE,
            stdout=stdout,
            # Ctrl-C then reaches only us, and we stop the children in order.
            start_new_session=True,
            env=inherited | dict(variables or {}),
        )
        self._children.append(child := Child(name, process))
        return child

    def kill(self) -> None:
        for child in self._children:
            child.send(signal.SIGKILL)

    async def stop(self) -> None:
        """Stop the newest child first, so that each drains while those that it depends on still run."""
        for child in reversed(self._children):
            child.send(signal.SIGTERM)
            with suppress(TimeoutError):
                await asyncio.wait_for(child.process.wait(), self._stop_timeout)
            child.send(signal.SIGKILL)
            await child.process.wait()


async def while_alive(children: Sequence[Child], work: Awaitable[T]) -> T:
    """Return the result of `work`, or raise ChildError as soon as one of the children ends."""
    working = asyncio.ensure_future(work)
    endings = [asyncio.create_task(child.ending()) for child in children]
    try:
        await asyncio.wait([working, *endings], return_when=asyncio.FIRST_COMPLETED)
        for ending in endings:
            if ending.done():
                raise ChildError(ending.result())
        return working.result()
    finally:
        for task in (working, *endings):
            task.cancel()


async def supervise(plan: Callable[[Supervisor], Coroutine[Any, Any, None]], stop_timeout: float) -> None:
    """Run `plan` until it ends or a signal comes, then stop its children. A second signal kills them."""
    supervisor = Supervisor(stop_timeout)
    running = asyncio.create_task(plan(supervisor))

    def on_signal() -> None:
        if running.done() or running.cancelling():
            supervisor.kill()
        else:
            running.cancel()

    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under nohup it stays ignored.
        numbers.append(signal.SIGHUP)
    loop = asyncio.get_running_loop()
    for number in numbers:
        loop.add_signal_handler(number, on_signal)
    try:
        await asyncio.wait([running])
    finally:
        await supervisor.stop()
        for number in numbers:
            loop.remove_signal_handler(number)
    if not running.cancelled():
        running.result()
