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
    """Runs this command line again for each. They meet through a private file, and talk on loopback."""
    count, ending = tp_size * pp_size, threading.Event()
    with tempfile.TemporaryDirectory(prefix="paceline-ranks-", ignore_cleanup_errors=True) as folder:
        rendezvous = f"file://{Path(folder, 'store')}"
        shared = {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count), RENDEZVOUS_VARIABLE: rendezvous}
        children = [
            subprocess.Popen(
                [*CHILD_COMMAND, *sys.argv[1:]],
                stdin=subprocess.PIPE,  # see exit_with_parent
                # Out of Ctrl-C's reach, and hung up by the system if it is frozen when this process ends.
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
    """A launcher signals every rank at once. Rank 0 needs the others while it drains, and then ends them.

    A second signal ends this rank all the same, since rank 0 may never come. A thread sees to that: the main
    one waits in native code, where Python's handlers do not run.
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
    """The ranks' heartbeat does not cover the time before they have met."""
    if (status := child.wait()) and not ending.is_set():
        log.error("rank %d ended with status %d, so the whole verifier stops", rank, status)
        os._exit(1)
