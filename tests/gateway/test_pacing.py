import asyncio
from types import SimpleNamespace

import pytest

from paceline_gateway import pacing


async def test_a_small_request_passes_a_queue_of_large_ones():
    lock, order = pacing.SizeFairLock(), []

    async def hold(size):
        async with lock.hold(size):
            order.append(size)
            await asyncio.sleep(0)

    await asyncio.gather(*map(hold, [30_000_000] * 5 + [100]))
    assert order.index(100) == 1


@pytest.mark.parametrize(("seconds", "pauses"), [(0.125, [0.125] * 3), (0.001, [])])
async def test_long_blocks_are_followed_by_equal_pauses_and_short_ones_by_none(monkeypatch, seconds, pauses):
    clock, slept = SimpleNamespace(now=0.0), []

    async def sleep(duration):
        slept.append(duration)
        clock.now += duration

    monkeypatch.setattr(pacing, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(pacing, "asyncio", SimpleNamespace(Lock=asyncio.Lock, sleep=sleep))
    pacer = pacing.Pacer()
    for _ in range(4):
        async with pacer.turn(100):
            clock.now += seconds
    assert slept == pauses
