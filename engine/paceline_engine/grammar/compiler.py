"""Compiles grammars in workers, and keeps the latest."""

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

from paceline_engine.grammar.process import Worker, WorkerLost
from paceline_engine.grammar.protocol import COMPILE_SECONDS, MEMORY_BYTES, CompilerBusy, GrammarError, State

_GRAMMARS_KEPT, _BYTES_KEPT = 32, 256 << 20
# A grammar first gets a short try, so that an ordinary one never queues behind long ones.
_QUICK_SECONDS, _QUICK_AT_ONCE, _LONG_AT_ONCE = 0.15, 4, 2
_LONGEST_WAIT = 10.0  # for a long try
_END = "<|end of grammar|>"


@dataclass(frozen=True)
class Template:
    """A compiled grammar."""

    worker: Worker
    start: State
    seconds: float  # of CPU time, to compile it
    memory: int


class _Lane:
    """So many compilations at a time, of which a tenant has at most half."""

    def __init__(self, width: int) -> None:
        self._all = asyncio.Semaphore(width)
        self._tenants: defaultdict[str, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(width // 2)
        )

    @asynccontextmanager
    async def turn(self, tenant: str, patience: float | None = None) -> AsyncIterator[None]:
        async with AsyncExitStack() as held:
            try:
                async with asyncio.timeout(patience):
                    if tenant:
                        await held.enter_async_context(self._tenants[tenant])
                    await held.enter_async_context(self._all)
            except TimeoutError:
                raise CompilerBusy("the verifier is busy compiling other requests' grammars") from None
            yield


class Compiler:
    """For one tokenizer. A grammar's `source` is in llguidance's Lark syntax."""

    def __init__(self, tokenizer: Any, size: int, *, quick_only: bool = False) -> None:
        """`size` is above every token id. `quick_only` refuses any grammar that needs a long try."""
        self._tokenizer = tokenizer
        self._size = size
        self._quick_only = quick_only
        self._root: tuple[Worker, subprocess.Popen[bytes]] | None = None
        self._starting = asyncio.Lock()
        self._problem = ""
        self._templates: dict[str, Template] = {}  # longest unused first
        # Of the sources in use, by tenant too: a lock's holder may be waiting for its own tenant's turn.
        self._locks: WeakValueDictionary[tuple[str, str], asyncio.Lock] = WeakValueDictionary()
        self._quick, self._long = _Lane(_QUICK_AT_ONCE), _Lane(_LONG_AT_ONCE)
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
        """Ends every worker, unless the root has been lost: those of running requests then work on."""
        while self._templates:
            self._templates.popitem()[1].worker.close()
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

    async def fork(self, source: str, tenant: str = "") -> Worker:
        """A worker for the grammar's masks. Raises GrammarError."""
        async with self._locks.setdefault((source, tenant), asyncio.Lock()):
            for _ in range(2):  # a cached template may have been killed since
                template = await self._template(source, tenant)
                with suppress(WorkerLost):
                    return await template.worker.fork()
                if self._templates.get(source) is template:
                    del self._templates[source]
                template.worker.close()
        raise CompilerBusy("the verifier cannot start a process for this grammar")

    async def _template(self, source: str, tenant: str) -> Template:
        template = self._templates.pop(source, None) or await self._compile(source, tenant)
        if (cached := self._templates.setdefault(source, template)) is not template:
            template.worker.close()  # another tenant compiled it meanwhile
            return cached
        in_use = {each for each, _ in self._locks}
        for oldest in [each for each in self._templates if each not in in_use]:
            memory = sum(each.memory for each in self._templates.values())
            if len(self._templates) <= _GRAMMARS_KEPT and memory <= _BYTES_KEPT:
                break
            self._templates.pop(oldest).worker.close()
        return template

    async def _compile(self, source: str, tenant: str) -> Template:
        with suppress(WorkerLost):
            async with self._quick.turn(tenant):
                return await self._try(source, _QUICK_SECONDS)
        if not self._quick_only:
            with suppress(WorkerLost):
                async with self._long.turn(tenant, _LONGEST_WAIT):
                    return await self._try(source, COMPILE_SECONDS)
        raise GrammarError(
            f"it is too large or too deep to compile within {COMPILE_SECONDS:g} s "
            f"and {MEMORY_BYTES >> 20} MiB; simplify it"
        )

    async def _try(self, source: str, seconds: float) -> Template:
        try:
            await self.start()
            if self._problem or not self._root:
                raise GrammarError(self._problem)
            worker = await self._root[0].fork()
        except (WorkerLost, OSError) as error:
            raise CompilerBusy("the verifier cannot start a process for this grammar") from error
        fields, taken = await worker.call((source, seconds))
        if (start := State(*fields)).error:
            worker.close()
            raise GrammarError(start.error)
        return Template(worker, start, taken, worker.memory())


def _describe(tokenizer: Any, size: int) -> tuple[str, int, int | None]:
    """llguidance needs an EOS token, and gets one that no model has."""
    copy = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    copy.no_padding()
    copy.no_truncation()
    copy.add_special_tokens([_END])
    return copy.to_str(), size, copy.token_to_id(_END)
