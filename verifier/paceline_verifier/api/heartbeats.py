"""The empty messages that tell a gateway that its request is still being worked on."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias, TypeVar

from paceline.internal.v1 import verifier_pb2

_QUICKEST_HEARTBEAT = 0.01

T = TypeVar("T")
Write: TypeAlias = Callable[[verifier_pb2.GenerateResponse], Awaitable[None]]


def heartbeat_seconds(call: verifier_pb2.GenerateRequest) -> float | None:
    """None if the caller wants none."""
    return max(call.heartbeat_seconds, _QUICKEST_HEARTBEAT) if call.heartbeat_seconds > 0 else None


async def with_heartbeats(
    work: Callable[[], Awaitable[T]], write: Write, seconds: float | None, *, until: asyncio.Future[Any]
) -> T | None:
    """The first goes out before the work starts, so that the gateway knows whom to suspect of a crash.

    Returns None if `until` is done before the work.
    """
    if seconds:
        await write(verifier_pb2.GenerateResponse())
    working = asyncio.ensure_future(work())
    try:
        either = [working, until]
        while not (await asyncio.wait(either, timeout=seconds, return_when=asyncio.FIRST_COMPLETED))[0]:
            await write(verifier_pb2.GenerateResponse())
        return working.result() if working.done() else None
    finally:
        working.cancel()
