"""Receivers that make the messages of the gRPC API, whole or streamed."""

from collections.abc import Awaitable, Callable, Sequence
from typing import TypeAlias

from paceline.v1 import generation_pb2 as pb
from paceline_gateway.access.byte_budget import Charge
from paceline_gateway.generation import Joiner
from paceline_services.protocol import limits

_COPIES = 3  # of a message that is being sent: its pieces, the whole, and gRPC's own

# Gets a serialised GenerateStreamResponse.
Deliver: TypeAlias = Callable[[bytes], Awaitable[None]]


class _Messages:
    whole: bool

    def __init__(self, sampling: pb.SamplingOptions, charge: Charge) -> None:
        self._sampling = sampling
        self._charge = charge
        self.start_over()

    def check(self, prompt_tokens: int) -> None:
        limits.check_grpc_logprobs(self._sampling, prompt_tokens, whole=self.whole)

    async def take_prompt_logprobs(self, tokens: Sequence[pb.TokenLogprob]) -> None:
        self._prompt_slices.append(pb.Choice(prompt_logprobs=tokens).SerializeToString())
        self._prompt_bytes += len(self._prompt_slices[-1])
        self._hold(self._prompt_bytes)

    def start_over(self) -> None:
        self._prompt_slices: list[bytes] = []  # serialised Choices
        self._prompt_bytes = 0

    def _hold(self, size: int) -> None:
        limits.check_growth(size, limits.MAX_GRPC_ANSWER_BYTES)
        self._charge(_COPIES * size)


class StreamedMessages(_Messages):
    whole = False

    def __init__(self, sampling: pb.SamplingOptions, charge: Charge, deliver: Deliver) -> None:
        super().__init__(sampling, charge)
        self._deliver = deliver
        self._begun: set[int] = set()

    async def take(self, part: pb.GenerateStreamResponse) -> None:
        # A verifier's message has one choice.
        if self._prompt_slices and part.choices[0].index not in self._begun:
            self._begun.add(part.choices[0].index)
            (joiner := Joiner()).add(part)
            await self._deliver(await joiner.serialize(self._prompt_slices))
        else:
            await self._deliver(part.SerializeToString())


class WholeMessage(_Messages):
    whole = True

    async def take(self, part: pb.GenerateStreamResponse) -> None:
        self._joiner.add(part)
        self._hold(self._joiner.size + len(self._joiner) * self._prompt_bytes)

    def start_over(self) -> None:
        super().start_over()
        self._joiner = Joiner()

    async def response(self) -> bytes:
        return await self._joiner.serialize(self._prompt_slices)
