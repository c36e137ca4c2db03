"""Compiles requests' grammars within a time limit, in threads that no other work needs."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache

from paceline.v1 import generation_pb2 as pb
from paceline_engine.grammar import Grammar, GrammarError, Grammars
from paceline_services.errors import invalid_argument, overloaded
from paceline_verifier.structure import grammar_of

_SECONDS = 10.0  # docs/api.md lists this limit
_THREADS = 2
_TIMES_KEPT = 32
# A proposer compiles between its steps, while every verifier waits.
_DRAFT_SECONDS, _DRAFT_CHARACTERS = 0.05, 32 * 1024


@dataclass(frozen=True)
class Compiled:
    grammars: list[Grammar]  # at their start, one for each choice
    for_drafts: str  # the source, if proposers can afford to compile it


class Compiler:
    def __init__(self, grammars: Grammars) -> None:
        self._grammars = grammars
        self._threads = ThreadPoolExecutor(_THREADS, "grammar")
        self._free = asyncio.Semaphore(_THREADS)
        # The first time, because `grammars` keeps what it has compiled and a proposer may not have.
        self._seconds_for = lru_cache(_TIMES_KEPT)(self._time)

    async def compile(self, message: pb.GenerateStreamRequest) -> Compiled | None:
        """None if any text will do. Raises RequestError."""
        field, source = grammar_of(message)
        if not source:
            return None
        try:
            async with asyncio.timeout(_SECONDS):
                await self._free.acquire()
        except TimeoutError:
            raise overloaded("the verifier is busy compiling other requests' grammars") from None
        loop = asyncio.get_running_loop()
        work = loop.run_in_executor(self._threads, self._start, source, message.sampling.n or 1)
        # A thread cannot be stopped, so it stays taken until llguidance ends or reaches its own limits.
        work.add_done_callback(lambda _: self._free.release())
        await asyncio.wait([work], timeout=_SECONDS)
        if not work.done():
            raise invalid_argument(field, f"must compile within {_SECONDS:g} s; simplify it")
        if isinstance(result := work.result(), GrammarError):
            raise invalid_argument(field, f"cannot be enforced: {result}")
        if result.grammars[0].exhausted:
            raise invalid_argument(field, "must allow some text")
        return result

    def _start(self, source: str, count: int) -> Compiled | GrammarError:
        """Returns the error: it quotes the request, and asyncio logs one that is raised for nobody."""
        try:
            cheap = self._seconds_for(source) < _DRAFT_SECONDS and len(source) < _DRAFT_CHARACTERS
            return Compiled([self._grammars.start(source) for _ in range(count)], source if cheap else "")
        except GrammarError as error:
            return error

    def _time(self, source: str) -> float:
        start = time.thread_time()
        self._grammars.start(source)
        return time.thread_time() - start
