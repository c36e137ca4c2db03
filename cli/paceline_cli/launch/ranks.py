"""Starts the other ranks of a verifier on this host."""

import logging
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from paceline_cli.launch.local_stack import CHILD_COMMAND
from paceline_engine.parallel.config import RENDEZVOUS_VARIABLE, ParallelConfig

log = logging.getLogger(__name__)


@contextmanager
def local_ranks(tp_size: int, pp_size: int) -> Iterator[ParallelConfig]:
    """Reruns this command line for each rank above 0. Ranks rendezvous through a file and use loopback."""
    count, ending = tp_size * pp_size, threading.Event()
    with tempfile.TemporaryDirectory(prefix="paceline-ranks-", ignore_cleanup_errors=True) as folder:
        rendezvous = f"file://{Path(folder, 'store')}"
        shared = {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count), RENDEZVOUS_VARIABLE: rendezvous}
        children = [
            subprocess.Popen(
                [*CHILD_COMMAND, *sys.argv[1:]],
                stdin=subprocess.PIPE,  # see exit_with_parent
                # Its own group: Ctrl-C misses it, and if it is stopped when we exit, the OS sends it SIGHUP.
                process_group=0,
                env=os.environ | shared | {"RANK": str(rank), "LOCAL_RANK": str(rank), "TQDM_DISABLE": "1"},
            )
            for rank in range(1, count)
        ]
        for rank, child in enumerate(children, 1):
            threading.Thread(target=_watch, args=[rank, child, ending], daemon=True).start()
        try:
            yield ParallelConfig(tp_size, pp_size, 0, 0, count, rendezvous)
        finally:
            ending.set()
            for child in children:
                child.kill()
                child.wait()


def leave_signals_to_rank_0() -> None:
    """Ignore the first SIGTERM or SIGINT: launchers signal all ranks, but rank 0 needs the rest to drain.

    A second signal exits, in case rank 0 never ends this rank. A thread handles that, because the main thread
    blocks in native code, where Python's signal handlers do not run.
    """
    received, wake_up = os.pipe()
    os.set_blocking(wake_up, False)
    signal.set_wakeup_fd(wake_up)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: None)
        signal.siginterrupt(number, False)

    def watch() -> None:
        os.read(received, 1)
        log.warning("this rank ends when rank 0 does; signal it again to end it now")
        os.read(received, 1)
        os._exit(1)

    threading.Thread(target=watch, name="signal-watch", daemon=True).start()


def _watch(rank: int, child: "subprocess.Popen[bytes]", ending: threading.Event) -> None:
    """Exits if a rank fails. The ranks' own heartbeat starts only after their rendezvous."""
    if (status := child.wait()) and not ending.is_set():
        log.error("rank %d ended with status %d, so the whole verifier stops", rank, status)
        os._exit(1)
