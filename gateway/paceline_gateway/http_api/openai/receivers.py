"""Receivers that make OpenAI's choices of one prompt's generation, whole or streamed."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, TypeAlias, TypeVar

from paceline.v1 import generation_pb2 as pb
from paceline_gateway.access.byte_budget import Charge
from paceline_gateway.http_api import shapes
from paceline_gateway.http_api.encoded import Document
from paceline_gateway.http_api.openai.choices import (
    ChoiceWriter,
    PromptLogprobs,
    WholeChoice,
    with_prompt_logprobs,
)
from paceline_services.protocol import limits

C = TypeVar("C", WholeChoice, ChoiceWriter)
# Gets a part, one of its choices, and that choice as OpenAI's.
SendChoice: TypeAlias = Callable[
    [pb.GenerateStreamResponse, pb.Choice, shapes.Choice | Document], Awaitable[None]
]


class AnswerSize:
    """The bytes of JSON that the gateway holds for one HTTP request, over all of its prompts."""

    def __init__(self, charge: Charge) -> None:
        self._charge = charge
        self._size = 0

    def add(self, size: int) -> None:
        self._size += size
        limits.check_growth(self._size, limits.MAX_HTTP_ANSWER_BYTES)
        self._charge(self._size)


class _Choices(Generic[C]):
    whole: bool

    def __init__(
        self, request: pb.GenerateStreamRequest, first_index: int, with_token_ids: bool, total: AnswerSize
    ) -> None:
        self._request = request
        self._first_index = first_index
        self._with_token_ids = with_token_ids
        self._answer_size = total
        self._size = 0
        self._choices: dict[int, C] = {}
        self._prompt: PromptLogprobs | None = None
        # The latest part. The last one has the totals.
        self.last = pb.GenerateStreamResponse()

    def check(self, prompt_tokens: int) -> None:
        limits.check_logprobs(self._request.sampling, prompt_tokens, whole=self.whole)

    async def take_prompt_logprobs(self, tokens: Sequence[pb.TokenLogprob]) -> None:
        self._prompt = prompt = self._prompt or PromptLogprobs()
        before = prompt.size
        prompt.extend(list(tokens))
        self._grow(prompt.size - before)

    def start_over(self) -> None:
        self._grow(-self._size)
        self._prompt = None

    def _grow(self, size: int) -> None:
        self._size += size
        self._answer_size.add(size)

    def _writer(self, index: int) -> ChoiceWriter:
        return ChoiceWriter(self._first_index + index, self._request, self._with_token_ids, self._prompt)


class WholeChoices(_Choices[WholeChoice]):
    whole = True

    async def take(self, part: pb.GenerateStreamResponse) -> None:
        self.last = part
        for delta in part.choices:
            choice = self._choices.get(delta.index) or await self._begin(delta)
            before = choice.size
            choice.add(delta)
            self._grow(choice.size - before)

    def start_over(self) -> None:
        super().start_over()
        self._choices.clear()

    async def documents(self) -> list[Document]:
        documents: list[Document] = []
        for index in sorted(self._choices):
            if documents:
                await asyncio.sleep(0)
            documents.append(self._choices.pop(index).document())
        return documents

    async def _begin(self, delta: pb.Choice) -> WholeChoice:
        if self._prompt:
            await self._prompt.place(delta)
        self._choices[delta.index] = WholeChoice(self._writer(delta.index), self._prompt)
        return self._choices[delta.index]


class StreamedChoices(_Choices[ChoiceWriter]):
    whole = False

    def __init__(
        self,
        request: pb.GenerateStreamRequest,
        first_index: int,
        with_token_ids: bool,
        total: AnswerSize,
        send: SendChoice,
    ) -> None:
        super().__init__(request, first_index, with_token_ids, total)
        self._send = send

    async def take(self, part: pb.GenerateStreamResponse) -> None:
        self.last = part
        if not self._choices and self._request.HasField("chat"):
            # In order and before any text, as the accumulator of OpenAI's library needs them.
            for index in range(self._request.sampling.n or 1):
                await self._send(part, pb.Choice(), self._begin(index).opening())
        for delta in part.choices:
            choice: shapes.Choice | Document
            if writer := self._choices.get(delta.index):
                choice = writer.part(delta)
            elif self._prompt:
                await self._prompt.place(delta)
                choice = with_prompt_logprobs(self._begin(delta.index).part(delta), self._prompt)
            else:
                choice = self._begin(delta.index).part(delta)
            await self._send(part, delta, choice)

    def _begin(self, index: int) -> ChoiceWriter:
        self._choices[index] = writer = self._writer(index)
        return writer
