"""The processes that run llguidance. Each has a socket to the service, and ends when that closes.

    root              reads the tokenizer once
      worker          compiles a grammar and computes its masks, for one request at a time
      template        a worker that keeps a grammar which was slow to compile
        worker        computes that grammar's masks for one request

A child is a fork, so it starts in milliseconds with all that its parent has built, and cannot damage the
parent. These processes have one thread, which makes forking safe. The kernel enforces their limits.
"""

import gc
import os
import resource
import signal
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import psutil
from llguidance import LLMatcher, LLTokenizer

from paceline_engine.grammar.matching import compile_matcher, state_after
from paceline_engine.grammar.protocol import (
    HEADER,
    MASK_SECONDS,
    MEMORY_BYTES,
    GrammarError,
    State,
    decode,
    encode,
)

_NICENESS = 5  # the model's threads come first
_GRAMMARS_KEPT = 8


def serve_root(service: socket.socket) -> None:
    definition, size, end = _receive(service)
    try:
        tokenizer = LLTokenizer(definition, n_vocab=size + 1, eos_token=end)
    except ValueError as error:
        service.sendall(encode((str(error), [])))
        return
    del definition
    _confine()
    service.sendall(encode(("", [tokenizer.decode_bytes([token]) for token in range(size)])))
    _serve_forks(service, partial(_serve_grammars, tokenizer, None))


def _serve_grammars(tokenizer: LLTokenizer, start: LLMatcher | None, service: socket.socket) -> None:
    """A worker's main loop. `start` is a matcher in its initial state, and each sequence gets a copy."""

    @lru_cache(_GRAMMARS_KEPT)
    def compiled(source: str) -> tuple[LLMatcher | None, State, float]:
        started = time.process_time()
        try:
            matcher = compile_matcher(tokenizer, source)
        except GrammarError as error:
            return None, State(error=str(error)), 0.0
        return matcher, state_after(matcher, tokenizer), time.process_time() - started

    matchers: dict[int, LLMatcher] = {}
    while True:
        match _receive(service):
            case "compile", source, limit:
                matchers.clear()
                with _cpu_limit(limit):
                    start, state, seconds = compiled(source)
                service.sendall(encode((tuple(state), seconds)))
            case "masks", number, tokens, paths, closed if start:
                if number not in matchers:
                    matchers[number] = start.deep_copy()
                service.sendall(encode(_advance(matchers[number], tokenizer, tokens, paths)))
                for each in closed:
                    matchers.pop(each, None)
            case ("become a template",):
                service.sendall(encode(None))
                _serve_forks(service, partial(_serve_grammars, tokenizer, start))
                return


def _advance(
    matcher: LLMatcher, tokenizer: LLTokenizer, tokens: list[int], paths: list[tuple[int, ...]]
) -> list[tuple[object, ...]]:
    """Consumes the tokens, and returns the state after each path from there."""
    for token in tokens:
        with _cpu_limit(MASK_SECONDS):
            matcher.consume_token(token)
    states: list[tuple[object, ...]] = []
    for path in paths:
        with _cpu_limit(MASK_SECONDS):
            states.append(tuple(state_after(matcher, tokenizer, path)))
    return states


def _serve_forks(service: socket.socket, serve: Callable[[socket.socket], None]) -> None:
    """The service sends a socket for each child that it wants. The child's first message is its pid."""
    with suppress(ConnectionError):
        while descriptors := socket.recv_fds(service, 1, 1)[1]:
            with socket.socket(fileno=descriptors[0]) as own:
                if os.fork() == 0:
                    try:
                        service.close()
                        own.sendall(encode(os.getpid()))
                        serve(own)
                    finally:
                        os._exit(0)
    with suppress(ChildProcessError):
        os.wait()  # for all the children: in a container, nobody else would reap them


def _confine() -> None:
    """Sets the process's priority and resource limits, which its children inherit."""
    os.nice(_NICENESS)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel then reaps children
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    limit = psutil.Process().memory_info().vms + MEMORY_BYTES
    with suppress(ValueError):  # there is a lower limit already
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    with Path(os.devnull).open("w") as nowhere:
        os.dup2(nowhere.fileno(), 2)  # a panic's message can quote the request
    gc.freeze()  # a collection in a child would copy the pages that it shares


@contextmanager
def _cpu_limit(seconds: float) -> Iterator[None]:
    """SIGPROF has no handler, so it ends the process even inside native code."""
    signal.setitimer(signal.ITIMER_PROF, seconds)
    yield
    signal.setitimer(signal.ITIMER_PROF, 0)


def _receive(service: socket.socket) -> Any:
    header = service.recv(HEADER.size, socket.MSG_WAITALL)
    if not header:
        raise SystemExit
    return decode(service.recv(HEADER.unpack(header)[0], socket.MSG_WAITALL))


if __name__ == "__main__":
    with suppress(ConnectionError, EOFError):  # the service has ended
        serve_root(socket.socket(fileno=0))
