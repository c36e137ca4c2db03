"""Receivers that make the messages of the gRPC API, whole or streamed."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeAlias

from paceline.v1 import generation_pb2 as pb
from paceline_gateway.generation import Joiner
from paceline_services import products

Deliver: TypeAlias = Callable[[pb.GenerateStreamResponse], Awaitable[None]]


class _Messages:
    whole: bool

    def __init__(self, sampling: pb.SamplingOptions) -> None:
        self._sampling = sampling
        self.start_over()

    def check(self, prompt_tokens: int) -> None:
        products.check_grpc_logprobs(self._sampling, prompt_tokens, whole=self.whole)

    async def take_prompt_logprobs(self, tokens: Sequence[pb.TokenLogprob]) -> None:
        self._prompt_slices.append(pb.Choice(prompt_logprobs=tokens).SerializeToString())
        self._prompt_logprobs += len(tokens) * (1 + self._sampling.prompt_logprobs)

    def start_over(self) -> None:
        self._prompt_slices: list[bytes] = []  # serialised, they take a quarter of the memory
        self._prompt_logprobs = 0
        self._begun: set[int] = set()

    async def _begin(self, choice: pb.Choice) -> None:
        """Gives a choice the prompt's logprobs."""
        self._begun.add(choice.index)
        for piece in self._prompt_slices:
            choice.MergeFromString(piece)
            await asyncio.sleep(0)


class StreamedMessages(_Messages):
    whole = False

    def __init__(self, sampling: pb.SamplingOptions, deliver: Deliver) -> None:
        super().__init__(sampling)
        self._deliver = deliver

    async def take(self, part: pb.GenerateStreamResponse) -> None:
        for choice in part.choices if self._prompt_slices else ():
            if choice.index not in self._begun:
                await self._begin(choice)
        await self._deliver(part)


class WholeMessage(_Messages):
    whole = True

    async def take(self, part: pb.GenerateStreamResponse) -> None:
        self._joiner.add(part)
        for delta in part.choices:
            entries = len(delta.logprobs) * (1 + self._sampling.logprobs) + len(delta.spans)
            self._grow(delta.ByteSize(), entries)
            if self._prompt_slices and delta.index not in self._begun:
                self._grow(sum(map(len, self._prompt_slices)), self._prompt_logprobs)
                await self._begin(self._joiner.choice(delta.index))

    def start_over(self) -> None:
        super().start_over()
        self._joiner = Joiner()
        self._bytes = self._entries = 0

    def response(self) -> pb.GenerateResponse:
        return self._joiner.finish()

    def _grow(self, size: int, entries: int) -> None:
        self._bytes += size
        self._entries += entries
        products.check_growth(self._bytes, products.MAX_GRPC_ANSWER_BYTES, "bytes")
        products.check_growth(self._entries, products.MAX_GRPC_LOGPROBS, "logprobs and spans")
