"""Reasoning that is off, budgeted, or comes before a constraint."""

import pytest
import pytest_asyncio

from paceline.v1 import generation_pb2 as pb
from tests.gateway.joining import join_parts
from tests.stack.harness import drafting, request
from tests.tiny import byte_tokenizer, save_tiny

pytestmark = pytest.mark.asyncio(loop_scope="module")

TEMPLATE = (
    "{{ messages[-1].content }}{% if add_generation_prompt %}"
    "{{ '<think></think>' if enable_thinking is false else '' if shy else '<think>' }}{% endif %}"
)


def chat(*contents, **fields):
    roles = ("user", "assistant")
    return pb.Chat(
        messages=[{"role": x, "content": y} for x, y in zip(roles, contents or ["one"], strict=False)],
        **fields,
    )


@pytest_asyncio.fixture(scope="module", loop_scope="module", params=[True, False], ids=["tokens", "text"])
async def stack(request, tmp_path_factory):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"] * request.param)
    target, draft = (save_tiny(tmp_path_factory.mktemp("m"), tokenizer=tokenizer, noise=x) for x in (0, 0.01))
    async with drafting(target, draft, chat_template=TEMPLATE) as stack:
        stack.tokenizer, stack.closer = tokenizer, tokenizer.encode("</think>")
        yield stack


async def answer_to(stack, conversation, **options):
    """It must be the same whole without drafts, and streamed with them."""
    options = {"seed": 0, "ignore_eos": True} | options
    plain = await stack.stub.Generate(request(conversation, speculation=False, **options))
    drafted = join_parts([part async for part in stack.stream(conversation, **options)])
    assert (drafted.choices, drafted.usage.reasoning_tokens) == (plain.choices, plain.usage.reasoning_tokens)
    return plain.choices[0], plain.usage


@pytest.mark.parametrize("budget", [1, 7])
async def test_reasoning_is_closed_at_its_budget_and_counted(stack, budget):
    free, free_usage = await answer_to(stack, chat())
    assert (free.text, free_usage.reasoning_tokens) == ("", 24)
    choice, usage = await answer_to(stack, chat(thinking_token_budget=budget))
    assert choice.token_ids[: budget + len(stack.closer)] == [*free.token_ids[:budget], *stack.closer]
    assert (bool(choice.text), usage.reasoning_tokens) == (True, budget + len(stack.closer))


@pytest.mark.parametrize("off", [{"reasoning_effort": "none"}, {"thinking_token_budget": 0}])
async def test_reasoning_is_turned_off_in_the_template_and_closed_if_it_starts_anyway(stack, off):
    prompt = await stack.stub.Tokenize(pb.TokenizeRequest(chat=chat(**off)))
    assert stack.tokenizer.decode(prompt.token_ids) == "one<think></think>"
    choice, _ = await answer_to(stack, chat(chat_template_kwargs='{"enable_thinking": true}', **off))
    assert (choice.token_ids[: len(stack.closer)], choice.reasoning) == (stack.closer, "")


@pytest.mark.parametrize("seed", range(4))
async def test_a_constraint_applies_after_the_reasoning(stack, seed):
    options = {"structured_output": {"regex": "[0-9]{3}"}, "temperature": 2, "seed": seed, "max_tokens": 40}
    choice, _ = await answer_to(stack, chat(thinking_token_budget=6), **options)
    assert choice.reasoning
    assert (choice.text.isdecimal(), len(choice.text), choice.finish_reason) == (
        True,
        3,
        pb.FINISH_REASON_STOP,
    )


async def test_a_required_call_comes_after_the_reasoning(stack):
    asked = chat(
        thinking_token_budget=3,
        tools=[pb.Tool(name="now")],
        tool_choice=pb.TOOL_CHOICE_REQUIRED,
        parallel_tool_calls=False,
    )
    choice, _ = await answer_to(stack, asked, max_tokens=99)
    assert (bool(choice.reasoning), [call.name for call in choice.tool_calls]) == (True, ["now"])


async def test_a_continued_message_may_end_inside_its_reasoning(stack):
    inside, _ = await answer_to(stack, chat("one", "<think>two", continue_final_message=True))
    after, _ = await answer_to(stack, chat("one", "<think>two</think>six", continue_final_message=True))
    assert (bool(inside.reasoning), inside.text, after.reasoning, bool(after.text)) == (True, "", "", True)


async def test_a_stop_string_that_holds_the_closer_back_does_not_bring_a_second_one(stack):
    expected, _ = await answer_to(stack, chat(thinking_token_budget=1))
    assert (await answer_to(stack, chat(thinking_token_budget=1), stop=[">>>"]))[0] == expected


async def test_a_call_that_the_limit_cuts_short_ends_for_its_length(stack):
    tool = pb.Tool(
        name="f", parameters='{"properties": {"a": {"const": "a rather long text"}}, "required": ["a"]}'
    )
    options = {"tools": [tool], "tool_choice": pb.TOOL_CHOICE_REQUIRED, "parallel_tool_calls": False}
    asked = chat(reasoning_effort="none", stream_tool_calls=True, **options)
    (choice,) = (await stack.stub.Generate(request(asked, max_tokens=40))).choices
    assert (len(choice.tool_calls), choice.finish_reason) == (1, pb.FINISH_REASON_LENGTH)
