"""Compiles grammars in worker processes, and keeps an LRU cache of the results."""

import asyncio
import os
import signal
import subprocess
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

from tokenizers import Tokenizer

from paceline_engine.grammar.protocol import (
    COMPILE_SECONDS,
    MEMORY_BYTES,
    CompilerBusy,
    GrammarError,
    State,
    TooCostly,
)
from paceline_engine.grammar.worker_handle import Worker, WorkerLost

_GRAMMARS_KEPT, _BYTES_KEPT = 32, 256 << 20
# Each grammar first gets a short attempt. Only if that fails does it queue for a long one, so ordinary
# grammars never wait behind slow ones.
_QUICK_SECONDS, _QUICK_AT_ONCE, _LONG_AT_ONCE = 0.15, 4, 2
_LONGEST_WAIT = 10.0  # seconds in the queue for a long attempt
# A grammar that compiles this fast is "light": recompiling it beats keeping a process to fork (about 5 ms).
_LIGHT_SECONDS = 0.015
_IDLE_KEPT, _IDLE_BYTES = 4, 32 << 20
_NO_PROCESS = "the verifier cannot start a process for this grammar"
_END = "<|end of grammar|>"


@dataclass(frozen=True)
class Template:
    """A compiled grammar, and the process that holds it, from which workers for requests are forked."""

    worker: Worker | None  # None for a light grammar
    start: State
    seconds: float  # of CPU time, to compile it
    memory: int

    def close(self) -> None:
        if self.worker:
            self.worker.close()


