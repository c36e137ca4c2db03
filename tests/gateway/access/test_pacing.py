import asyncio
import threading
from types import SimpleNamespace

import pytest

from paceline_gateway.access import pacing


async def test_a_small_request_passes_a_queue_of_large_ones():
    lock, order = pacing.SizeFairLock(), []

    async def hold(size):
        async with lock.hold(size):
            order.append(size)
            await asyncio.sleep(0)

    await asyncio.gather(*map(hold, [30_000_000] * 5 + [100]))
    assert order.index(100) == 1


@pytest.mark.parametrize(
    ("size", "seconds", "pauses"), [(10_000, 0.125, [0.125] * 3), (10_000, 0.001, []), (100, 0.125, [])]
)
async def test_only_long_work_on_large_requests_is_followed_by_a_pause(monkeypatch, size, seconds, pauses):
    clock, slept = SimpleNamespace(now=0.0), []

    async def sleep(duration):
        slept.append(duration)
        clock.now += duration

    monkeypatch.setattr(pacing, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(pacing, "asyncio", SimpleNamespace(Lock=asyncio.Lock, sleep=sleep))
    pacer = pacing.Pacer()

    def work():
        clock.now += seconds

    for _ in range(4):
        await pacer.run(size, work)
    assert slept == pauses


@pytest.mark.parametrize(("size", "on_the_loop"), [(10_000, True), (1_000_000, False)])
async def test_only_work_on_a_large_request_leaves_the_event_loop(size, on_the_loop):
    assert (await pacing.Pacer().run(size, threading.get_ident) == threading.get_ident()) is on_the_loop
