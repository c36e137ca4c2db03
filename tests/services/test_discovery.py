import asyncio
import socket
from contextlib import asynccontextmanager

from paceline_services.network.discovery import follow_addresses
from tests.services.eventually import eventually


class Directory:
    """A scripted DNS, and a record of the followers. Nothing connects to the addresses."""

    def __init__(self, **records):
        self.records = records
        self.look_ups = 0
        self.started = []
        self.live = set()

    async def resolve(self, host):
        self.look_ups += 1
        if isinstance(self.records[host], OSError):
            raise self.records[host]
        return self.records[host]

    async def follow(self, address, host):
        self.started.append(address)
        self.live.add(address)
        try:
            await asyncio.Future()
        finally:
            self.live.remove(address)

    @asynccontextmanager
    async def following(self, *targets):
        task = asyncio.create_task(
            follow_addresses(targets, self.follow, interval=0.001, resolve=self.resolve)
        )
        yield
        task.cancel()
        await asyncio.wait([task])


async def test_followers_come_and_go_with_their_addresses():
    dns = Directory(pool=["127.0.0.2", "127.0.0.3"])
    async with dns.following("pool:1"):
        await eventually(lambda: len(dns.live) == 2)
        dns.records["pool"] = ["127.0.0.3", "127.0.0.4"]
        await eventually(lambda: dns.live == {"127.0.0.3:1", "127.0.0.4:1"})
    assert dns.started == ["127.0.0.2:1", "127.0.0.3:1", "127.0.0.4:1"]
    assert not dns.live


async def test_one_server_under_two_families_or_names_is_followed_once():
    dns = Directory(localhost=["::1", "127.0.0.1"], alias=["127.0.0.1"], only6=["::1"])
    async with dns.following("localhost:1", "alias:1", "only6:2"):
        await eventually(lambda: dns.look_ups > 9)
    assert dns.started == ["127.0.0.1:1", "[::1]:2"]


async def test_a_dns_outage_keeps_the_addresses_and_an_unknown_name_shows_as_itself():
    dns = Directory(pool=["127.0.0.2"])
    async with dns.following("pool:1"):
        await eventually(lambda: dns.live)
        dns.records["pool"], dns.look_ups = socket.gaierror(socket.EAI_AGAIN, "try again"), 0
        await eventually(lambda: dns.look_ups > 3)
        assert dns.live == {"127.0.0.2:1"}
        dns.records["pool"] = socket.gaierror(socket.EAI_NONAME, "unknown")
        await eventually(lambda: dns.live == {"pool:1"})


async def test_a_follower_that_crashes_is_logged_and_started_again(caplog):
    class Crashing(Directory):
        async def follow(self, address, host):
            self.started.append(address)
            raise RuntimeError("boom")

    dns = Crashing(pool=["127.0.0.2"])
    async with dns.following("pool:1"):
        await eventually(lambda: len(dns.started) > 1)
    assert "boom" in caplog.text
