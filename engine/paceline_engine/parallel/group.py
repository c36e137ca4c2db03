"""The connections between a verifier's ranks.

A failed collective leaves the ranks out of sync, and cannot be retried. So a rank that sees one exits, and
the others exit when its heartbeat stops. Clients of rank 0 get UNAVAILABLE.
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
_FOREVER = timedelta(days=3650)  # an idle rank waits for its next step; the heartbeat detects a dead one
_BEAT_SECONDS, _SILENCE = 1.0, timedelta(seconds=10)


class Group:
    """Only the heartbeat has a thread of its own; all other calls come from one thread at a time."""

    def __init__(self, parallel: ParallelConfig = SINGLE_RANK) -> None:
        self.parallel = parallel
        self._heartbeat: threading.Thread | None = None
        self._leaving = threading.Event()
        self._dismissed = False  # rank 0 has left, so a broken connection is no fault
        # Messages go over gloo. Activations and logits go over NCCL if they are on GPUs.
        self._control: Any = None
        self._logits_group: Any = None
        self._tp_group: Any = None
        self._pp_group: Any = None

    def join(self) -> None:
        """Waits for all the ranks."""
        parallel = self.parallel
        if parallel.ranks == 1 or self._heartbeat:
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
        self._heartbeat = threading.Thread(target=self._beat, args=[beats], name="heartbeat", daemon=True)
        self._heartbeat.start()

    def use(self, device: torch.device) -> None:
        """Connects the groups that carry activations and logits on this device."""
        parallel = self.parallel
        with self.in_step():
            tp_rank, pp_rank = parallel.tp_rank, parallel.pp_rank
            if parallel.ranks > 1:
                self._logits_group = self._connect("logits", parallel.rank, parallel.ranks, device)
            if parallel.tp_size > 1:
                self._tp_group = self._connect(f"stage{pp_rank}", tp_rank, parallel.tp_size, device)
            if parallel.pp_size > 1:
                self._pp_group = self._connect(f"shard{tp_rank}", pp_rank, parallel.pp_size, device)
            if parallel.ranks > 1:
                self._open_links(torch.zeros(1, device=device))

    def leave(self) -> None:
        """For rank 0: has the others exit with status 0."""
        self._leaving.set()
        if self._heartbeat:
            self._heartbeat.join()

    @contextmanager
    def in_step(self) -> Iterator[None]:
        """Wraps collective work. With several ranks, an error in it ends the process."""
        try:
            yield
        except Exception as error:
            if self.parallel.ranks == 1:
                raise
            self.fail(f"{type(error).__name__}: {error}")

    @contextmanager
    def alone(self) -> Iterator[None]:
        """In the block, `all_reduce_sum` returns this rank's own terms, and waits for no other rank."""
        connected, self._tp_group = self._tp_group, None
        try:
            yield
        finally:
            self._tp_group = connected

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
        """The minimum of each number over all the ranks. It is also a barrier."""
        if self.parallel.ranks == 1:
            return list(numbers)
        with self.in_step():
            minima: list[int] = _gather(self._control, torch.tensor(numbers)).amin(0).tolist()
        return minima

    def all_reduce_sum(self, terms: torch.Tensor) -> torch.Tensor:
        """Over this stage's tensor-parallel ranks."""
        if self._tp_group is None:
            return terms
        terms = terms.contiguous()
        if terms.is_cuda:
            self._tp_group.allreduce([terms]).wait()
            return terms
        # An all-reduce orders its additions by the tensor's size, which would make a row depend on its batch.
        return reduce(torch.add, _gather(self._tp_group, terms).unbind())

    def to_next_stage(self, hidden: torch.Tensor) -> Any:
        """Returns at once, with something to `wait()` for."""
        return self._pp_group.send([hidden.contiguous()], self.parallel.pp_rank + 1, 0)

    def from_previous_stage(self, hidden: torch.Tensor) -> torch.Tensor:
        self._pp_group.recv([hidden], self.parallel.pp_rank - 1, 0).wait()
        return hidden

    def to_leader(self, logits: torch.Tensor) -> None:
        self._logits_group.send([logits.contiguous()], 0, 0).wait()

    def from_rank(self, rank: int, logits: torch.Tensor) -> torch.Tensor:
        self._logits_group.recv([logits], rank, 0).wait()
        return logits

    def _open_links(self, probe: torch.Tensor) -> None:
        """NCCL takes a link's memory at its first use, which must come before the KV cache is sized."""
        parallel = self.parallel
        self.all_reduce_sum(probe)
        if parallel.pp_rank:
            self.from_previous_stage(probe)
        if not parallel.last_stage:
            self.to_next_stage(probe).wait()
        # The last stage's ranks send logits, and the first rank of any stage may send a draft head's taps.
        ranks, size = parallel.ranks, parallel.tp_size
        senders = [rank for rank in range(1, ranks) if rank >= ranks - size or not rank % size]
        if not parallel.rank:
            for rank in senders:
                self.from_rank(rank, probe)
        elif parallel.rank in senders:
            self.to_leader(probe)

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
        """The local address that routes to rank 0. The host's own name often resolves only to loopback."""
        if self.parallel.rendezvous != "env://":
            return "127.0.0.1"
        addresses = socket.getaddrinfo(os.environ["MASTER_ADDR"], 9, type=socket.SOCK_DGRAM)
        family, kind, _, _, leader = addresses[0]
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
                # An exit breaks the other ranks' connections, so wait until all of them expect it.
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
