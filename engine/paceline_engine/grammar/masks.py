"""Tracks each sequence's state in its grammar. Worker processes compute the token masks asynchronously."""

import asyncio
from collections.abc import AsyncIterator, Callable, Hashable, Iterable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from itertools import count
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from paceline_engine.grammar.compiler import Compiler
from paceline_engine.grammar.protocol import MASK_SECONDS, MEMORY_BYTES, CompilerBusy, GrammarError, State
from paceline_engine.grammar.worker_handle import Worker, WorkerLost

_TOTAL_BYTES = 1 << 30  # memory limit for all requests' workers and their templates
_WATCH_SECONDS = 0.25
# A worker gets a CPU allowance, plus some for each mask. Past that, its scheduling priority is lowered.
_FREE_SECONDS, _FREE_SECONDS_PER_MASK, _CPU_HOG_NICENESS = 0.05, 0.005, 15
_OVER_LIMIT = f"it needs more than {MASK_SECONDS:g} s for a token, or more than {MEMORY_BYTES >> 20} MiB"
_OVER_TOTAL = "memory for grammars has run out, and this one takes the most"
_CLOSED = "it is closed"

Path = tuple[int, ...]


class Grammar:
    """One sequence's state in a grammar. After a `push`, no mask is available until a `fetch` completes."""

    def __init__(self, matchers: "_Matchers", start: State | None) -> None:
        self._matchers = matchers
        self._number = matchers.join()
        self._unsent: list[int] = []
        self._length = 0
        self._states: dict[Path, State] = {(): start} if start else {}
        self._fetching: asyncio.Task[None] | None = None

    @property
    def busy(self) -> bool:
        return bool(self._fetching and not self._fetching.done())

    @property
    def forced(self) -> Sequence[int]:
        return self._states.get((), State()).forced

    @property
    def error(self) -> str:
        return self._states.get((), State()).error

    def ends_after(self, tokens: int) -> bool:
        """Whether the output is now `tokens` long, and the grammar is complete and allows nothing more."""
        return tokens == self._length and self._states.get((), State()).exhausted

    def allowed(self, path: Sequence[int] = ()) -> tuple[NDArray[np.bool_], bool]:
        """After `path`: which tokens may come next, and whether the text may end. Raises GrammarError."""
        state = self._states.get(tuple(path), State(error="its mask has not been computed"))
        if state.error:
            raise (CompilerBusy if state.retry else GrammarError)(state.error)
        mask = np.unpackbits(np.frombuffer(state.mask, np.uint8), bitorder="little").view(np.bool_)
        return mask, state.accepting

    def prepare(self) -> None:
        """Starts the worker in the background, so that the first fetch need not."""
        self._matchers.prepare()

    def push(self, tokens: Sequence[int]) -> None:
        if tokens:
            self._unsent += tokens
            self._length += len(tokens)
            self._states = {}

    def fetch(self, paths: Iterable[Sequence[int]] = ((),)) -> asyncio.Task[None]:
        """Starts computing the mask after the pushed tokens plus each draft path. `allowed` raises errors."""
        tokens, self._unsent = self._unsent, []
        wanted = [tuple(path) for path in paths]
        self._fetching = self._matchers.ask(self._number, tokens, wanted, self._states)
        return self._fetching

    def close(self) -> None:
        self._matchers.leave(self._number)


