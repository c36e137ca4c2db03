"""Drafting ahead against waiting, with verifier and proposer on a core each and a delay between them."""

import asyncio
import os
from collections import defaultdict
from contextlib import suppress

import click

from benchmarks import workloads
from benchmarks.processes import services
from benchmarks.tables import header, row
from paceline_cli.bench.prompts import PROMPTS
from paceline_cli.client.timing import Timing, summarize, time_request
from paceline_cli.commands.up import DEFAULT_DRAFT, DEFAULT_TARGET
from paceline_services.network.addresses import split_address

_DELAYS_MS = (0, 5, 20, 50)
_MODES = {"waiting": "--speculate-ahead=off", "ahead": "--speculate-ahead=auto"}


class Relay:
    """Forwards TCP on loopback, holding the bytes for half the round trip in each direction."""

    def __init__(self, upstream: str) -> None:
        self._upstream = split_address(upstream)
        self.round_trip = 0.0

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError, asyncio.CancelledError):
            far_reader, far_writer = await asyncio.open_connection(*self._upstream)
            await asyncio.gather(self._forward(reader, far_writer), self._forward(far_reader, writer))
        writer.close()

    async def _forward(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        loop, due = asyncio.get_running_loop(), 0.0
        while data := await reader.read(1 << 16):
            due = max(due + 1e-6, loop.time() + self.round_trip / 2)  # in order, even if the delay changes
            loop.call_at(due, writer.write, data)
        writer.close()


async def measure(prompts: list[str], max_tokens: int) -> dict[tuple[int, str], list[Timing]]:
    first, second = sorted(os.sched_getaffinity(0))[:2]
    timings = defaultdict(list)
    async with services() as fleet:
        relay = Relay(fleet.start("proposer", DEFAULT_DRAFT, cpus=[second]))
        server = await asyncio.start_server(relay.serve, "127.0.0.1", 0)
        address = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
        stub = await fleet.gateway(
            [
                fleet.verifier(mode, DEFAULT_TARGET, [address], flag, cpus=[first])
                for mode, flag in _MODES.items()
            ]
        )
        for turn, prompt in enumerate(prompts):
            for delay in _DELAYS_MS[:: -1 if turn % 2 else 1]:
                relay.round_trip = delay / 1000
                for mode in list(_MODES)[:: -1 if turn % 2 else 1]:
                    request = workloads.request(mode, prompt, max_tokens=max_tokens)
                    timings[delay, mode].append(await time_request(stub, request))
            click.echo(f"[{turn + 1}/{len(prompts)}]", err=True)
        server.close()
    return timings


@click.command(help=__doc__)
@click.option("--max-tokens", default=64, show_default=True)
def main(max_tokens: int) -> None:
    timings = asyncio.run(measure(list(PROMPTS.values()), max_tokens))
    speed = {key: summarize(each).decode_tokens_per_second or 0 for key, each in timings.items()}
    header("Round trip, ms", "Waiting, tokens/s", "Ahead, tokens/s", "Against waiting", "Against 0 ms")
    for delay in _DELAYS_MS:
        waiting, ahead = speed[delay, "waiting"], speed[delay, "ahead"]
        row(
            delay,
            f"{waiting:.1f}",
            f"{ahead:.1f}",
            f"{ahead / waiting:.2f}",
            f"{ahead / speed[0, 'ahead']:.0%}",
        )


if __name__ == "__main__":
    main()
