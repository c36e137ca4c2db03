"""Decode speed at the client, and memory, for a target that is quantised or cut over two ranks."""

import asyncio
from collections import defaultdict

import click

from benchmarks import workloads
from benchmarks.processes import services
from benchmarks.tables import header, row
from paceline.v1 import generation_pb2 as pb
from paceline_cli.bench.prompts import PROMPTS
from paceline_cli.client.timing import Timing, summarize, time_request
from paceline_cli.commands.up import DEFAULT_DRAFT, DEFAULT_TARGET

_TARGETS = {
    "plain": (),
    "int8": ("--quantization=int8",),
    "int4": ("--quantization=int4",),
    "tp2": ("--tensor-parallel-size=2",),
    "pp2": ("--pipeline-parallel-size=2",),
}


async def measure(max_tokens: int) -> None:
    timings: dict[tuple[str, bool], list[Timing]] = defaultdict(list)
    async with services() as fleet:
        proposer = fleet.start("proposer", DEFAULT_DRAFT, "--no-enable-prefix-caching")
        stub = await fleet.gateway(
            [fleet.verifier(name, DEFAULT_TARGET, [proposer], *flags) for name, flags in _TARGETS.items()]
        )
        for turn, prompt in enumerate(PROMPTS.values()):
            for name in list(_TARGETS)[:: -1 if turn % 2 else 1]:
                for enabled in (False, True):
                    request = workloads.request(name, prompt, max_tokens=max_tokens, enabled=enabled)
                    timings[name, enabled].append(await time_request(stub, request))
        statuses = {each.model: each for each in (await stub.GetStatus(pb.GetStatusRequest())).verifiers}
        resident = dict(zip(_TARGETS, fleet.largest_residents()[1:], strict=False))

    speed = {key: summarize(each).decode_tokens_per_second or 0 for key, each in timings.items()}
    header(
        "Target",
        "Rank 0's weights",
        "Largest rank, GB",
        "Off, tokens/s",
        "Against plain",
        "On, against off",
        "Same tokens",
    )
    for name in _TARGETS:
        pairs = zip(timings[name, True], timings["plain", False], strict=True)
        row(
            name,
            f"{statuses[name].weight_bytes / statuses['plain'].weight_bytes:.0%}",
            f"{resident[name] / 1e9:.2f}",
            f"{speed[name, False]:.1f}",
            f"{speed[name, False] / speed['plain', False]:.2f}",
            f"{speed[name, True] / speed[name, False]:.2f}",
            f"{sum(one.token_ids == other.token_ids for one, other in pairs)} of {len(PROMPTS)}",
        )


@click.command(help=__doc__)
@click.option("--max-tokens", default=48, show_default=True)
def main(max_tokens: int) -> None:
    asyncio.run(measure(max_tokens))


if __name__ == "__main__":
    main()
