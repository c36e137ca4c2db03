"""Sends harmful inputs, one after another, beside another team's steady stream on a tiny model.

Exits with 1 if a service dies, a process grows by more than 1 GB, or /health or the stream waits for 1 s.
Each process may have 3 GB of data, and the gateway 256 file descriptors. It needs Linux.
"""

import asyncio
import multiprocessing
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import psutil

from benchmarks.forked import fork
from benchmarks.isolation import observer, senders
from benchmarks.isolation.inputs import inputs
from benchmarks.processes import services
from benchmarks.soak import until
from benchmarks.tables import header, row
from paceline import AsyncClient, PacelineError
from paceline_cli.launch.local_stack import CHILD_COMMAND
from tests.tiny import save_tiny

_CAPPED = ("prlimit", f"--data={3 << 30}")
_KEYS = f"{observer.KEY} team=a\n{senders.KEY} team=b\n{senders.LIMITED_KEY} team=c concurrency=1\n"
_MOST_GROWTH, _LONGEST_WAIT = 1e9, 1.0
_AFTERMATH_SECONDS = 2.0  # in which work that outlives its request would show


async def measure(folder: Path, only: str) -> bool:
    target = save_tiny(folder / "target", max_position_embeddings=8192)
    draft = save_tiny(folder / "draft", max_position_embeddings=8192, noise=0.01)
    (folder / "keys").write_text(_KEYS)
    async with services() as running:
        port, pids = running.new_port(), []

        def start(*arguments: str, limits: tuple[str, ...] = ()) -> str:
            address = running.start(*arguments, program=(*_CAPPED, *limits, *CHILD_COMMAND))
            pids.insert(0, running.newest_pid)
            return address

        engine = "--threads=1", "--kv-cache-memory-bytes=256M"
        proposer = start("proposer", draft, *engine)
        verifier = start("verifier", target, f"--proposer={proposer}", *engine)
        flags = f"--verifier={verifier}", f"--port={port}", f"--api-key-file={folder / 'keys'}"
        gateway = senders.Gateway(port, start("gateway", *flags, limits=("--nofile=256",)))
        async with AsyncClient(gateway.address, api_key=observer.KEY) as client:

            async def ready() -> bool:
                with suppress(PacelineError):
                    return bool(await client.list_models())
                return False

            await until(ready)
        return await asyncio.to_thread(_send_each, gateway, pids, only)


def _send_each(gateway: senders.Gateway, pids: list[int], only: str) -> bool:
    """`pids` are those of the gateway, the verifier and the proposer."""
    processes = [psutil.Process(pid) for pid in pids]
    at_start = [each.memory_info().rss for each in processes]
    pipe, far_end = multiprocessing.Pipe()
    with far_end:  # closed here, so that `recv` raises if the observer ends, as it does on Ctrl-C
        watching, passed = fork(observer.observe, gateway.port, pids, far_end), True
    sizes = (f"{name}, MB" for name in ("Gateway", "Verifier", "Proposer", "Largest worker"))
    header("Input", "Answer", "Seconds", "Pause, ms", "`/health`, ms", *sizes)
    for name, send in inputs():
        if only not in name:
            continue
        pipe.send(True)
        time.sleep(0.5)
        start = time.monotonic()
        outcome = send(gateway)
        seconds = time.monotonic() - start
        time.sleep(_AFTERMATH_SECONDS)
        pipe.send(False)
        seen = pipe.recv()
        growth = [*(peak - first for peak, first in zip(seen.services, at_start, strict=True)), seen.worker]
        waits = seen.pause, seen.health
        row(
            name,
            outcome,
            f"{seconds:.1f}",
            *(f"{1e3 * each:.0f}" for each in waits),
            *(f"{each / 1e6:.0f}" for each in growth),
        )
        passed &= max(waits) < _LONGEST_WAIT and max(growth) <= _MOST_GROWTH
        if any(each.status() == psutil.STATUS_ZOMBIE for each in processes):
            click.echo("A service has died.", err=True)
            passed = False
            break
    watching.kill()
    return passed


@click.command(help=__doc__)
@click.option("--only", default="", metavar="TEXT", help="Send only the inputs whose names have this text.")
def main(only: str) -> None:
    with TemporaryDirectory() as folder:
        raise SystemExit(0 if asyncio.run(measure(Path(folder), only)) else 1)


if __name__ == "__main__":
    main()
