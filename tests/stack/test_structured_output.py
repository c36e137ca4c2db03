"""Grammars, tool calls and reasoning. A model with random weights follows a form only if it is made to."""

import json
import re

import grpc
import jsonschema
import pytest
import pytest_asyncio

from paceline.v1 import generation_pb2 as pb
from tests.gateway.joining import join_parts
from tests.stack.harness import SMALL_DRAFT, drafting, failure, fixed_drafting, request, serve
from tests.stack.models import save_reciter
from tests.stack.prompts import EOS, TOKENIZER, prompt_of
from tests.stack.scripted import knowing, scripted, when_awaited
from tests.tiny import byte_tokenizer

pytestmark = pytest.mark.asyncio(loop_scope="module")

PROMPT = prompt_of(6)
SCHEMA = {
    "type": "object",
    "properties": {
        "temperature": {"type": "integer", "minimum": -40, "maximum": 50},
        "places": {"type": "array", "items": {"$ref": "#/$defs/place"}, "minItems": 1, "maxItems": 2},
    },
    "required": ["temperature", "places"],
    "additionalProperties": False,
    "$defs": {"place": {"type": "string", "maxLength": 4}},
}
JSON = {"structured_output": {"json_schema": json.dumps(SCHEMA)}, "max_tokens": 150}
TOOLS = [
    pb.Tool(name="weather", description="Looks outside.", parameters=json.dumps(SCHEMA)),
    pb.Tool(name="now"),
]


def chat(content="one two", **fields):
    return pb.Chat(messages=[pb.ChatMessage(role="user", content=content)], **fields)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def stack(tiny):
    async with drafting(tiny(max_position_embeddings=1024), tiny(noise=0.01)) as stack:
        yield stack


async def choice_of(stack, prompt, **options):
    """It must be the same whole without drafts, and streamed with them."""
    options = {"temperature": 1, "seed": 0} | options
    (plain,) = (await stack.stub.Generate(request(prompt, speculation=False, **options))).choices
    drafted = join_parts([part async for part in stack.stream(prompt, **options)])
    assert list(drafted.choices) == [plain]
    assert drafted.speculation.drafted_tokens
    return plain


@pytest.mark.parametrize("seed", range(3))
async def test_an_answer_fits_its_schema(stack, seed):
    choice = await choice_of(stack, PROMPT, seed=seed, **JSON)
    jsonschema.validate(json.loads(choice.text), SCHEMA)
    assert choice.finish_reason == pb.FINISH_REASON_STOP


async def test_json_object_gives_an_object(stack):
    closers = dict.fromkeys(TOKENIZER.encode('"}'), 6)
    options = {"structured_output": {"json_object": True}, "logit_bias": closers, "max_tokens": 300}
    assert isinstance(json.loads((await choice_of(stack, PROMPT, **options)).text), dict)


@pytest.mark.parametrize("regex", [r"[0-9]{3}/[a-f]{2}\.", "^(삼겹|🙂){2}$", 'a"b\\\\c\nd{1,3}', r"x\/y"])
async def test_an_answer_matches_its_regex(stack, regex):
    assert re.fullmatch(regex, (await choice_of(stack, PROMPT, structured_output={"regex": regex})).text)


@pytest.mark.parametrize("regex", ["</s>", "a<s>[ab]</s> one"])
async def test_text_that_reads_like_a_special_token_is_spelled_out(stack, regex):
    choice = await choice_of(stack, PROMPT, structured_output={"regex": regex})
    assert re.fullmatch(regex, choice.text)


async def test_an_answer_is_one_of_the_choices(stack):
    texts = ['say "hi"\n', "a\\b\x7f", "🙂", "/x/"]
    answer = await stack.stub.Generate(
        request(PROMPT, temperature=50, seed=0, n=40, structured_output={"choice": {"texts": texts}})
    )
    assert {choice.text for choice in answer.choices} == set(texts)


async def test_a_form_that_could_go_on_may_end_with_eos(stack):
    options = {"structured_output": {"regex": "[ab]{3,}"}, "logit_bias": {EOS: 100}}
    choice = await choice_of(stack, PROMPT, **options)
    assert (len(choice.text), choice.token_ids[3:]) == (3, [EOS])


