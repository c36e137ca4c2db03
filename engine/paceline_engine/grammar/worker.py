"""The processes that run llguidance. Each has a socket to the service, and ends when that closes.

    root                reads the tokenizer once
      template          one for each cached grammar: compiles it
        matchers        one for each request that uses the grammar: computes its masks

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
from functools import partial
from pathlib import Path
from typing import Any

import psutil
from llguidance import LLMatcher, LLTokenizer

from paceline_engine.grammar.matching import compile_matcher, state_after
from paceline_engine.grammar.protocol import HEADER, MASK_SECONDS, MEMORY_BYTES, decode, encode

_NICENESS = 5  # the model's threads come first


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
    _serve_forks(service, partial(_serve_template, tokenizer))


def _serve_template(tokenizer: LLTokenizer, service: socket.socket) -> None:
    source, limit = _receive(service)
    started = time.process_time()
    with _cpu_limit(limit):
        matcher = compile_matcher(tokenizer, source)
        start = state_after(matcher, tokenizer)
    service.sendall(encode((tuple(start), time.process_time() - started)))
    _serve_forks(service, partial(_serve_matchers, tokenizer, matcher))


def _serve_matchers(tokenizer: LLTokenizer, start: LLMatcher, service: socket.socket) -> None:
    matchers: dict[int, LLMatcher] = {}
    while True:
        number, tokens, paths, closed = _receive(service)
        if number not in matchers:
            matchers[number] = start.deep_copy()
        for token in tokens:
            with _cpu_limit(MASK_SECONDS):
                matchers[number].consume_token(token)
        states = []
        for path in paths:
            with _cpu_limit(MASK_SECONDS):
                states.append(tuple(state_after(matchers[number], tokenizer, path)))
        service.sendall(encode(states))
        for each in closed:
            matchers.pop(each, None)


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
    """Children inherit all of this."""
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
