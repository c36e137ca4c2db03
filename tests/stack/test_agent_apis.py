"""Chat completions, Responses and Messages through their official packages: one answer, three shapes."""

import json
import random
from contextlib import AsyncExitStack, asynccontextmanager
from types import SimpleNamespace

import anthropic
import openai
import pydantic
import pytest
import pytest_asyncio
from pydantic_core import from_json

from paceline_verifier.dialects.registry import BY_NAME
from tests.stack.harness import SMALL_DRAFT, drafting
from tests.stack.models import save_reciter
from tests.stack.prompts import EOS
from tests.stack.scripted import knowing, scripted, when_awaited
from tests.verifier.dialects.samples import TOOLS, WRITTEN, calls_in, thought_in, tokenizer_for

pytestmark = pytest.mark.asyncio(loop_scope="module")

QUESTION = [{"role": "user", "content": "one"}]


@asynccontextmanager
async def clients_of(stack):
    """Both check every response against their models."""
    url, options = (
        stack.gateway.service.http_url,
        {"api_key": "unused", "max_retries": 0, "_strict_response_validation": True},
    )
    async with AsyncExitStack() as exits:
        yield SimpleNamespace(
            stack=stack,
            openai=await exits.enter_async_context(openai.AsyncOpenAI(base_url=f"{url}/v1", **options)),
            anthropic=await exits.enter_async_context(anthropic.AsyncAnthropic(base_url=url, **options)),
        )


def summary(text, reasoning, calls, cut, tokens, reasoning_tokens):
    """Anthropic's API has a call's arguments as an object, so those that broke off are compared as such."""
    calls = [(name, from_json(x, allow_partial=True) if isinstance(x, str) else x) for name, x in calls]
    return SimpleNamespace(
        text=text, reasoning=reasoning, calls=calls, cut=cut, usage=(tokens, reasoning_tokens)
    )


async def by_chat(clients, stream, limit, required, extra):
    options = {
        "model": "tiny",
        "messages": QUESTION,
        "max_tokens": limit,
        "tools": [{"type": "function", "function": {"name": x, "parameters": TOOLS[x]}} for x in TOOLS],
        "tool_choice": "required" if required else "auto",
        "extra_body": extra,
    }
    if stream:
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        chunks = await clients.openai.chat.completions.create(
            stream=True, stream_options={"include_usage": True}, **options
        )
        async for chunk in chunks:
            state.handle_chunk(chunk)
        answer = state.current_completion_snapshot
    else:
        answer = await clients.openai.chat.completions.create(**options)
    (choice,), usage = answer.choices, answer.usage
    return summary(
        choice.message.content or "",
        getattr(choice.message, "reasoning", None) or "",
        [(each.function.name, each.function.arguments) for each in choice.message.tool_calls or ()],
        choice.finish_reason == "length",
        usage.completion_tokens,
        usage.completion_tokens_details.reasoning_tokens,
    )


async def by_responses(clients, stream, limit, required, extra):
    answer = await clients.openai.responses.create(
        model="tiny",
        input=QUESTION,
        max_output_tokens=limit,
        tools=[{"type": "function", "name": x, "parameters": TOOLS[x]} for x in TOOLS],
        tool_choice="required" if required else "auto",
        stream=stream,
        extra_body=extra,
    )
    if stream:
        events = [event async for event in answer]
        answer = events[-1].response
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert [event.item for event in events if event.type == "response.output_item.done"] == answer.output
        for index, item in enumerate(answer.output):
            deltas = (x.delta for x in events if x.type.endswith(".delta") and x.output_index == index)
            assert "".join(deltas) == (
                item.arguments if item.type == "function_call" else item.content[0].text
            )
    return summary(
        answer.output_text,
        "".join(item.content[0].text for item in answer.output if item.type == "reasoning"),
        [(item.name, item.arguments) for item in answer.output if item.type == "function_call"],
        answer.status == "incomplete",
        answer.usage.output_tokens,
        answer.usage.output_tokens_details.reasoning_tokens,
    )


async def by_messages(clients, stream, limit, required, extra):
    extra, budget = dict(extra), extra["thinking_token_budget"]
    del extra["thinking_token_budget"]
    options = {
        "model": "tiny",
        "messages": QUESTION,
        "max_tokens": limit,
        "tools": [{"name": x, "input_schema": TOOLS[x]} for x in TOOLS],
        "tool_choice": {"type": "any" if required else "auto"},
        "thinking": {"type": "enabled", "budget_tokens": budget},
        "extra_body": extra,
    }
    if stream:
        async with clients.anthropic.messages.stream(**options) as events:
            answer = await events.get_final_message()
    else:
        answer = await clients.anthropic.messages.create(**options)
    return summary(
        "".join(block.text for block in answer.content if block.type == "text"),
        "".join(block.thinking for block in answer.content if block.type == "thinking"),
        [(block.name, block.input) for block in answer.content if block.type == "tool_use"],
        answer.stop_reason == "max_tokens",
        answer.usage.output_tokens,
        answer.usage.output_tokens_details.thinking_tokens,
    )


