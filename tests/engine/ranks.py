"""A verifier's ranks as threads, which talk over gloo as processes do and start in no time."""

import tempfile
import threading
from contextlib import contextmanager, suppress

import pytest

from paceline_engine.loading import loader
from paceline_engine.loading.checkpoint import Checkpoint
from paceline_engine.parallel import group as group_module
from paceline_engine.parallel.config import ParallelConfig
from paceline_engine.parallel.group import Group
from tests.engine.running import settings_for


class Stopped(Exception):
    pass


class ThreadGroup(Group):
    def _exit(self, status):
        if status:
            raise Stopped


def _one_at_a_time(function, lock):
    def locked(*arguments):
        with lock:  # transformers changes global state while it builds a model
            return function(*arguments)

    return locked


@contextmanager
def parallel(name, tp_size, pp_size, backend=None, *, head=None, **options):
    """Rank 0's runner, and every rank's share of the model."""
    settings, count, shares = settings_for(backend, **options), tp_size * pp_size, {}

    def follow(group):
        with suppress(Stopped):
            loader.follow_steps(name, settings, group)

    def record(checkpoint, settings, draft, group, heads=None, load=loader._load):
        shares[group.parallel.rank] = load(checkpoint, settings, draft, group, heads)
        return shares[group.parallel.rank]

    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        lock = threading.Lock()
        for function in ("skeleton_of", "read_model"):
            patch.setattr(loader, function, _one_at_a_time(getattr(loader, function), lock))
        patch.setattr(loader, "_load", record)
        patch.setattr(group_module, "_BEAT_SECONDS", 0.05)
        leader, *others = (
            ThreadGroup(ParallelConfig(tp_size, pp_size, rank, rank, count, f"file://{folder}/store"))
            for rank in range(count)
        )
        threads = [threading.Thread(target=follow, args=[each], daemon=True) for each in others]
        for thread in threads:
            thread.start()
        yield loader.load_runner(Checkpoint(name, settings), settings, group=leader, head=head), shares
        leader.broadcast("not a step")
        leader.leave()
        for thread in threads:
            thread.join()
