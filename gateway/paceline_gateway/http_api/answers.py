"""Runs the generations of one HTTP request, and puts their answer together, whole or as chunks."""

import asyncio
import functools
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from paceline.v1 import generation_pb2 as pb
from paceline_gateway.call import Call
from paceline_gateway.core import Core
from paceline_gateway.http_api import shapes
from paceline_gateway.http_api.bodies import GenerationBody
from paceline_gateway.http_api.choices import ChoiceWriter
from paceline_gateway.http_api.errors import in_openai_terms
from paceline_gateway.http_api.translation import Generation

T = TypeVar("T")

# Of a list of prompts. The others wait here, so that a long list neither fills a queue nor is refused by one.
_CHOICES_AT_ONCE = 64


class Answering:
    """Choice `c` of prompt `p` has the index `p * n + c`. If one prompt fails, the others are cancelled."""

    def __init__(self, core: Core, call: Call, body: GenerationBody, prompts: Sequence[Generation]) -> None:
        self._core = core
        self._call = call
        self._prompts = prompts
        self._chat = prompts[0].request.HasField("chat")
        self._n = body.n or 1
        self._with_token_ids = bool(body.return_token_ids)
        options = body.stream_options
        self._running_usage = bool(options and options.continuous_usage_stats)
        self._final_usage = bool(options and options.include_usage)
        self._created = int(time.time())
        self._model = ""
        self._writers: dict[int, ChoiceWriter] = {}
        self._finished = 0
        # Sums over the prompts that have ended.
        self._usage = pb.Usage()
        self._speculation = pb.SpeculationStats()
        # Counts for chunks before the end.
        self._so_far = pb.Usage()

    async def whole(self) -> shapes.Answer:
        async def generate(prompt: int, request: pb.GenerateStreamRequest) -> list[shapes.Choice]:
            response = await self._core.generate(self._call, request)
            self._count(response)
            return [self._writer(prompt, choice.index).whole(choice) for choice in response.choices]

        choices = [choice for each in await self._for_each_prompt(generate) for choice in each]
        answer = self._answer("chat.completion", choices)
        answer["usage"], answer["speculation"] = self._totals()
        return answer

    async def stream(self, send: Callable[[shapes.Answer], Awaitable[None]]) -> None:
        # The chunk that ends the last choice waits for the totals, so that no chunk is sent just for them.
        closing: list[shapes.Answer] = []

        async def deliver(prompt: int, part: pb.GenerateStreamResponse) -> None:
            self._count(part)
            if self._chat and not self._writers:
                # In order and before any text, as the accumulator of OpenAI's library needs them.
                for index in range(self._n):
                    await send(self._chunk([self._writer(prompt, index).opening()]))
            for choice in part.choices:
                self._so_far.completion_tokens += len(choice.token_ids)
                self._finished += bool(choice.finish_reason)
                chunk = self._chunk([self._writer(prompt, choice.index).part(choice)])
                if self._finished == len(self._prompts) * self._n:
                    closing.append(chunk)
                else:
                    await send(chunk)

        async def generate(prompt: int, request: pb.GenerateStreamRequest) -> None:
            if self._running_usage:
                length = await self._prompt_length(request)
                self._so_far.prompt_tokens += length
            await self._core.stream(self._call, request, functools.partial(deliver, prompt))

        await self._for_each_prompt(generate)
        if self._final_usage or not closing:
            closing.append(self._chunk([]))
        usage, closing[-1]["speculation"] = self._totals()
        if self._final_usage or self._running_usage:
            closing[-1]["usage"] = usage
        for chunk in closing:
            await send(chunk)

    async def _for_each_prompt(
        self, work: Callable[[int, pb.GenerateStreamRequest], Coroutine[Any, Any, T]]
    ) -> list[T]:
        at_once = max(1, _CHOICES_AT_ONCE // max(1, self._n))
        turns = asyncio.Semaphore(min(at_once, self._call.key.concurrency or at_once))

        async def run(index: int, prompt: Generation) -> T:
            async with turns:
                with in_openai_terms(prompt.parameters):
                    return await work(index, prompt.request)

        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(run(*each)) for each in enumerate(self._prompts)]
        return [task.result() for task in tasks]

    async def _prompt_length(self, request: pb.GenerateStreamRequest) -> int:
        """A verifier reports it only at the end."""
        if request.HasField("tokens"):
            return len(request.tokens.ids)
        question = pb.TokenizeRequest(model=request.model, prompt=request.prompt)
        if self._chat:
            question.chat.CopyFrom(request.chat)
        return len((await self._core.tokenize(replace(self._call, method="/tokenize"), question)).token_ids)

    def _writer(self, prompt: int, choice: int) -> ChoiceWriter:
        index = prompt * self._n + choice
        if index not in self._writers:
            self._writers[index] = ChoiceWriter(index, self._prompts[prompt].request, self._with_token_ids)
        return self._writers[index]

    def _count(self, response: pb.GenerateResponse | pb.GenerateStreamResponse) -> None:
        self._model = response.model
        if response.HasField("usage"):
            for total, part in ((self._usage, response.usage), (self._speculation, response.speculation)):
                for field, value in part.ListFields():
                    setattr(total, field.name, getattr(total, field.name) + value)

    def _totals(self) -> tuple[shapes.Usage, shapes.SpeculationStats]:
        usage, stats = _usage(self._usage), self._speculation
        usage["prompt_tokens_details"] = {"cached_tokens": self._usage.cached_tokens}
        return usage, {
            "rounds": stats.rounds,
            "drafted_tokens": stats.drafted_tokens,
            "accepted_tokens": stats.accepted_tokens,
        }

    def _chunk(self, choices: list[shapes.Choice]) -> shapes.Answer:
        chunk = self._answer("chat.completion.chunk", choices)
        if self._running_usage:
            chunk["usage"] = _usage(self._so_far)
        elif self._final_usage:
            chunk["usage"] = None
        return chunk

    def _answer(self, chat_object: str, choices: list[shapes.Choice]) -> shapes.Answer:
        return {
            "id": ("chatcmpl-" if self._chat else "cmpl-") + self._call.request_id,
            "object": chat_object if self._chat else "text_completion",
            "created": self._created,
            "model": self._model,
            "choices": choices,
        }


def _usage(usage: pb.Usage) -> shapes.Usage:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
