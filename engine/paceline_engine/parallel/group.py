"""The connections between a verifier's ranks.

A group has no way back from a failure: a collective that breaks leaves the ranks out of step. So any rank
that notices one ends its process, and the others notice that. Clients of rank 0 get UNAVAILABLE.
"""

import json
import logging
import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import reduce
from typing import Any, NoReturn

import torch

from paceline_engine.errors import ModelError
from paceline_engine.parallel.config import SINGLE_RANK, ParallelConfig

log = logging.getLogger(__name__)
dist: Any = torch.distributed  # its groups are used one by one, without the process-wide default

_JOINING = timedelta(minutes=30)  # other hosts may still be fetching their image
_FOREVER = timedelta(days=3650)  # an idle rank waits for its next step; the heartbeat finds the dead
_BEAT_SECONDS, _SILENCE = 1.0, timedelta(seconds=10)


class Group:
    """Only the heartbeat has a thread of its own; all other calls come from one thread at a time."""

    def __init__(self, parallel: ParallelConfig = SINGLE_RANK) -> None:
        self.parallel = parallel
        self._heart: threading.Thread | None = None
        self._leaving = threading.Event()
        self._dismissed = False  # rank 0 has left, so a broken connection is no fault
        # Messages and logits go over gloo. Activations go over NCCL if they are on GPUs.
        self._control: Any = None
        self._shards: Any = None
        self._stages: Any = None

    def join(self) -> None:
        """Waits for all the ranks."""
        parallel = self.parallel
        if parallel.ranks == 1 or self._heart:
            return
        log.info("rank %d of %d is waiting for the others", parallel.rank, parallel.ranks)
        try:
            self._store, _, _ = next(
                dist.rendezvous(parallel.rendezvous, parallel.rank, parallel.ranks, timeout=_JOINING)
            )
            self._store.set_timeout(_JOINING)
            self._control = self._connect("control", parallel.rank, parallel.ranks)
            beats = self._connect("beats", parallel.rank, parallel.ranks)
        except (OSError, RuntimeError) as error:
            raise ModelError(f"rank {parallel.rank} could not join the other ranks: {error}") from error
        self._heart = threading.Thread(target=self._beat, args=[beats], name="heartbeat", daemon=True)
        self._heart.start()

    def use(self, device: torch.device) -> None:
        parallel = self.parallel
        with self.in_step():
            if parallel.tp_size > 1:
                self._shards = self._connect(
                    f"stage{parallel.pp_rank}", parallel.tp_rank, parallel.tp_size, device
                )
            if parallel.pp_size > 1:
                self._stages = self._connect(
                    f"shard{parallel.tp_rank}", parallel.pp_rank, parallel.pp_size, device
                )

    def leave(self) -> None:
        """For rank 0: has the others exit with status 0."""
        self._leaving.set()
        if self._heart:
            self._heart.join()

    @contextmanager
    def in_step(self) -> Iterator[None]:
        """Work that the other ranks are part of."""
        try:
            yield
        except Exception as error:
            if self.parallel.ranks == 1:
                raise
            self.fail(f"{type(error).__name__}: {error}")

    def fail(self, reason: str) -> NoReturn:
        if self._dismissed:
            self._exit(0)
        log.error("rank %d stops, and with it the whole verifier: %s", self.parallel.rank, reason)
        self._exit(1)

    def broadcast(self, value: Any = None) -> Any:
        """Rank 0's value, on every rank. It travels as JSON, so a peer cannot make this process run code."""
        data = _as_bytes(value)
        size = torch.tensor([len(data)])
        self._control.broadcast([size]).wait()
        if self.parallel.rank:
            data = torch.empty(int(size), dtype=torch.uint8)
        self._control.broadcast([data]).wait()
        return json.loads(data.numpy().tobytes()) if self.parallel.rank else value

    def all_reduce_min(self, *numbers: int) -> list[int]:
        """The least of each over all the ranks, once they all have called."""
        if self.parallel.ranks == 1:
            return list(numbers)
        with self.in_step():
            least: list[int] = _gather(self._control, torch.tensor(numbers)).amin(0).tolist()
        return least

    def all_reduce_sum(self, terms: torch.Tensor) -> torch.Tensor:
        """Over this stage's shards."""
        if self._shards is None:
            return terms
        terms = terms.contiguous()
        if terms.is_cuda:
            self._shards.allreduce([terms]).wait()
            return terms
        # An all-reduce orders its additions by the tensor's size, which would make a row depend on its batch.
        return reduce(torch.add, _gather(self._shards, terms).unbind())

    def to_next_stage(self, hidden: torch.Tensor) -> Any:
        """Returns at once, with something to `wait()` for."""
        return self._stages.send([hidden.contiguous()], self.parallel.pp_rank + 1, 0)

    def from_previous_stage(self, hidden: torch.Tensor) -> torch.Tensor:
        self._stages.recv([hidden], self.parallel.pp_rank - 1, 0).wait()
        return hidden

    def to_leader(self, logits: torch.Tensor) -> None:
        self._control.send([logits.contiguous()], 0, 0).wait()

    def from_rank(self, rank: int, logits: torch.Tensor) -> torch.Tensor:
        self._control.recv([logits], rank, 0).wait()
        return logits

    def _connect(self, name: str, rank: int, size: int, device: torch.device | None = None) -> Any:
        store = dist.PrefixStore(name, self._store)
        if device and device.type == "cuda":
            return dist.ProcessGroupNCCL(store, rank, size, dist.ProcessGroupNCCL.Options())
        gloo = dist.ProcessGroupGloo
        options = gloo._Options()
        options._timeout, options._threads = _JOINING, 1
        if interface := os.environ.get("GLOO_SOCKET_IFNAME"):
            options._devices = [gloo.create_device(interface=interface.partition(",")[0])]
        else:
            options._devices = [gloo.create_device(hostname=self._own_address())]
        connected = gloo(store, rank, size, options)
        connected._set_default_timeout(_FOREVER)
        return connected

    def _own_address(self) -> str:
        """The one from which rank 0 is reached. A host's name often resolves to loopback, or to nothing."""
        if self.parallel.rendezvous != "env://":
            return "127.0.0.1"
        family, kind, _, _, leader = socket.getaddrinfo(os.environ["MASTER_ADDR"], 9, type=socket.SOCK_DGRAM)[
            0
        ]
        with socket.socket(family, kind) as probe:
            probe.connect(leader)  # sends nothing
            return str(probe.getsockname()[0])

    def _beat(self, beats: Any) -> None:
        while True:
            leaving = torch.tensor([self._leaving.is_set()], dtype=torch.int32)
            try:
                beats.allreduce([leaving]).wait(_SILENCE)
            except RuntimeError as error:
                self.fail(f"another rank has ended, or has been silent for {_SILENCE.seconds} s ({error})")
            if leaving.item():
                # A rank that exits breaks the others' wait for a step, so first all must know.
                self._dismissed = bool(self.parallel.rank)
                with suppress(RuntimeError):
                    beats.allreduce([leaving]).wait(_SILENCE)
                return self._exit(0) if self.parallel.rank else None
            self._leaving.wait(_BEAT_SECONDS)

    def _exit(self, status: int) -> NoReturn:
        os._exit(status)  # other threads are inside collectives, which cannot be interrupted


def _as_bytes(value: Any) -> torch.Tensor:
    return torch.frombuffer(bytearray(json.dumps(value, separators=(",", ":")).encode()), dtype=torch.uint8)


def _gather(ranks: Any, mine: torch.Tensor) -> torch.Tensor:
    everyone = mine.new_empty(ranks.size(), *mine.shape)
    ranks.allgather([list(everyone)], [mine]).wait()
    return everyone