async def test_forced_tokens_are_drafts_that_need_no_proposer(tiny, punctual_masks):
    async with drafting(tiny(), num_speculative_tokens=16) as stack:
        speculation = {"return_spans": True}
        answer = await stack.stub.Generate(request(PROMPT, speculation=speculation, **JSON))
    assert answer.speculation.accepted_tokens == answer.speculation.drafted_tokens > 15
    assert "temperature" in "".join(span.text for span in answer.choices[0].spans if span.source == "grammar")


async def test_drafts_that_break_the_grammar_or_run_past_its_end_change_nothing(tiny, punctual_masks):
    async with (
        scripted() as fake,
        fixed_drafting(tiny(), proposers=[fake], num_speculative_tokens=7) as stack,
    ):
        plain = await stack.plain(PROMPT, **JSON)
        jsonschema.validate(json.loads(plain.text), SCHEMA)
        only = {"drafts": ["scripted"]}
        for spoil in (
            lambda tokens: tokens,
            lambda tokens: [*tokens[:2], EOS, 0],
            lambda tokens: [0, *tokens],
        ):
            text = [*PROMPT, *plain.tokens, *plain.tokens]
            fake.script = when_awaited(
                lambda asked, spoil=spoil, text=text: asked.reply(
                    spoil(asked.continuation(text))[: asked.request.limits.max_depth]
                )
            )
            assert (await stack.generate(PROMPT, speculation=only, **JSON)).output == plain.output
        assert stack.metric("spec_decode_num_accepted_tokens_total") > len(plain.tokens)


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        ({"regex": "(a"}, "unclosed"),
        ({"regex": "(?=a)b"}, "look"),
        ({"regex": "a\\"}, "backslash"),
        ({"regex": r"[^\s\S]"}, "no text can match"),
        ({"json_schema": '{"type": "array", "uniqueItems": true}'}, "uniqueItems"),
        ({"json_schema": '{"$ref": "http://127.0.0.1:1/schema"}'}, "127.0.0.1"),
        ({"json_schema": '{"type": "integer", "minimum": 2, "maximum": 1}'}, "minimum"),
    ],
)
async def test_a_form_that_cannot_be_enforced_is_refused_with_the_cause(stack, form, cause):
    error = await failure(stack.generate(PROMPT, structured_output=form))
    assert error.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert error.details().startswith(f"structured_output.{next(iter(form))}")
    assert cause in error.details()


async def test_min_tokens_gives_way_where_the_grammar_allows_only_a_stop_token(stack):
    options = {
        "structured_output": {"regex": "ab+"},
        "stop_token_ids": TOKENIZER.encode("b"),
        "min_tokens": 5,
    }
    assert (await stack.generate(PROMPT, **options)).tokens == TOKENIZER.encode("ab")


async def test_a_named_tool_is_called_with_arguments_that_fit(stack):
    named = chat(tools=TOOLS, tool_choice=pb.TOOL_CHOICE_NAMED, tool_name="weather")
    choice = await choice_of(stack, named, max_tokens=150)
    (call,) = choice.tool_calls
    assert (call.name, choice.text, choice.finish_reason) == ("weather", "", pb.FINISH_REASON_TOOL_CALLS)
    jsonschema.validate(json.loads(call.arguments), SCHEMA)


@pytest.mark.parametrize("parallel", [True, False])
async def test_a_required_call_comes_once_unless_more_are_allowed(stack, parallel):
    required = chat(tools=TOOLS[1:], tool_choice=pb.TOOL_CHOICE_REQUIRED, parallel_tool_calls=parallel)
    choice = await choice_of(stack, required, max_tokens=99, min_tokens=40, logit_bias={EOS: 100})
    assert [(call.name, call.arguments) for call in choice.tool_calls] == [("now", "{}")] * (1 + parallel)
    assert len({call.id for call in choice.tool_calls}) == 1 + parallel


async def test_with_a_schema_and_tools_the_model_gives_either(stack):
    form = {"json_schema": '{"enum": ["yes"]}'}
    answer = await stack.stub.Generate(
        request(
            chat(tools=TOOLS[1:], parallel_tool_calls=False),
            **{"n": 12, "temperature": 50, "seed": 0, "max_tokens": 50, "structured_output": form},
        )
    )
    assert {(choice.text, len(choice.tool_calls)) for choice in answer.choices} == {('"yes"', 0), ("", 1)}