@pytest.mark.parametrize(
    "name",
    [x if x in ("hermes", "qwen3_coder") else pytest.param(x, marks=pytest.mark.slow) for x in WRITTEN],
)
async def test_every_api_gives_the_same_answer_with_and_without_speculation_wherever_it_is_cut(
    tmp_path, name
):
    dice, tokenizer = random.Random(name), tokenizer_for(name)
    around = BY_NAME[name].separator is not None
    said = thought_in(name) + "Sure." * around + WRITTEN[name] + " Done." * around
    text = [*tokenizer.encode(f"?{said}"), EOS]
    settings = {"chat_template": "{{ '?' }}", "tool_call_parser": name, "served_model_name": "tiny"}
    async with (
        scripted(when_awaited(knowing(text)), step_seconds=SMALL_DRAFT.floor) as fake,
        drafting(
            save_reciter(tmp_path, text, tokenizer), proposers=[fake], num_speculative_tokens=16, **settings
        ) as stack,
        clients_of(stack) as clients,
    ):
        for turn, limit in enumerate([len(text), dice.randint(1, 40), dice.randint(40, 90), 60]):
            sampling = {"temperature": 0, "thinking_token_budget": 99}
            if required := turn == 3:  # far from the recited text, where only the grammar keeps it in shape
                sampling = {"temperature": 40, "seed": dice.randrange(99), "thinking_token_budget": 4}
            answers = []
            for place, (ask, stream) in enumerate(
                (x, y) for x in (by_chat, by_responses, by_messages) for y in (False, True)
            ):
                speculation = {"max_depth": dice.randint(8, 16) if place else 0}
                answers.append(
                    await ask(clients, stream, limit, required, sampling | {"speculation": speculation})
                )
            assert answers == [answers[0]] * 6
            if not turn:
                whole = answers[0]
        assert stack.metric("spec_decode_num_accepted_tokens_total") > len(text)
    assert (whole.text, whole.reasoning, whole.calls) == ("Sure.Done." * around, "Hm.", calls_in(name))


class Weather(pydantic.BaseModel):
    windy: bool


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def clients(tiny):
    target = tiny(max_position_embeddings=1024)
    async with (
        drafting(target, tiny(noise=0.01), served_model_name="tiny") as stack,
        clients_of(stack) as both,
    ):
        yield both


async def test_the_packages_parse_structured_output(clients):
    asked = {"model": "tiny", "extra_body": {"seed": 1}}
    response = await clients.openai.responses.parse(input="one", text_format=Weather, **asked)
    async with clients.openai.responses.stream(input="one", text_format=Weather, **asked) as events:
        streamed = await events.get_final_response()
    message = await clients.anthropic.messages.parse(
        messages=QUESTION, max_tokens=50, output_format=Weather, **asked
    )
    assert isinstance(response.output_parsed, Weather)
    assert response.output_parsed == streamed.output_parsed == message.parsed_output


async def test_an_answer_sent_back_with_its_result_makes_the_same_prompt_in_every_api(clients):
    schema = Weather.model_json_schema() | {"additionalProperties": False}
    common = {"model": "tiny", "extra_body": {"temperature": 0}}
    responses = {
        "instructions": "Be brief.",
        "tools": [{"type": "function", "name": "f", "parameters": schema}],
        **common,
    }
    first = await clients.openai.responses.create(
        input=QUESTION, tool_choice={"type": "function", "name": "f"}, **responses
    )
    (call,) = first.output
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "fine"}
    second = await clients.openai.responses.create(
        input=[*QUESTION, call, result], max_output_tokens=9, **responses
    )

    messages = {"model": "tiny", "system": "Be brief.", "tools": [{"name": "f", "input_schema": schema}]}
    forced = {"tool_choice": {"type": "tool", "name": "f"}, "max_tokens": 99}
    used = await clients.anthropic.messages.create(messages=QUESTION, **forced, **messages | common)
    assert (used.stop_reason, used.content[0].input) == ("tool_use", json.loads(call.arguments))
    result = {
        "type": "tool_result",
        "tool_use_id": used.content[0].id,
        "content": [{"type": "text", "text": "fine"}],
    }
    turns = [*QUESTION, {"role": "assistant", "content": used.content}, {"role": "user", "content": [result]}]
    last = await clients.anthropic.messages.create(messages=turns, max_tokens=9, **messages | common)
    counted = await clients.anthropic.messages.count_tokens(messages=turns, **messages)

    assert last.content[0].text == second.output_text
    assert last.usage.cache_read_input_tokens > 0
    assert (
        last.usage.input_tokens + last.usage.cache_read_input_tokens
        == counted.input_tokens
        == second.usage.input_tokens
    )


async def test_a_message_continues_a_last_turn_of_the_assistants_and_names_its_stop_sequence(clients):
    options = {"model": "tiny", "max_tokens": 12, "extra_body": {"temperature": 0}}
    turns = [*QUESTION, {"role": "assistant", "content": "two"}]
    continued = (await clients.anthropic.messages.create(messages=turns, **options)).content[0].text
    prompt = "<s>user: one\n<s>assistant: two"
    plain = await clients.openai.post(
        "/completions", cast_to=object, body={"prompt": prompt, "temperature": 0, "max_tokens": 12}
    )
    assert continued == plain["choices"][0]["text"]
    stopped = await clients.anthropic.messages.create(
        messages=turns, stop_sequences=["never", continued[4:]], **options
    )
    assert (stopped.stop_reason, stopped.stop_sequence, stopped.content[0].text) == (
        "stop_sequence",
        continued[4:],
        continued[:4],
    )


async def test_each_package_raises_its_own_errors(clients):
    with pytest.raises(openai.BadRequestError, match="previous_response_id is not supported") as refused:
        await clients.openai.responses.create(model="tiny", input="one", previous_response_id="resp_1")
    assert refused.value.param == "previous_response_id"
    with pytest.raises(openai.BadRequestError, match="input has") as refused:
        await clients.openai.responses.create(model="tiny", input="x" * 2000, stream=True)
    assert refused.value.code == "context_length_exceeded"
    with pytest.raises(anthropic.NotFoundError) as missing:
        await clients.anthropic.messages.create(model="other", messages=QUESTION, max_tokens=1)
    assert (missing.value.body["error"]["type"], bool(missing.value.request_id)) == ("not_found_error", True)
