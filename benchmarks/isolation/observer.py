"""What a bystander sees while a harmful request runs. In its own process, so sending delays nothing."""

import json
import math
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from itertools import pairwise
from multiprocessing.connection import Connection

import psutil

KEY = "bystander"
_STREAM = json.dumps({"prompt": "one", "stream": True, "max_tokens": 2000, "ignore_eos": True})


@dataclass(frozen=True)
class Observation:
    """A time is infinite if something failed."""

    pause: float  # the longest between two chunks, or before a stream's first
    health: float  # the slowest answer
    services: list[int]  # each one's peak resident bytes
    worker: int  # the same for their largest worker process; for a fork, beyond its parent's


def observe(port: int, pids: list[int], pipe: Connection) -> None:
    """Watches from each True on the pipe to the next message, and answers with an Observation."""
    while pipe.recv():
        done = threading.Event()
        with ThreadPoolExecutor(3) as threads:
            pause, health = (threads.submit(each, port, done) for each in (_longest_pause, _slowest_health))
            memory = threads.submit(_peak_memory, pids, done)
            pipe.recv()
            done.set()
        pipe.send(Observation(pause.result(), health.result(), *memory.result()))


def _longest_pause(port: int, done: threading.Event) -> float:
    def arrivals() -> Iterator[float]:
        yield time.monotonic()
        while not done.is_set():
            with closing(HTTPConnection("127.0.0.1", port, timeout=60)) as web:
                web.request("POST", "/v1/completions", _STREAM, {"authorization": f"Bearer {KEY}"})
                for line in web.getresponse():
                    if b'"error"' in line:
                        raise HTTPException(line)
                    yield time.monotonic()
                    if done.is_set():
                        break

    with suppress(OSError, HTTPException):
        return max(later - earlier for earlier, later in pairwise(arrivals()))
    return math.inf


def _slowest_health(port: int, done: threading.Event) -> float:
    """Each check has a new connection, as a load balancer's does."""
    slowest = 0.0
    while not done.wait(0.05):
        start, healthy = time.monotonic(), False
        with closing(HTTPConnection("127.0.0.1", port, timeout=60)) as web, suppress(OSError, HTTPException):
            web.request("GET", "/health")
            healthy = web.getresponse().status == 200
        slowest = max(slowest, time.monotonic() - start if healthy else math.inf)
    return slowest


def _peak_memory(pids: list[int], done: threading.Event) -> tuple[list[int], int]:
    """The first is the gateway, whose child parses bodies. The others' children fork grammar workers."""
    peaks, worker = [0] * len(pids), 0
    while not done.wait(0.05):
        for index, pid in enumerate(pids):
            with suppress(psutil.Error):
                peaks[index] = max(peaks[index], (service := psutil.Process(pid)).memory_info().rss)
                for root in service.children():
                    sizes = [each.memory_info().rss for each in root.children(recursive=True)]
                    own = root.memory_info().rss
                    worker = max(worker, own if index == 0 else max(sizes, default=0) - own)
    return peaks, worker
