"""The official `openai` package, as it is, against a stack that drafts."""

import re
from typing import Literal

import openai
import pydantic
import pytest
import pytest_asyncio
import torch

from tests.stack.harness import drafting
from tests.tiny import byte_tokenizer, greedy_reference, reference_model

pytestmark = [
    pytest.mark.asyncio(loop_scope="module"),
    pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning"),  # what it says of /v1/completions
]

TOKENIZER = byte_tokenizer()
MESSAGES = [{"role": "user", "content": "one two three"}]
SAMPLED = {"model": "tiny", "temperature": 1, "seed": 3}
PLAIN = {"speculation": {"enabled": False}}


class Weather(pydantic.BaseModel):
    sky: Literal["clear", "grey"]
    windy: bool


@pytest.fixture(scope="module")
def target(tiny):
    return tiny(max_position_embeddings=1024)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def client(tiny, target):
    async with (
        drafting(target, tiny(noise=0.01), served_model_name="tiny") as stack,
        openai.AsyncOpenAI(
            base_url=f"{stack.gateway.service.http_url}/v1", api_key="unused", max_retries=0
        ) as client,
    ):
        yield client


async def test_models_are_listed_and_retrieved(client):
    (model,) = [model async for model in client.models.list()]
    assert (model.id, model.max_model_len) == ("tiny", 1024)
    assert await client.models.retrieve("tiny") == model


async def test_a_greedy_completion_is_transformers_own_and_has_16_tokens(client, target):
    prompt = TOKENIZER.encode("one two three")
    extra = {"return_token_ids": True, "speculation": {"return_spans": True}}
    answer = await client.completions.create(model="tiny", prompt=prompt, temperature=0, extra_body=extra)
    (choice,) = openai.types.Completion.model_validate(answer.to_dict()).choices
    assert choice.token_ids == greedy_reference(reference_model(target), prompt, 16)
    assert (choice.finish_reason, answer.usage.total_tokens) == ("length", len(prompt) + 16)
    assert "".join(span["text"] for span in choice.spans) == choice.text
    assert answer.speculation["accepted_tokens"] > 0


async def test_a_list_of_prompts_times_n_equals_each_prompt_alone_whole_and_streamed(client):
    options, prompts = SAMPLED | {"n": 2, "max_tokens": 8}, ["one", "two three", "four"]
    alone = [await client.completions.create(prompt=each, extra_body=PLAIN, **options) for each in prompts]
    expected = [choice.text for answer in alone for choice in answer.choices]
    for listed in (prompts, [TOKENIZER.encode(each) for each in prompts]):
        whole = await client.completions.create(prompt=listed, **options)
        assert [(choice.index, choice.text) for choice in whole.choices] == list(enumerate(expected))
        assert whole.usage.total_tokens == sum(answer.usage.total_tokens for answer in alone)
        assert whole.speculation["accepted_tokens"]
    streamed = [""] * 6
    async for chunk in await client.completions.create(prompt=prompts, stream=True, **options):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == expected
    assert len(set(expected)) == 6


@pytest.mark.parametrize("max_tokens", [0, 1])
async def test_an_echoed_prompt_is_scored_as_transformers_scores_it(client, target, max_tokens):
    prompt = "one two three"
    ids = TOKENIZER.encode(prompt)
    answer = await client.completions.create(
        model="tiny", prompt=prompt, echo=True, logprobs=1, max_tokens=max_tokens, temperature=0
    )
    (choice,) = answer.choices
    scores = choice.logprobs
    with torch.no_grad():
        rows = reference_model(target)(torch.tensor([ids])).logits[0].log_softmax(-1)
    expected = [row[token].item() for row, token in zip(rows, ids[1:], strict=False)]
    assert scores.token_logprobs[: len(ids)] == pytest.approx([None, *expected], abs=1e-3)
    best = [max(top.values()) for top in scores.top_logprobs[1:]]
    assert best == pytest.approx(rows.max(-1).values[: len(ids) - 1 + max_tokens].tolist(), abs=1e-3)
    assert scores.tokens[: len(ids)] == ["o", "n", "e", " two", " three"]
    assert scores.text_offset == [0, 1, 2, 3, 7, 13][: len(ids) + max_tokens]
    assert choice.text.startswith(prompt)