class _Matchers:
    """A worker shared by some sequences. It is leased on first use, and released when the last one closes."""

    def __init__(self, compiler: Compiler, source: str, tenant: str, on_end: Callable[[], object]) -> None:
        self._compiler = compiler
        self._source = source
        self.tenant = tenant
        self._on_end = on_end
        self._numbers = count()
        self._members: set[int] = set()
        self._left: list[int] = []  # closed sequences that the worker has not been told of
        self._call_lock = asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()
        self._error, self._retry = "", False
        self.worker: Worker | None = None
        self.cpu_allowed = 0.0  # CPU seconds that the worker may use before it is reniced

    def join(self) -> int:
        self._members.add(number := next(self._numbers))
        return number

    def leave(self, number: int) -> None:
        self._members.remove(number)
        self._left.append(number)
        if not self._members:
            if self.worker and not self._error and all(task.done() for task in self._tasks):
                self._compiler.give_back(self.worker)
                self.worker = None
            self.end(_CLOSED)
            for task in self._tasks:
                task.cancel()

    def end(self, cause: str) -> None:
        if not self._error:
            self._error = cause
            self._on_end()
        if self.worker:
            self.worker.kill()
            if not self._call_lock.locked():  # or else the call in progress fails, and closes it
                self.worker.close()

    def prepare(self) -> None:
        if not (self.worker or self._tasks):
            self.ask(-1, [], [], {})  # no sequence has this number, so it only leases the worker

    def ask(
        self, number: int, tokens: list[int], paths: list[Path], into: dict[Path, State]
    ) -> asyncio.Task[None]:
        async def ask() -> None:
            into.update(zip(paths, await self._states(number, tokens, paths), strict=True))

        self._tasks.add(task := asyncio.create_task(ask()))
        task.add_done_callback(self._tasks.remove)
        return task

    async def _states(self, number: int, tokens: list[int], paths: list[Path]) -> list[State]:
        async with self._call_lock:
            try:
                if not (self._error or self.worker):
                    self.worker = await self._compiler.lease(self._source, self.tenant)
                    self.cpu_allowed = self.worker.cpu_seconds() + _FREE_SECONDS
                if not self._error and self.worker and number in self._members:
                    left, self._left = self._left, []
                    replies = await self.worker.call(("masks", number, tokens, paths, left))
                    self.cpu_allowed += _FREE_SECONDS_PER_MASK * (len(paths) + len(tokens))
                    return [State(*each) for each in replies]
            except GrammarError as error:
                self._retry = isinstance(error, CompilerBusy)
                self.end(str(error))
            except WorkerLost:
                self.end(_OVER_LIMIT)
            finally:
                if self._error and self.worker:
                    self.worker.close()
        return [State(error=self._error or _CLOSED, retry=self._retry)] * len(paths)


class Grammars:
    """All of a service's open grammars for one tokenizer."""

    def __init__(self, compiler: Compiler) -> None:
        self.compiler = compiler
        self._groups: dict[Hashable, _Matchers] = {}

    def open(self, source: str, group: Hashable, tenant: str = "", start: State | None = None) -> Grammar:
        """Sequences with the same `group` and source share a worker, and fail together. Close each one."""
        key = group, source
        if key not in self._groups:
            self._groups[key] = _Matchers(self.compiler, source, tenant, partial(self._groups.pop, key))
        return Grammar(self._groups[key], start)

    async def watch(self) -> NoReturn:
        """Renices workers that use much CPU, and enforces the memory limit on all workers together."""
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            for each in self._groups.values():
                if each.worker and each.worker.cpu_seconds() > each.cpu_allowed:
                    each.worker.renice(_CPU_HOG_NICENESS)
            self._end_largest_while_over_total()

    def _end_largest_while_over_total(self) -> None:
        """Kills the largest worker of the tenant that uses the most memory, until the total fits.

        A template that is in use counts once, even if the cache has evicted it: its process is still alive.
        """
        held = {
            each: {each.worker, each.worker.parent or each.worker}
            for each in self._groups.values()
            if each.worker
        }
        sizes = {worker: worker.memory() for worker in set().union(*held.values())}

        def memory(groups: Iterable[_Matchers]) -> int:
            return sum(sizes[worker] for worker in {worker for each in groups for worker in held[each]})

        while memory(held) > _TOTAL_BYTES:
            tenants = {each.tenant for each in held}
            most = max(([each for each in held if each.tenant == tenant] for tenant in tenants), key=memory)
            largest = max(most, key=lambda each: memory([each]))
            largest.end(_OVER_TOTAL)
            del held[largest]


@asynccontextmanager
async def running_grammars(tokenizer: Any, size: int, *, quick_only: bool = False) -> AsyncIterator[Grammars]:
    """Takes the arguments of `Compiler`. No worker outlives the block."""
    grammars = Grammars(Compiler(tokenizer, size, quick_only=quick_only))
    watching = asyncio.create_task(grammars.watch())
    try:
        await grammars.compiler.start()
        yield grammars
    finally:
        watching.cancel()
        grammars.compiler.stop()
