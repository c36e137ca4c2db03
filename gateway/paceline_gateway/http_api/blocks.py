"""A chat's answer as a run of blocks, which is how the Responses and Messages APIs both see it."""

from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, Protocol

from paceline.v1 import generation_pb2 as pb
from paceline_gateway.call import Call
from paceline_gateway.http_api.call_pieces import CallPieces
from paceline_gateway.http_api.errors import in_openai_terms
from paceline_gateway.http_api.shapes import SpeculationStats, speculation_stats
from paceline_gateway.service import GatewayService
from paceline_services.protocol import limits

Json = dict[str, Any]


@dataclass
class Block:
    index: int
    kind: Literal["reasoning", "text", "call"]
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """For a call, its arguments."""
        return "".join(self.pieces)


@dataclass
class Transcript:
    """The answer so far."""

    prompt_tokens: int = 0
    blocks: list[Block] = field(default_factory=list)
    last: pb.GenerateStreamResponse = field(default_factory=pb.GenerateStreamResponse)  # it has the totals

    @property
    def ending(self) -> pb.Choice:
        return self.last.choices[0] if self.last.choices else pb.Choice()

    @property
    def speculation(self) -> SpeculationStats:
        return speculation_stats(self.last.speculation)


class BlockWriter(Protocol):
    """One API's JSON for an answer. All but `whole` return the events of a stream."""

    def began(self, transcript: Transcript) -> Iterable[Json]: ...
    def opened(self, block: Block) -> Iterable[Json]: ...
    def grew(self, block: Block, piece: str) -> Iterable[Json]: ...
    def closed(self, block: Block, *, cut: bool) -> Iterable[Json]: ...
    def ended(self, transcript: Transcript) -> Iterable[Json]: ...
    def whole(self, transcript: Transcript) -> Json: ...


@dataclass(frozen=True)
class BlockAnswering:
    service: GatewayService
    call: Call
    request: pb.GenerateStreamRequest
    parameters: Mapping[str, str]  # the API's names for fields, for errors
    writer: BlockWriter

    async def whole(self) -> Json:
        return self.writer.whole(await self._run(None))

    async def stream(self, send: Callable[[Json], Awaitable[None]]) -> None:
        for event in self.writer.ended(await self._run(send)):
            await send(event)

    async def _run(self, send: Callable[[Json], Awaitable[None]] | None) -> Transcript:
        receiver = _Receiver(self.call, self.writer, send)
        with in_openai_terms(self.parameters):
            await self.service.run(self.call, self.request, receiver)
        return receiver.transcript


class _Receiver:
    def __init__(
        self, call: Call, writer: BlockWriter, send: Callable[[Json], Awaitable[None]] | None
    ) -> None:
        self._charge, self._writer, self._send = call.charge_answer, writer, send
        self.whole = send is None
        self.start_over()

    def start_over(self) -> None:
        self.transcript, self._calls, self._size = Transcript(), CallPieces(), 0

    def check(self, prompt_tokens: int) -> None:
        self.transcript.prompt_tokens = prompt_tokens

    async def take_prompt_logprobs(self, tokens: Sequence[pb.TokenLogprob]) -> None:
        raise AssertionError("neither API asks for them")

    async def take(self, part: pb.GenerateStreamResponse) -> None:
        self._size += part.ByteSize()
        limits.check_growth(self._size, limits.MAX_GRPC_ANSWER_BYTES)  # it too is encoded in one call
        self._charge(self._size)
        for events in self._advance(part):
            if self._send:
                for event in events():
                    await self._send(event)

    def _advance(self, part: pb.GenerateStreamResponse) -> Iterator[Callable[[], Iterable[Json]]]:
        """Adds the part to the transcript, and at each step yields what would write its events."""
        transcript, writer = self.transcript, self._writer
        blocks, begun, transcript.last = transcript.blocks, bool(transcript.last.choices), part
        if not begun:
            yield partial(writer.began, transcript)
        choice = transcript.ending
        additions = [
            (Block(0, "reasoning"), choice.reasoning, False),
            (Block(0, "text"), choice.text, False),
            *((Block(0, "call", x.id, x.name), x.arguments, x.first) for x in self._calls.of(choice)),
        ]
        for block, piece, is_new in additions:
            if is_new or (piece and not (blocks and blocks[-1].kind == block.kind)):
                if blocks:
                    yield partial(writer.closed, blocks[-1], cut=False)
                blocks.append(replace(block, index=len(blocks)))
                yield partial(writer.opened, blocks[-1])
            if piece:
                blocks[-1].pieces.append(piece)
                yield partial(writer.grew, blocks[-1], piece)
        if choice.finish_reason and not blocks:  # clients expect a first block
            blocks.append(Block(0, "text"))
            yield partial(writer.opened, blocks[-1])
        if choice.finish_reason:
            yield partial(writer.closed, blocks[-1], cut=choice.finish_reason == pb.FINISH_REASON_LENGTH)
