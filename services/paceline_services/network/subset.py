"""Picks a stable subset of a name's addresses, so that a fleet's links grow linearly, not quadratically."""

import hashlib
import heapq

from paceline_services.network.discovery import Resolver


def stable_subset(resolve: Resolver, size: int, key: bytes) -> Resolver:
    """Like `resolve`, with at most `size` addresses for a name. Different keys choose independently.

    This is rendezvous hashing: an address that comes or goes changes at most one member of the subset.
    """

    def rank(ip: str) -> tuple[bool, bytes]:
        # IPv4 first, because discovery drops a name's IPv6 addresses if it has both kinds.
        return ":" in ip, hashlib.sha256(key + ip.encode()).digest()

    async def resolve_some(host: str) -> list[str]:
        return heapq.nsmallest(size, set(await resolve(host)), key=rank)

    return resolve_some
