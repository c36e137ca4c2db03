"""Service discovery by polling DNS. gRPC never polls it, so new replicas would go unnoticed."""

import asyncio
import logging
import socket
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from typing import Any, NoReturn

from paceline_services.network.addresses import join_address, split_address

logger = logging.getLogger(__name__)

# Maps a host name to its IP addresses, or raises OSError.
Resolver = Callable[[str], Awaitable[Iterable[str]]]
# Takes an address, and the host name that led to it.
Follow = Callable[[str, str], Coroutine[Any, Any, None]]


async def resolve_host(host: str) -> list[str]:
    records = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return [str(record[4][0]) for record in records]


async def follow_addresses(
    targets: Sequence[str],
    follow: Follow,
    *,
    interval: float = 5.0,
    resolve: Resolver = resolve_host,
) -> NoReturn:
    """Keep one `follow` task running for each address of the HOST:PORT targets, until cancelled.

    A task is cancelled when its address leaves DNS, and restarted at the next look-up if it ends by itself. A
    name that does not resolve is passed to `follow` unchanged, so that it shows up as an unreachable server.
    """
    addresses = {target: {target} for target in targets}
    tasks: dict[str, asyncio.Task[None]] = {}
    async with asyncio.TaskGroup() as group:
        while True:
            found = await asyncio.gather(*(_look_up(*entry, resolve) for entry in addresses.items()))
            addresses = dict(zip(addresses, found, strict=True))
            wanted = {each: split_address(target)[0] for target, some in addresses.items() for each in some}
            for address in tasks.keys() - wanted.keys():
                tasks.pop(address).cancel()
            for address in sorted(wanted):
                if address not in tasks or tasks[address].done():
                    tasks[address] = group.create_task(_contain(follow, address, wanted[address]))
            await asyncio.sleep(interval)


async def _look_up(target: str, previous: set[str], resolve: Resolver) -> set[str]:
    host, port = split_address(target)
    try:
        ips = set(await resolve(host))
    except (OSError, UnicodeError) as error:
        # During a DNS outage the servers may be fine, so keep the previous addresses.
        temporary = isinstance(error, OSError) and error.errno == socket.EAI_AGAIN
        return previous if temporary else {target}
    # A name with both families (localhost, a dual-stack pod) lists each server twice.
    ipv4 = {ip for ip in ips if ":" not in ip}
    return {join_address(ip, port) for ip in ipv4 or ips} or {target}


async def _contain(follow: Follow, address: str, host: str) -> None:
    try:
        await follow(address, host)
    except Exception:
        logger.exception("the link to %s failed and will start again", address)
