"""End-to-end speed under load and with a useless draft, and what the prefix cache saves."""

import asyncio
import statistics
import tempfile
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

import click
from transformers import AutoModelForCausalLM

from benchmarks import workloads
from benchmarks.processes import services
from benchmarks.tables import header, row
from paceline.v1 import generation_pb2 as pb
from paceline_cli.bench.prompts import PROMPTS
from paceline_cli.client.timing import time_request
from paceline_cli.commands.up import DEFAULT_DRAFT, DEFAULT_TARGET
from paceline_engine.loading.checkpoint import Checkpoint
from paceline_engine.settings import EngineSettings

_QUESTIONS = [PROMPTS[kind] for kind in ("explanation", "code", "writing", "arithmetic")]


@dataclass(frozen=True)
class Scenario:
    prompts: Sequence[str]
    max_tokens: int
    gap: float = 0.0  # seconds between arrivals
    cached: bool = (
        True  # whether the target has the prompts' full pages, which leaves mostly decoding to time
    )


def _questions(count: int) -> list[str]:
    return [f"{question} ({index})" for index, question in enumerate(islice(cycle(_QUESTIONS), count))]


SCENARIOS = {
    "concurrency 1": Scenario(_questions(1), 48),
    "concurrency 4": Scenario(_questions(4), 32),
    "concurrency 16": Scenario(_questions(16), 16),
    "ramp from 1 to 16 and back": Scenario(_questions(16), 24, gap=0.4),
    "long prompt, ten tokens": Scenario(
        [f"{workloads.long_text(300)}\n\nWhat are these entries about?"], 10, cached=False
    ),
}


def save_random_draft(folder: str) -> None:
    checkpoint = Checkpoint(DEFAULT_DRAFT, EngineSettings())
    AutoModelForCausalLM.from_config(checkpoint.config).save_pretrained(folder)
    checkpoint.tokenizer.save_pretrained(folder)


async def wall_time(stub: Any, scenario: Scenario, **speculation: object) -> float:
    async def one(index: int, prompt: str) -> None:
        await asyncio.sleep(index * scenario.gap)
        salt = "" if scenario.cached else uuid.uuid4().hex
        await time_request(
            stub,
            workloads.request("target", prompt, max_tokens=scenario.max_tokens, salt=salt, **speculation),
        )

    start = time.perf_counter()
    await asyncio.gather(*(one(*each) for each in enumerate(scenario.prompts)))
    return time.perf_counter() - start


async def second_turn(stub: Any) -> None:
    salt, history = uuid.uuid4().hex, f"{workloads.long_text(660)}\n\nDescribe these entries."

    async def ask(*turns: str, salt: str, max_tokens: int = 1) -> tuple[pb.GenerateResponse, float]:
        request = workloads.request(
            "target", *turns, max_tokens=max_tokens, salt=salt, drafts=[DEFAULT_DRAFT]
        )
        start = time.perf_counter()
        return await stub.Generate(
            pb.GenerateRequest.FromString(request.SerializeToString())
        ), time.perf_counter() - start

    first, _ = await ask(history, salt=salt, max_tokens=32)
    turns = history, first.choices[0].text, "Which entry is the longest?"
    (reply, warm), (_, cold) = await ask(*turns, salt=salt), await ask(*turns, salt=uuid.uuid4().hex)
    print(
        f"\nA second turn of {reply.usage.prompt_tokens} tokens, {reply.usage.cached_tokens} of them cached: "
        f"first token after {warm:.2f} s, against {cold:.2f} s cold ({cold / warm:.1f}x)."
    )


async def measure(names: Sequence[str], repeats: int, random_draft: str) -> None:
    modes = {
        "off": {"enabled": False},
        "good": {"drafts": [DEFAULT_DRAFT, "lookup"]},
        "random": {"drafts": [random_draft, "lookup"]},
    }
    async with services() as fleet:
        proposer = fleet.start("proposer", DEFAULT_DRAFT, random_draft, "--no-enable-prefix-caching")
        stub = await fleet.gateway([fleet.verifier("target", DEFAULT_TARGET, [proposer])])
        await wall_time(stub, Scenario(_questions(16), 1), enabled=False)
        print("Speed against speculation off: the median, and the range.")
        header("Load", "Good draft", "Random draft")
        for name in names:
            times: dict[str, list[float]] = {mode: [] for mode in modes}
            for repeat in range(repeats):
                for mode in ["good", "off", "random"][:: -1 if repeat % 2 else 1]:
                    times[mode].append(await wall_time(stub, SCENARIOS[name], **modes[mode]))
            cells = []
            for mode in ("good", "random"):
                ratios = [off / on for off, on in zip(times["off"], times[mode], strict=True)]
                cells.append(f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")
            row(name, *cells)
        await second_turn(stub)


@click.command(help=__doc__)
@click.option(
    "--scenario", "names", type=click.Choice(list(SCENARIOS)), multiple=True, default=list(SCENARIOS)
)
@click.option("--repeats", default=5, show_default=True)
def main(names: tuple[str, ...], repeats: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        save_random_draft(folder)
        asyncio.run(measure(names, repeats, folder))


if __name__ == "__main__":
    main()
