"""Paceline with its defaults, timed at a client of the gateway."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any

from benchmarks.peers.entrant import CONTEXT, PLAIN, Answer, Setting
from benchmarks.processes import program_with, services
from paceline.v1 import generation_pb2 as pb
from paceline_cli.client.timing import time_request

SPECULATION = Setting("speculation")

# Like the peers, the services keep one context and nothing from earlier requests.
_FLAGS = ("--no-enable-prefix-caching", f"--max-model-len={CONTEXT}")


class Paceline:
    def __init__(self, stub: Any, model: str, pids: Sequence[int]) -> None:
        self._stub, self._model, self.pids = stub, model, pids

    async def answer(self, prompt: list[int], settings: Sequence[Setting], limit: int) -> list[Answer]:
        return [await self._answer(prompt, setting, limit) for setting in settings]

    async def _answer(self, prompt: list[int], setting: Setting, limit: int) -> Answer:
        request = pb.GenerateStreamRequest(
            model=self._model,
            tokens=pb.TokenIds(ids=prompt),
            sampling=pb.SamplingOptions(max_tokens=limit, temperature=0),
            speculation=pb.SpeculationOptions(enabled=setting != PLAIN),
        )
        timing = await time_request(self._stub, request)
        first_tokens = len(timing.token_ids) - timing.decoded_tokens
        return Answer(timing.token_ids, first_tokens, timing.first_token_seconds, timing.total_seconds)


@asynccontextmanager
async def paceline(
    forms: Mapping[str, Sequence[str]], draft: str, avx2: bool
) -> AsyncIterator[dict[str, Paceline]]:
    """A verifier for each form's model and flags. Each counts the one proposer and gateway in its memory."""
    async with services() as fleet:
        program = program_with("avx2" if avx2 else None)
        proposer = fleet.start("proposer", draft, *_FLAGS, program=program)
        shared, verifiers, pids = [fleet.newest_pid], [], {}
        for form, (model, *flags) in forms.items():
            verifiers.append(fleet.verifier(form, model, [proposer], *_FLAGS, *flags, program=program))
            pids[form] = fleet.newest_pid
        stub = await fleet.gateway(verifiers)
        shared.append(fleet.newest_pid)
        yield {form: Paceline(stub, form, [pid, *shared]) for form, pid in pids.items()}
