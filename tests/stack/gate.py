"""Control over a verifier's forward passes, so that a test can act at a known moment."""

import asyncio
import threading
import time
from contextlib import contextmanager

from tests.services.eventually import eventually


class Gate:
    def __init__(self, run, when):
        self._run, self._when = run, when
        self._reached, self._open = threading.Event(), threading.Event()

    def __call__(self, spans, moves):
        if self._when(spans):
            self._reached.set()
            self._open.wait()
        return self._run(spans, moves)

    async def reached(self):
        await eventually(self._reached.is_set)

    def open(self):
        self._open.set()


@contextmanager
def holding(stack, when=lambda spans: True):
    """The first step whose spans satisfy `when` lasts until the block ends."""
    runner = stack.verifier.service.api.loaded.loop.runner
    run = runner.run
    runner.run = gate = Gate(run, when)
    try:
        yield gate
    finally:
        runner.run = run
        gate.open()


async def in_one_batch(stack, calls):
    """Runs the calls so that none can end before all have arrived."""
    with holding(stack):
        answers = asyncio.gather(*calls)
        await eventually(lambda: open_requests(stack) == len(calls))
    return await answers


def open_requests(stack):
    return stack.metric("num_requests_running") + stack.metric("num_requests_waiting")


def slow_down(stack, seconds):
    """Makes every step of the target as long as a larger model's."""
    runner = stack.verifier.service.api.loaded.loop.runner
    run = runner.run

    def slowly(spans, moves):
        time.sleep(seconds)
        return run(spans, moves)

    runner.run = slowly