class _CompileSlots:
    """Allows `width` compilations at a time, of which one tenant may have at most half."""

    def __init__(self, width: int) -> None:
        self._all = asyncio.Semaphore(width)
        self._tenants: defaultdict[str, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(width // 2)
        )

    @asynccontextmanager
    async def hold(self, tenant: str, max_wait: float | None = None) -> AsyncIterator[None]:
        async with AsyncExitStack() as held:
            try:
                async with asyncio.timeout(max_wait):
                    if tenant:
                        await held.enter_async_context(self._tenants[tenant])
                    await held.enter_async_context(self._all)
            except TimeoutError:
                raise CompilerBusy("the verifier is busy compiling other requests' grammars") from None
            yield


class Compiler:
    """For one tokenizer. A grammar's `source` is in llguidance's Lark syntax."""

    def __init__(self, tokenizer: Any, size: int, *, quick_only: bool = False) -> None:
        """`size` is the vocabulary's. `quick_only` refuses a grammar that fails the short attempt."""
        self._tokenizer = tokenizer
        self._size = size
        self._quick_only = quick_only
        self._root: tuple[Worker, subprocess.Popen[bytes]] | None = None
        self._starting = asyncio.Lock()
        self._problem = ""
        self._idle: list[Worker] = []
        self._templates: dict[str, Template] = {}  # least recently used first
        # By (source, tenant), so that no tenant waits on a lock whose holder is queued behind another's work.
        self._locks: WeakValueDictionary[tuple[str, str], asyncio.Lock] = WeakValueDictionary()
        self._quick, self._long = _CompileSlots(_QUICK_AT_ONCE), _CompileSlots(_LONG_AT_ONCE)
        self.token_bytes: list[bytes] = []  # by id; empty if llguidance cannot read the tokenizer

    async def start(self) -> None:
        """Starts the root worker, unless it is running."""
        async with self._starting:
            if self._problem or (self._root and self._root[1].poll() is None):
                return
            self.stop()
            try:
                definition = await asyncio.to_thread(_describe, self._tokenizer, self._size)
                self._root = Worker.root()
                problem, self.token_bytes = await self._root[0].call(definition)
            except AttributeError as error:  # it is not built on the tokenizers library
                problem = str(error)
            except BaseException:
                self.stop()
                raise
            self._problem = problem and f"llguidance cannot read this model's tokenizer: {problem}"

    def stop(self) -> None:
        """Kills all workers through the root's process group. If the root has died, leased ones run on."""
        while self._templates:
            self._templates.popitem()[1].close()
        while self._idle:
            self._idle.pop().close()
        if self._root:
            (worker, process), self._root = self._root, None
            worker.close()
            if process.poll() is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()

    async def compile(self, source: str, tenant: str = "") -> Template:
        """Raises GrammarError. Cancelling it stops the work."""
        async with self._locks.setdefault((source, tenant), asyncio.Lock()):
            return await self._template(source, tenant)

    async def lease(self, source: str, tenant: str = "") -> Worker:
        """A worker with the grammar compiled. The caller must kill or `give_back` it. Raises GrammarError."""
        async with self._locks.setdefault((source, tenant), asyncio.Lock()):
            for _ in range(2):  # a cached template may have been killed since
                template = await self._template(source, tenant)
                with suppress(WorkerLost):
                    if template.worker:
                        return await template.worker.fork()
                    worker = await self._free_worker()
                    await worker.call(("compile", source, COMPILE_SECONDS))
                    return worker
                if self._templates.get(source) is template:
                    del self._templates[source]
                template.close()
        raise CompilerBusy(_NO_PROCESS)

    def give_back(self, worker: Worker) -> None:
        """Takes back a worker with no call in progress. It is reused unless it has grown or was reniced."""
        from_root = self._root and worker.parent is self._root[0]
        if (
            from_root
            and len(self._idle) < _IDLE_KEPT
            and not worker.reniced
            and worker.memory() < _IDLE_BYTES
        ):
            self._idle.append(worker)
        else:
            worker.close()

    async def _template(self, source: str, tenant: str) -> Template:
        template = self._templates.pop(source, None) or await self._compile(source, tenant)
        if (cached := self._templates.setdefault(source, template)) is not template:
            template.close()  # another tenant compiled it meanwhile
            return cached
        in_use = {each for each, _ in self._locks}
        for oldest in [each for each in self._templates if each not in in_use]:
            memory = sum(each.memory for each in self._templates.values())
            if len(self._templates) <= _GRAMMARS_KEPT and memory <= _BYTES_KEPT:
                break
            self._templates.pop(oldest).close()
        return template

    async def _compile(self, source: str, tenant: str) -> Template:
        with suppress(WorkerLost):
            async with self._quick.hold(tenant):
                return await self._try(source, _QUICK_SECONDS)
        if not self._quick_only:
            with suppress(WorkerLost):
                async with self._long.hold(tenant, _LONGEST_WAIT):
                    return await self._try(source, COMPILE_SECONDS)
        raise TooCostly(
            f"it is too large or too deep to compile within {COMPILE_SECONDS:g} s "
            f"and {MEMORY_BYTES >> 20} MiB; simplify it"
        )

    async def _try(self, source: str, seconds: float) -> Template:
        worker = await self._free_worker()
        fields, taken = await worker.call(("compile", source, seconds))
        if (start := State(*fields)).error:
            self.give_back(worker)
            raise GrammarError(start.error)
        if taken < _LIGHT_SECONDS:
            self.give_back(worker)
            return Template(None, start, taken, 0)
        await worker.call(("become a template",))
        return Template(worker, start, taken, worker.memory())

    async def _free_worker(self) -> Worker:
        try:
            await self.start()
            if self._problem or not self._root:
                raise GrammarError(self._problem)
            while self._idle:
                if (worker := self._idle.pop()).alive:
                    return worker
                worker.close()
            return await self._root[0].fork()
        except (WorkerLost, OSError) as error:
            raise CompilerBusy(_NO_PROCESS) from error


def _describe(tokenizer: Any, size: int) -> tuple[str, int, int | None]:
    """Serialises the tokenizer for a worker. llguidance requires an EOS token, so a dummy one is added."""
    copy = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    copy.no_padding()
    copy.no_truncation()
    copy.add_special_tokens([_END])
    return copy.to_str(), size, copy.token_to_id(_END)
