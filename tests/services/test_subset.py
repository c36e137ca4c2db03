import socket
from collections import Counter

import pytest

from paceline_services.network.subset import stable_subset

# Nothing connects to these.
POOL = [f"127.0.2.{number}" for number in range(1, 51)]


async def subset(ips, size=8, key=b"key"):
    async def resolve(host):
        return ips

    return set(await stable_subset(resolve, size, key)("pool"))


async def test_a_small_pool_is_used_whole_and_a_large_one_in_any_order_gives_one_subset():
    assert await subset(POOL[:8] * 2) == set(POOL[:8])
    assert len(await subset(POOL)) == 8
    assert await subset(POOL) == await subset(POOL[::-1])


async def test_an_address_that_comes_or_goes_changes_at_most_one_member():
    whole = await subset(POOL)
    for ip in POOL:
        assert whole - await subset([other for other in POOL if other != ip]) == whole & {ip}


async def test_many_callers_spread_evenly():
    callers = Counter([ip for key in range(500) for ip in await subset(POOL, key=key.to_bytes(2))])
    assert callers.keys() == set(POOL)
    assert 50 < min(callers.values()) <= 80 <= max(callers.values()) < 110


async def test_ipv6_addresses_take_no_place_from_the_ipv4_ones_that_discovery_keeps():
    assert await subset([*POOL, *(f"fd00::{number}" for number in range(50))]) == await subset(POOL)


async def test_a_failed_look_up_reaches_discovery():
    async def resolve(host):
        raise socket.gaierror(socket.EAI_AGAIN, "try again")

    with pytest.raises(socket.gaierror):
        await stable_subset(resolve, 8, b"key")("pool")
