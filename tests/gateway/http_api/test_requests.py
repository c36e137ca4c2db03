"""What reaches a verifier for an HTTP body, and what is refused before."""

import json

import pytest
import pytest_asyncio

from paceline.v1 import generation_pb2 as pb
from paceline_services.network.transport import MAX_MESSAGE_BYTES
from tests.gateway.fake_verifier import FakeVerifier
from tests.gateway.http_client import CHAT, COMPLETIONS, body_for, error_of, http_over

pytestmark = pytest.mark.asyncio(loop_scope="module")

SCHEMA = {"type": "object", "properties": {"z": {}, "é": {}}}
SCHEMA_TEXT = json.dumps(SCHEMA, ensure_ascii=False)
TOOL = {"type": "function", "function": {"name": "f", "description": "Does.", "parameters": SCHEMA}}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def stack():
    fake = FakeVerifier()
    async with http_over(fake) as stack:
        stack.requests = fake.requests
        yield stack


async def forwarded(stack, route, **fields):
    response = await stack.http.post(route, json=body_for(route, **fields))
    assert response.status_code == 200, response.text
    return stack.requests[-1].request


async def test_every_sampling_option_arrives_and_zero_is_not_unset(stack):
    same = {
        **dict.fromkeys(["temperature", "min_p", "presence_penalty", "seed", "top_k", "logprobs"], 0),
        **{"top_p": 0.5, "repetition_penalty": 1.5, "frequency_penalty": -1, "min_tokens": 2, "n": 1},
        **{"ignore_eos": False, "stop_token_ids": [7], "echo": True},
    }
    speculation = {"enabled": False, "max_depth": 0, "drafts": ["lookup"], "return_spans": True}
    prediction = {"type": "content", "content": [{"type": "text", "text": part} for part in "ab"]}
    own = {"stop": "x", "logit_bias": {"5": -100}, "max_tokens": 1, "max_completion_tokens": 9.0}
    request = await forwarded(
        stack, COMPLETIONS, **same, **own, speculation=speculation, prediction=prediction, cache_salt="s"
    )
    assert request == pb.GenerateStreamRequest(
        model="tiny",
        prompt="hello",
        sampling=same | {"stop": ["x"], "logit_bias": {5: -100}, "max_tokens": 9, "prompt_logprobs": 0},
        speculation=speculation,
        prediction={"content": "ab"},
        cache_salt="s",
    )


async def test_null_is_unset_and_only_a_completion_has_a_default_length(stack):
    nulls = dict.fromkeys(["model", "max_tokens", "stop", "temperature", "logprobs", "suffix", "audio"])
    assert (await forwarded(stack, CHAT, seed=1, **nulls)).sampling == pb.SamplingOptions(seed=1)
    completion = await forwarded(stack, COMPLETIONS, seed=1, **nulls)
    assert completion.sampling == pb.SamplingOptions(seed=1, max_tokens=16)


async def test_a_conversation_arrives_with_its_tools_and_their_results(stack):
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"z": 1}'}}
    request = await forwarded(
        stack,
        CHAT,
        messages=[
            {"role": "developer", "content": "Be brief."},
            {"role": "user", "name": "u", "content": [{"type": "text", "text": part} for part in "ab"]},
            {"role": "assistant", "content": None, "reasoning_content": "Hm.", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "c", "content": "2"},
        ],
        tools=[TOOL],
        tool_choice={"type": "function", "function": {"name": "f"}},
        parallel_tool_calls=False,
        reasoning_effort="low",
        chat_template_kwargs={"enable_thinking": False},
    )
    assert request.chat == pb.Chat(
        messages=[
            {"role": "system", "content": "Be brief."},
            {"role": "user", "name": "u", "content": "a\nb"},
            {"role": "assistant", "reasoning": "Hm.", "tool_calls": [{"id": "c", **call["function"]}]},
            {"role": "tool", "tool_call_id": "c", "content": "2"},
        ],
        tools=[{"name": "f", "description": "Does.", "parameters": SCHEMA_TEXT}],
        tool_choice=pb.TOOL_CHOICE_NAMED,
        tool_name="f",
        parallel_tool_calls=False,
        stream_tool_calls=True,
        chat_template_kwargs='{"reasoning_effort": "low", "enable_thinking": false}',
    )