async def test_a_chat_stream_accumulates_to_the_whole_answer_without_speculation(client):
    options = SAMPLED | {"messages": MESSAGES, "n": 3, "logprobs": True, "top_logprobs": 2}
    options |= {"max_completion_tokens": 12, "presence_penalty": 1}
    whole = await client.chat.completions.create(extra_body=PLAIN, **options)
    openai.types.chat.ChatCompletion.model_validate(whole.to_dict())
    async with client.chat.completions.stream(stream_options={"include_usage": True}, **options) as stream:
        async for event in stream:
            if event.type == "chunk":
                openai.types.chat.ChatCompletionChunk.model_validate(event.chunk.to_dict())
                totals = event.chunk.to_dict().get("speculation")
        streamed = stream.current_completion_snapshot
    for joined, choice in zip(streamed.choices, whole.choices, strict=True):
        assert (joined.message.content, joined.finish_reason) == (
            choice.message.content,
            choice.finish_reason,
        )
        assert joined.logprobs.content == choice.logprobs.content
        assert {len(token.top_logprobs) for token in choice.logprobs.content} == {2}
    assert streamed.usage.total_tokens == whole.usage.total_tokens
    assert whole.speculation["rounds"] == 0 < totals["accepted_tokens"]


async def test_usage_in_every_chunk_ends_at_the_total_and_a_repeated_prompt_is_cached(client):
    options = SAMPLED | {"messages": [{"role": "user", "content": "x" * 70}], "max_tokens": 6}
    await client.chat.completions.create(**options)
    running = {"include_usage": True, "continuous_usage_stats": True}
    stream = await client.chat.completions.create(stream=True, stream_options=running, **options)
    *before, last = [chunk.usage async for chunk in stream]
    assert {usage.prompt_tokens for usage in before} == {last.prompt_tokens}
    assert before[-1].completion_tokens == last.completion_tokens
    assert last.prompt_tokens_details.cached_tokens == 64


async def test_an_answer_parses_into_a_pydantic_model_or_matches_a_regex(client):
    answer = await client.chat.completions.parse(messages=MESSAGES, response_format=Weather, **SAMPLED)
    assert isinstance(answer.choices[0].message.parsed, Weather)
    digits = await client.completions.create(prompt="x", extra_body={"guided_regex": "[0-9]{3}"}, **SAMPLED)
    assert re.fullmatch("[0-9]{3}", digits.choices[0].text)


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "Weather"}}])
async def test_a_tool_call_is_the_same_streamed_and_can_be_answered(client, choice):
    options = SAMPLED | {"tools": [openai.pydantic_function_tool(Weather)], "parallel_tool_calls": False}
    whole = await client.chat.completions.parse(messages=MESSAGES, tool_choice=choice, **options)
    async with client.chat.completions.stream(messages=MESSAGES, tool_choice=choice, **options) as stream:
        (streamed,) = (await stream.get_final_completion()).choices[0].message.tool_calls
    message = whole.choices[0].message
    (call,) = message.tool_calls
    assert isinstance(call.function.parsed_arguments, Weather)
    assert (streamed.id, streamed.function) == (call.id, call.function)
    assert (whole.choices[0].finish_reason, message.content) == ("tool_calls", None)
    history = [*MESSAGES, message, {"role": "tool", "tool_call_id": call.id, "content": "Noted."}]
    after = await client.chat.completions.create(messages=history, max_tokens=1, **options)
    assert after.usage.prompt_tokens > whole.usage.prompt_tokens + len(call.function.arguments)


@pytest.mark.parametrize(
    ("options", "kind", "param", "code"),
    [
        ({"model": "other"}, openai.NotFoundError, "model", "model_not_found"),
        ({"prompt": ["x", "x" * 1024]}, openai.BadRequestError, "prompt[1]", "context_length_exceeded"),
        ({"prompt": "x" * 100_000}, openai.BadRequestError, "prompt", "context_length_exceeded"),
        ({"prompt": [1, 9999], "stream": True}, openai.BadRequestError, "prompt[1]", None),
        ({"extra_body": {"guided_regex": "("}}, openai.BadRequestError, "guided_regex", None),
        ({"suffix": "x"}, openai.BadRequestError, "suffix", "unsupported_parameter"),
    ],
)
async def test_a_refusal_becomes_the_librarys_exception(client, options, kind, param, code):
    with pytest.raises(kind) as raised:
        await client.completions.create(**({"model": "tiny", "prompt": "x"} | options))
    assert (raised.value.param, raised.value.code) == (param, code)