async def test_an_object_and_a_call_both_stay_possible_though_they_start_alike(stack):
    properties = {"name": {"const": "Bo"}, "a": {"const": 1}}
    form = {"json_schema": json.dumps(SCHEMA | {"properties": properties, "required": ["a"]})}
    answer = await stack.stub.Generate(
        request(
            chat(tools=TOOLS[1:], parallel_tool_calls=False),
            **{"n": 32, "temperature": 50, "seed": 0, "max_tokens": 50, "structured_output": form},
        )
    )
    assert {(choice.text, len(choice.tool_calls)) for choice in answer.choices} == {
        ('{"a": 1}', 0),
        ('{"name": "Bo", "a": 1}', 0),
        ("", 1),
    }


async def shown(stack, conversation):
    return TOKENIZER.decode((await stack.stub.Tokenize(pb.TokenizeRequest(chat=conversation))).token_ids)


def after_a_call(**fields):
    conversation = chat(tools=TOOLS, **fields)
    conversation.messages.add(
        role="assistant", tool_calls=[{"id": "1", "name": "now", "arguments": '{"a":1}'}]
    )
    conversation.messages.add(role="tool", tool_call_id="1", content="noon")
    return conversation


async def test_a_template_that_knows_no_tools_gets_them_as_text(stack):
    text = await shown(stack, after_a_call())
    assert json.dumps(SCHEMA) in text
    assert 'assistant: <tool_call>{"name": "now", "arguments": {"a": 1}}</tool_call>' in text
    assert "user: <tool_response>noon</tool_response>" in text
    assert "Looks outside" not in await shown(stack, after_a_call(tool_choice=pb.TOOL_CHOICE_NONE))


async def test_a_template_that_knows_calls_but_lists_no_tools_gets_them_as_text(tiny):
    template = (
        "{% for m in messages %}{{ m.content }}{{ m.tool_calls or m['tools'] }}"
        "{{ '!' if m.role == 'tool' }}{% endfor %}"
    )
    async with serve(tiny(), chat_template=template) as stack:
        assert "Looks outside" in await shown(stack, after_a_call())
        assert (await shown(stack, after_a_call(tool_choice=pb.TOOL_CHOICE_NONE))).endswith("noon!")


async def test_past_arguments_with_half_a_character_reach_the_model_as_they_were_written(stack):
    conversation = after_a_call()
    conversation.messages[1].tool_calls[0].arguments = r'{"a": "\ud83d"}'
    assert "ud83d" in await shown(stack, conversation)


async def test_tools_calls_and_variables_reach_a_template_that_knows_them(tiny):
    template = (
        "{{ mood }} {{ tools[0].function.description }} {{ messages[1].tool_calls[0].function.arguments.a }} "
        "{{ messages[2].role }} {{ messages[2].tool_call_id }}"
    )
    async with serve(tiny(), chat_template=template) as stack:
        assert (
            await shown(stack, after_a_call(chat_template_kwargs='{"mood": "ok"}'))
            == "ok Looks outside. 1 tool 1"
        )
        error = await failure(shown(stack, chat(chat_template_kwargs='{"chat_template": "{{ 1 }}"}')))
        assert "must not set chat_template" in error.details()


@pytest.mark.parametrize("special", [False, True], ids=["as text", "as special tokens"])
async def test_reasoning_and_a_call_of_the_models_own_come_in_their_fields(tmp_path, special):
    tokenizer = byte_tokenizer()
    if special:
        tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"], special_tokens=True)
    said = '<think>one two</think>\nSure.<tool_call>{"name": "now", "arguments": {"a": "삼"}}</tool_call>'
    text = [*tokenizer.encode(f"?{said}"), EOS]
    target = save_reciter(tmp_path, text, tokenizer)
    template = "?{{ '<think>' if opened }}"
    async with (
        scripted(when_awaited(knowing(text)), step_seconds=SMALL_DRAFT.floor) as fake,
        drafting(target, proposers=[fake], chat_template=template) as stack,
    ):
        for variables in ("", '{"opened": true}'):
            choice = await choice_of(
                stack, chat(tools=TOOLS, chat_template_kwargs=variables), temperature=0, max_tokens=200
            )
            assert (choice.reasoning, choice.text) == ("one two", "Sure.")
            assert [(call.name, call.arguments) for call in choice.tool_calls] == [("now", '{"a": "삼"}')]
            assert choice.finish_reason == pb.FINISH_REASON_TOOL_CALLS
        refused = await choice_of(
            stack, chat(tools=TOOLS, tool_choice=pb.TOOL_CHOICE_NONE), temperature=0, max_tokens=200
        )
        assert (refused.text, refused.finish_reason) == (said.partition("\n")[2], pb.FINISH_REASON_STOP)