@pytest.mark.parametrize(
    ("fields", "form"),
    [
        ({"response_format": {"type": "text"}}, {}),
        ({"response_format": {"type": "json_object"}}, {"json_object": True}),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA}}},
            {"json_schema": SCHEMA_TEXT},
        ),
        ({"structured_outputs": {"json": {}}}, {"json_schema": "{}"}),
        ({"structured_outputs": {"json_object": True}}, {"json_object": True}),
        ({"structured_outputs": {"regex": "a+"}}, {"regex": "a+"}),
        ({"structured_outputs": {"choice": ["a"]}}, {"choice": {"texts": ["a"]}}),
        ({"guided_json": SCHEMA_TEXT, "response_format": {"type": "text"}}, {"json_schema": SCHEMA_TEXT}),
        ({"guided_regex": "a+"}, {"regex": "a+"}),
        ({"guided_choice": ["a"]}, {"choice": {"texts": ["a"]}}),
    ],
)
async def test_each_spelling_of_a_form_arrives(stack, fields, form):
    assert (await forwarded(stack, CHAT, **fields)).structured_output == pb.StructuredOutput(**form)


def saying(content):
    return {"messages": [{"role": "user", "content": content}]}


@pytest.mark.parametrize(
    ("route", "fields", "message"),
    [
        (COMPLETIONS, {"prompt": None}, "prompt must be a string, or a list"),
        (COMPLETIONS, {"prompt": []}, "prompt must not be an empty list"),
        (COMPLETIONS, {"prompt": [1, "a"]}, "prompt[1] must be an integer"),
        (COMPLETIONS, {"prompt": [[1], [2**31]]}, "prompt[1][0] must be less than 2147483648"),
        (COMPLETIONS, {"prompt": [[1], [2, -3]]}, "prompt[1][1] must be at least 0"),
        (COMPLETIONS, {"prompt": [2, -3]}, "prompt[1] must be at least 0"),
        (COMPLETIONS, {"prompt": ["a"] * 1025, "n": 2}, "prompt has 1025 prompts"),
        (COMPLETIONS, {"seed": 2**63}, "seed must be less than"),
        (COMPLETIONS, {"top_k": 1e300}, "top_k must be less than"),
        (COMPLETIONS, {"temperature": 10**400}, "temperature must be a"),
        (COMPLETIONS, {"temperature": -1}, "temperature must be a finite number of at least 0"),
        (COMPLETIONS, {"max_tokens": "5"}, "max_tokens must be an integer"),
        (COMPLETIONS, {"stop": ["a", ""]}, "stop[1] must hold at least 1"),
        (COMPLETIONS, {"logit_bias": {"word": 1}}, "logit_bias must have token ids"),
        (COMPLETIONS, {"logprobs": 21, "echo": True}, "logprobs must be at least 0 and at most 20"),
        (COMPLETIONS, {"suffix": "x"}, "suffix is not supported"),
        (COMPLETIONS, {"best_of": 3}, "best_of is not supported"),
        (COMPLETIONS, {"use_beam_search": True}, "use_beam_search is not supported: leave it out, or set it"),
        (CHAT, {"modalities": ["text", "audio"]}, "modalities is not supported"),
        (CHAT, {"structured_outputs": {"grammar": ""}}, "structured_outputs.grammar must hold at least 1"),
        (CHAT, saying([{"type": "image_url", "image_url": {}}]), "messages[0].content[0] is not supported"),
        (CHAT, saying([{"type": "text"}]), "messages[0].content[0].text is required"),
        (CHAT, saying(5), "messages[0].content must be a string, or a list"),
        (CHAT, {"messages": [{"content": "x"}]}, "messages[0].role is required"),
        (CHAT, {"messages": []}, "messages must hold at least 1"),
        (CHAT, {"max_completion_tokens": 0}, "max_completion_tokens must be at least 1"),
        (CHAT, {"top_logprobs": 1}, "top_logprobs needs logprobs"),
        (CHAT, {"logprobs": True, "top_logprobs": 21}, "top_logprobs must be at least 0"),
        (CHAT, {"tools": [{"type": "custom"}]}, "tools[0].type must be 'function'"),
        (CHAT, {"tools": [TOOL, TOOL]}, "tools[1].function.name must be unique"),
        (CHAT, {"tool_choice": {"function": {"name": "g"}}}, "tool_choice must name one of the tools"),
        (CHAT, {"tool_choice": "any"}, "tool_choice must be 'auto', 'none' or 'required', or an object"),
        (CHAT, {"guided_json": "{"}, "guided_json must be JSON"),
        (
            CHAT,
            {"guided_regex": "a", "guided_choice": ["a"]},
            "guided_choice cannot be used with guided_regex",
        ),
        (
            CHAT,
            {"response_format": {"type": "json_schema"}},
            "response_format.json_schema.schema is required",
        ),
        ("/tokenize", saying("x"), "prompt or messages is required, and not both"),
        ("/tokenize", {"return_token_strs": True}, "return_token_strs is not supported"),
    ],
)
async def test_a_bad_field_is_refused_by_its_name(stack, route, fields, message):
    error = error_of(await stack.http.post(route, json=body_for(route, **fields)), 400)
    assert error["message"].startswith(message)
    assert (error["param"], error["type"]) == (message.split()[0], "invalid_request_error")


