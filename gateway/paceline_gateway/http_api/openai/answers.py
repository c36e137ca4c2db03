"""Runs the generations of one HTTP request, and puts their answer together, whole or as chunks."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from paceline.v1 import generation_pb2 as pb
from paceline_gateway.call import Call
from paceline_gateway.http_api import shapes
from paceline_gateway.http_api.encoded import Document
from paceline_gateway.http_api.errors import in_openai_terms
from paceline_gateway.http_api.openai.bodies import GenerationBody
from paceline_gateway.http_api.openai.receivers import AnswerSize, StreamedChoices, WholeChoices
from paceline_gateway.http_api.openai.translation import Generation
from paceline_gateway.service import GatewayService
from paceline_services.protocol import limits
from paceline_services.protocol.validation import validate_generate

T = TypeVar("T")

# The most choices of a list of prompts that run at once. The rest wait here, not in a verifier's queue.
_CHOICES_AT_ONCE = 64
_EXTRA_PROMPTS = 256  # running prompts of all of a tenant's lists, beyond each list's first
_ADDED_TOKENS = 4  # the most that a tokenizer is taken to put around a text, such as BOS


class Answering:
    """Choice `c` of prompt `p` has the index `p * n + c`. If one prompt fails, the others are cancelled."""

    def __init__(
        self, service: GatewayService, call: Call, body: GenerationBody, prompts: Sequence[Generation]
    ) -> None:
        self._service = service
        self._call = call
        self._prompts = prompts
        self._chat = prompts[0].request.HasField("chat")
        self._n = body.n or 1
        at_once = max(1, _CHOICES_AT_ONCE // max(1, self._n))
        self._at_once = min(at_once, call.key.concurrency or at_once, len(prompts))
        self._with_token_ids = bool(body.return_token_ids)
        options = body.stream_options
        self._running_usage = bool(options and options.continuous_usage_stats)
        self._final_usage = bool(options and options.include_usage)
        self._created = int(time.time())
        self._model = ""
        self._answer_size = AnswerSize(call.charge_answer)
        self._finished = 0
        # Sums over the prompts that have ended.
        self._usage = pb.Usage()
        self._speculation = pb.SpeculationStats()
        # Counts for chunks before the end.
        self._so_far = pb.Usage()

    @property
    def copied_bytes(self) -> int:
        """The extra memory for the copies of the options that concurrently running prompts hold."""
        shared = self._prompts[0].shared
        return 0 if shared is None else (self._at_once - 1) * shared.ByteSize()

    async def whole(self) -> Document:
        """The encoded shapes.Answer."""

        async def generate(prompt: int, request: pb.GenerateStreamRequest) -> list[Document]:
            receiver = WholeChoices(request, prompt * self._n, self._with_token_ids, self._answer_size)
            await self._service.run(self._call, request, receiver, self._at_once)
            self._count(receiver.last)
            return await receiver.documents()

        await self._check_list(whole=True)
        choices = [choice for each in await self._for_each_prompt(generate) for choice in each]
        answer = self._answer("chat.completion")
        answer["usage"], answer["speculation"] = self._totals()
        return Document.of_object({**answer, "choices": Document.of_array(choices)})

    async def stream(self, send: Callable[[shapes.Answer | Document], Awaitable[None]]) -> None:
        # The chunk that ends the last choice waits for the totals, so that no chunk is sent just for them.
        closing: list[tuple[shapes.Answer, shapes.Choice | Document | None]] = []

        async def deliver(
            part: pb.GenerateStreamResponse, delta: pb.Choice, choice: shapes.Choice | Document
        ) -> None:
            self._model = part.model
            self._so_far.completion_tokens += len(delta.token_ids)
            self._finished += bool(delta.finish_reason)
            if self._finished == len(self._prompts) * self._n:
                closing.append((self._chunk(), choice))
            else:
                await send(_with_choice(self._chunk(), choice))

        async def generate(prompt: int, request: pb.GenerateStreamRequest) -> None:
            if self._running_usage:
                length = await self._prompt_length(request)
                self._so_far.prompt_tokens += length
            receiver = StreamedChoices(
                request, prompt * self._n, self._with_token_ids, self._answer_size, deliver
            )
            await self._service.run(self._call, request, receiver, self._at_once)
            self._count(receiver.last)
            receiver.start_over()  # the prompt's logprobs have been sent, and count no longer

        await self._check_list(whole=False)
        await self._for_each_prompt(generate)
        if self._final_usage or not closing:
            closing.append((self._chunk(), None))
        last, _ = closing[-1]
        usage, last["speculation"] = self._totals()
        if self._final_usage or self._running_usage:
            last["usage"] = usage
        for chunk, choice in closing:
            await send(_with_choice(chunk, choice) if choice else chunk)

    async def _check_list(self, *, whole: bool) -> None:
        """Checks the limits on a list's totals before any prompt runs. The service checks each prompt."""
        first, count = self._prompts[0], len(self._prompts)
        if (shared := first.shared) is None:
            return
        sampling = shared.sampling
        with in_openai_terms(first.parameters):
            # First, so that an option out of range is reported itself, and not as too large a total.
            validate_generate(replace(first, request=pb.GenerateStreamRequest(prompt="")).in_full())
            limits.check_predictions(shared.prediction, count)
            ids = sum(len(each.request.tokens.ids) for each in self._prompts)
            limits.check_logprobs(sampling, ids, count, whole=whole)
            if not (sampling.echo and first.request.HasField("prompt")):
                return
            sizes = [len(each.request.prompt.encode()) for each in self._prompts]
            limits.check_echo(sampling, sizes)
        # A token has at least one byte, so most lists of texts pass without being tokenized.
        tokens, unread = 0, sum(sizes) + _ADDED_TOKENS * count
        for prompt, size in zip(self._prompts, sizes, strict=True):
            if limits.count_logprobs(sampling, tokens + unread, count, whole=whole) <= limits.MAX_LOGPROBS:
                return
            with in_openai_terms(prompt.parameters):
                tokens += await self._prompt_length(prompt.in_full())
                limits.check_logprobs(sampling, tokens, count, whole=whole)
            unread -= size + _ADDED_TOKENS

    async def _for_each_prompt(
        self, work: Callable[[int, pb.GenerateStreamRequest], Coroutine[Any, Any, T]]
    ) -> list[T]:
        waiting, results = enumerate(self._prompts), dict[int, T]()
        extra, tenant, unstarted = self._service.extra_prompts, self._call.key.tenant, self._at_once - 1

        async def worker() -> None:
            nonlocal unstarted
            for index, prompt in waiting:
                while unstarted and extra[tenant] < _EXTRA_PROMPTS:
                    unstarted -= 1
                    extra[tenant] += 1
                    group.create_task(worker()).add_done_callback(lambda _: extra.subtract([tenant]))
                with in_openai_terms(prompt.parameters):
                    results[index] = await work(index, prompt.in_full())

        async with asyncio.TaskGroup() as group:
            group.create_task(worker())
        return [results[index] for index in sorted(results)]

    async def _prompt_length(self, request: pb.GenerateStreamRequest) -> int:
        """Tokenizes the prompt, because a verifier reports its length only in the last message."""
        if request.HasField("tokens"):
            return len(request.tokens.ids)
        question = pb.TokenizeRequest(model=request.model, prompt=request.prompt)
        if request.HasField("add_special_tokens"):
            question.add_special_tokens = request.add_special_tokens
        if self._chat:
            question.chat.CopyFrom(request.chat)
        return len(
            (await self._service.tokenize(replace(self._call, method="/tokenize"), question)).token_ids
        )

    def _count(self, response: pb.GenerateStreamResponse) -> None:
        self._model = response.model
        if response.HasField("usage"):
            for total, part in ((self._usage, response.usage), (self._speculation, response.speculation)):
                for field, value in part.ListFields():
                    setattr(total, field.name, getattr(total, field.name) + value)

    def _totals(self) -> tuple[shapes.Usage, shapes.SpeculationStats]:
        usage = _usage(self._usage)
        usage["prompt_tokens_details"] = {"cached_tokens": self._usage.cached_tokens}
        usage["completion_tokens_details"] = {"reasoning_tokens": self._usage.reasoning_tokens}
        return usage, shapes.speculation_stats(self._speculation)

    def _chunk(self) -> shapes.Answer:
        chunk = self._answer("chat.completion.chunk")
        if self._running_usage:
            chunk["usage"] = _usage(self._so_far)
        elif self._final_usage:
            chunk["usage"] = None
        return chunk

    def _answer(self, chat_object: str) -> shapes.Answer:
        return {
            "id": ("chatcmpl-" if self._chat else "cmpl-") + self._call.request_id,
            "object": chat_object if self._chat else "text_completion",
            "created": self._created,
            "model": self._model,
            "choices": [],
        }


def _with_choice(chunk: shapes.Answer, choice: shapes.Choice | Document) -> shapes.Answer | Document:
    if isinstance(choice, Document):
        return Document.of_object({**chunk, "choices": Document.of_array([choice])})
    chunk["choices"].append(choice)
    return chunk


def _usage(usage: pb.Usage) -> shapes.Usage:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
