"""The latency of requests with an ordinary JSON schema, here and in another checkout of Paceline."""

import asyncio
import json
import time
from pathlib import Path
from typing import Any

import click
import numpy as np

from benchmarks.processes import program_in, services
from benchmarks.tables import header, row, spread
from paceline.v1 import generation_pb2 as pb
from paceline_cli.commands.up import DEFAULT_DRAFT

_PROMPT = "Bob is 33 and lives in Paris. He likes chess and sailing. Describe him as JSON:\n"


def schema(variant: int) -> dict[str, str]:
    """Variants allow the same texts, and each is new to the cache."""
    properties = {
        "name": {"type": "string", "maxLength": 40},
        "age": {"type": "integer", "minimum": 0},
        "city": {"type": "string"},
        "hobbies": {"type": "array", "items": {"type": "string"}, "maxItems": 3},
    }
    whole = {"title": str(variant), "type": "object", "properties": properties, "required": list(properties)}
    return {"json_schema": json.dumps(whole | {"additionalProperties": False})}


async def timed(stub: Any, model: str, form: dict[str, str] | None) -> tuple[float, float, str]:
    """The milliseconds to the first token and to the last, and the text."""
    sampling = pb.SamplingOptions(temperature=0, max_tokens=32)
    request = pb.GenerateStreamRequest(model=model, prompt=_PROMPT, sampling=sampling, structured_output=form)
    request.speculation.enabled = False  # so that both take the same steps
    start, times, text = time.perf_counter(), [], ""
    async for part in stub.GenerateStream(request):
        times.append(1e3 * (time.perf_counter() - start))
        text += part.choices[0].text
    return times[0], times[-1], text


async def measure(model: str, other: Path, rounds: int) -> None:
    async with services() as running:
        verifiers = [
            running.verifier("here", model, []),
            running.verifier("other", model, [], program=program_in(other)),
        ]
        stub = await running.gateway(verifiers)
        header("Schema", "First token, ms", "More than the other", "Whole answer, ms", "More than the other")
        for name, form in {"None": lambda _: None, "Repeated": lambda _: schema(-1), "New": schema}.items():
            here, there = [], []
            for number in range(rounds + 1):
                order = ("here", "other") if number % 2 else ("other", "here")
                results = {each: await timed(stub, each, form(number)) for each in order}
                if results["here"][2] != results["other"][2]:
                    raise click.ClickException("the two checkouts give different answers")
                here.append(results["here"][:2])
                there.append(results["other"][:2])
            own = np.array(here[1:])
            more = own - np.array(there[1:])
            row(name, *(spread(table[:, at], ".1f") for at in (0, 1) for table in (own, more)))


@click.command(help=__doc__)
@click.argument("other", type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path))
@click.option("--model", default=DEFAULT_DRAFT, show_default=True)
@click.option("--rounds", type=click.IntRange(min=1), default=40, show_default=True)
def main(other: Path, model: str, rounds: int) -> None:
    asyncio.run(measure(model, other, rounds))


if __name__ == "__main__":
    main()
