"""Receivers that build the gRPC API's responses, unary or streamed."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeAlias

from paceline.v1 import generation_pb2 as pb
from paceline_gateway.access.byte_budget import Charge
from paceline_services.protocol import limits

_COPIES = 3  # in memory while a message is sent: its pieces, the joined bytes, and gRPC's buffer
# The protobuf wire tag of `choices`, which is the same in unary and streamed responses.
_CHOICES_TAG = bytes([pb.GenerateResponse.CHOICES_FIELD_NUMBER << 3 | 2])
_LARGE_BYTES = 1 << 20

# Sends one serialised GenerateStreamResponse to the client.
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
        # Prompt logprobs go out with each choice's first part. A verifier's message has only one choice.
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


class _JoinedChoice:
    """Joins one choice's deltas by concatenating their bytes, which protobuf parses as a merge.

    A merge appends lists but overwrites strings, so text and reasoning are accumulated separately.
    """

    def __init__(self) -> None:
        self._deltas, self._text, self._reasoning = bytearray(), bytearray(), bytearray()

    def add(self, delta: pb.Choice) -> int:
        text, reasoning = delta.text.encode(), delta.reasoning.encode()
        rest = pb.Choice()
        rest.CopyFrom(delta)
        rest.index, rest.text, rest.reasoning = 0, "", ""
        rest.ClearField("partial_call")
        data = rest.SerializeToString()
        self._deltas += data
        self._text += text
        self._reasoning += reasoning
        return len(data) + len(text) + len(reasoning)

    def pieces(self, index: int, start: Sequence[bytes]) -> list[bytes]:
        """The bytes of this choice as one item of a response's `choices`, with its tag and length."""
        strings = pb.Choice(index=index, text=self._text.decode(), reasoning=self._reasoning.decode())
        pieces = [*start, bytes(self._deltas), strings.SerializeToString()]
        return [_CHOICES_TAG + _varint(sum(map(len, pieces))), *pieces]


def _varint(number: int) -> bytes:
    data = bytearray()
    while number > 0x7F:
        data.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes((*data, number))


class Joiner:
    """Joins streamed parts into one response. It keeps them as bytes: messages take 5 times the memory."""

    def __init__(self) -> None:
        self._choices: defaultdict[int, _JoinedChoice] = defaultdict(_JoinedChoice)
        self._last = pb.GenerateStreamResponse()
        self.size = 0  # in bytes

    def __len__(self) -> int:
        """The number of choices that have begun."""
        return len(self._choices)

    def add(self, part: pb.GenerateStreamResponse) -> None:
        self._last = part
        for delta in part.choices:
            self.size += self._choices[delta.index].add(delta)

    async def serialize(self, start: Sequence[bytes] = ()) -> bytes:
        """Returns a serialised GenerateResponse, and empties the joiner.

        `start` holds serialised Choice fields (the prompt logprobs) to put before each choice. Protobuf's own
        encoder would block the event loop while it copied the whole answer several times.
        """
        head = pb.GenerateStreamResponse()
        head.CopyFrom(self._last)  # the last part has the totals
        head.ClearField("choices")
        pieces = [head.SerializeToString()]
        large = self.size + len(self) * sum(map(len, start)) > _LARGE_BYTES
        for index in sorted(self._choices):
            pieces += self._choices.pop(index).pieces(index, start)
            if large:
                await asyncio.sleep(0)
        # `bytes.join` releases the GIL for large inputs, so a thread keeps the event loop free.
        return await asyncio.to_thread(b"".join, pieces) if large else b"".join(pieces)