async def test_a_field_that_cannot_be_honoured_may_have_its_neutral_value(stack, caplog):
    neutral = {"best_of": 1, "suffix": "", "use_beam_search": False, "length_penalty": 1.0, "user": "u"}
    assert await forwarded(stack, COMPLETIONS, seed=1, **neutral) == await forwarded(
        stack, COMPLETIONS, seed=1
    )
    assert "unknown" not in caplog.text


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"[]",
        b'{"prompt": "x"',
        b'{"prompt": "\\ud800"}',
        b'{"prompt": "\xff"}',
        b'{"prompt": "x", "temperature": NaN}',
        b'{"prompt": "x", "temperature": 1e999}',
        b'{"prompt": "x", "top_k": 1e999}',
        b'{"prompt": "x", "guided_json": {"maximum": 1e999}}',
        pytest.param(b'{"prompt": "x", "seed": ' + b"9" * 5000 + b"}", id="digits"),
        pytest.param(b'{"prompt": "x", "other": ' + b"[" * 5000 + b"]" * 5000 + b"}", id="nesting"),
    ],
)
async def test_a_body_that_is_not_sound_json_is_a_400(stack, content):
    assert error_of(await stack.http.post(COMPLETIONS, content=content), 400)["message"]


async def test_a_body_may_have_a_byte_order_mark_and_any_type_unless_a_web_page_sent_it(stack):
    content, form = '\ufeff{"prompt": "x"}\r\n'.encode(), {"content-type": "text/plain"}
    assert (await stack.http.post(COMPLETIONS, content=content, headers=form)).status_code == 200
    error_of(await stack.http.post(COMPLETIONS, content=content, headers=form | {"origin": "null"}), 415)


async def test_a_request_may_not_pass_32_mib_whether_declared_sent_in_chunks_or_multiplied(stack):
    async def pieces():
        for _ in range(33):
            yield b" " * 2**20

    multiplied = json.dumps({"prompt": ["a"] * 33, "prediction": {"content": "a" * 2**20}})
    for content in (b" " * (MAX_MESSAGE_BYTES + 1), pieces(), multiplied):
        assert "32 MiB" in error_of(await stack.http.post(COMPLETIONS, content=content), 413)["message"]


async def test_unknown_fields_are_logged_once_escaped_and_only_so_many(caplog):
    hostile = {"messages": [{"role": "user", "content": "x", "a\n\x1b[2J" + "b" * 1000: 1}]}
    many = body_for(CHAT, **{f"field{number}": 1 for number in range(500)})
    async with http_over(FakeVerifier()) as fresh:
        for body in (hostile, hostile, many):
            assert (await fresh.http.post(CHAT, json=body)).status_code == 200
    first, second, *_ = logged = [message for message in caplog.messages if "unknown" in message]
    assert first.endswith("'a\\n\\x1b[2J" + "b" * 58 + "'")
    assert second.endswith("'field0'")
    assert len(logged) == 100
