"""What the Responses and Messages APIs send to a verifier and refuse; keys, CORS and further names."""

import asyncio
import json

import pytest

from paceline import Client
from paceline.v1 import generation_pb2 as pb
from paceline_cli.client.connection import find_model
from paceline_gateway.http_api import cancellable_responses
from paceline_services.errors import CONTEXT_LENGTH_EXCEEDED, internal, invalid_argument
from tests.gateway.fake_verifier import FakeVerifier
from tests.gateway.http_client import CHAT, COMPLETIONS, body_for, error_of, events, http_over

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
HELLO = {
    RESPONSES: {"input": "hi"},
    MESSAGES: {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 9},
}


def named_events(response):
    found = []
    for event in response.text.removesuffix("\n\n").split("\n\n"):
        name, data = event.split("\n")
        found.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {found[-1]['type']}"
    return found


async def test_one_conversation_is_the_same_chat_in_every_api():
    call, schema = {"name": "f", "arguments": '{"a": 1}'}, {"type": "object"}
    bodies = {
        CHAT: {
            "messages": [
                {"role": "system", "content": "A\n\nB"},
                {"role": "user", "content": "C"},
                {
                    "role": "assistant",
                    "content": "D",
                    "reasoning": "E",
                    "tool_calls": [{"id": "1", "function": call}],
                },
                {"role": "tool", "tool_call_id": "1", "content": "F"},
                {"role": "user", "content": "G"},
            ],
            "tools": [{"function": {"name": "f", "parameters": schema, "strict": True}}],
            "reasoning_effort": "none",
        },
        RESPONSES: {
            "instructions": "A",
            "input": [
                {"role": "developer", "content": "B"},
                {"role": "user", "content": [{"type": "input_text", "text": "C"}]},
                {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "E"}]},
                {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "D"}]},
                {"type": "function_call", "call_id": "1", **call},
                {"type": "function_call_output", "call_id": "1", "output": "F"},
                {"role": "user", "content": "G"},
            ],
            "tools": [{"type": "function", "name": "f", "parameters": schema, "strict": True}],
            "reasoning": {"effort": "none"},
        },
        MESSAGES: {
            "system": [{"type": "text", "text": "A\n\nB", "cache_control": {"type": "ephemeral"}}],
            "messages": [
                {"role": "user", "content": "C"},
                {
                    "role": "assistant",
                    "content": [
                        {"type": "thinking", "thinking": "E", "signature": ""},
                        {"type": "text", "text": "D"},
                        {"type": "tool_use", "id": "1", "name": "f", "input": {"a": 1}},
                    ],
                },
                {
                    "role": "user",
                    "content": [
                        {"type": "tool_result", "tool_use_id": "1", "content": "F"},
                        {"type": "text", "text": "G"},
                    ],
                },
            ],
            "tools": [{"name": "f", "input_schema": schema, "strict": True}],
            "max_tokens": 9,
        },
    }
    fake = FakeVerifier()
    async with http_over(fake) as stack:
        for route, body in bodies.items():
            assert (await stack.http.post(route, json=body)).status_code == 200
    first, *others = (each.request.chat for each in fake.requests)
    assert others == [first, first]


@pytest.mark.parametrize(
    ("route", "fields", "message"),
    [
        (RESPONSES, {"conversation": "c"}, "conversation is not supported: Paceline stores no responses"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "x"}]}, "input[0] is not supported"),
        (
            RESPONSES,
            {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
            "input[0].content[0] is",
        ),
        (RESPONSES, {"input": []}, "input must hold at least 1"),
        (
            RESPONSES,
            {"tools": [{"type": "web_search"}]},
            "tools[0] is not supported: its type is 'web_search'",
        ),
        (RESPONSES, {"tools": [{"type": "function", "name": "a b"}]}, "tools[0].name must be unique"),
        (RESPONSES, {"background": True}, "background is not supported"),
        (RESPONSES, {"max_output_tokens": 0}, "max_output_tokens must be at least 1"),
        (RESPONSES, {"text": {"format": {"type": "json_schema"}}}, "text.format.schema is required"),
        (MESSAGES, {"max_tokens": None}, "max_tokens must be an integer"),
        (MESSAGES, {"stop_sequences": [""]}, "stop_sequences[0] must hold at least 1"),
        (
            MESSAGES,
            {"messages": [{"role": "user", "content": [{"type": "image"}]}]},
            "messages[0].content[0] is",
        ),
        (MESSAGES, {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools[0] is not supported"),
        (
            MESSAGES,
            {"thinking": {"type": "enabled", "budget_tokens": -1}},
            "thinking.budget_tokens must be at",
        ),
        (MESSAGES, {"tool_choice": {"type": "tool", "name": "g"}}, "tool_choice must name one of the tools"),
    ],
)
async def test_a_bad_field_is_refused_by_the_apis_own_name_for_it(route, fields, message):
    async with http_over(FakeVerifier()) as stack:
        response = await stack.http.post(route, json=HELLO[route] | fields)
    error = response.json()["error"]
    assert (response.status_code, error["type"]) == (400, "invalid_request_error")
    assert error["message"].startswith(message)
    assert (response.json().get("type") == "error") == (route == MESSAGES)


@pytest.mark.parametrize(("route", "kind"), [(RESPONSES, "server_error"), (MESSAGES, "api_error")])
async def test_a_failure_in_mid_stream_is_its_last_event(route, kind):
    async with http_over(FakeVerifier(error=internal("it broke"), fail_after=1)) as stack:
        *earlier, last = named_events(await stack.http.post(route, json=HELLO[route] | {"stream": True}))
    assert earlier[-1]["type"].endswith("delta")
    assert (last["type"], last["error"]["type"], last["error"]["message"]) == ("error", kind, "it broke")


async def test_arguments_stream_once_whether_or_not_the_verifier_previews_them():
    def partial(offset, arguments):
        return {"id": "2", "name": "g", "offset": offset, "arguments": arguments}

    words = [
        pb.Choice(tool_calls=[{"id": "1", "name": "f", "arguments": "{}"}], partial_call=partial(0, '{"a')),
        pb.Choice(partial_call=partial(3, '": ')),
        pb.Choice(partial_call=partial(7, "2")),  # after a gap, as when the stream has moved between versions
        pb.Choice(tool_calls=[{"id": "2", "name": "g", "arguments": '{"a": 123}'}]),
    ]
    async with http_over(FakeVerifier(words=words)) as stack:
        chunks = events(await stack.http.post(CHAT, json=body_for(CHAT, stream=True)))
    calls = [call for chunk in chunks for call in chunk["choices"][0]["delta"].get("tool_calls", ())]
    assert [(call["index"], call.get("id"), call["function"]["arguments"]) for call in calls] == [
        (0, "1", "{}"),
        (1, "2", '{"a'),
        (1, None, '": '),
        (1, None, "123}"),
    ]


async def test_llama_cpps_constraints_reach_the_verifier():
    fake = FakeVerifier()
    async with http_over(fake) as stack:
        for fields in ({"grammar": 'root ::= "a"'}, {"json_schema": {"const": 1}, "grammar": ""}):
            await stack.http.post(COMPLETIONS, json=body_for(COMPLETIONS, **fields))
    forms = [each.request.structured_output for each in fake.requests]
    assert forms == [
        pb.StructuredOutput(grammar='root ::= "a"'),
        pb.StructuredOutput(json_schema='{"const": 1}'),
    ]


async def test_a_request_that_an_older_verifier_would_misread_goes_to_a_newer_one_or_is_refused():
    old, new, body = FakeVerifier(), FakeVerifier(), body_for(CHAT, grammar='root ::= "a"')
    old.request_version = 0
    async with http_over(old, new) as stack:
        assert {
            (await stack.http.post(CHAT, json=body | {"cache_salt": str(x)})).status_code for x in range(8)
        } == {200}
    assert not old.requests
    async with http_over(old) as stack:
        assert error_of(await stack.http.post(CHAT, json=body), 400)["message"].startswith(
            "grammar needs a newer"
        )
        error_of(await stack.http.post("/detokenize", json={"tokens": [1]}), 400)
        assert (await stack.http.post(MESSAGES, json=HELLO[MESSAGES])).status_code == 200


async def test_a_key_may_come_in_x_api_key():
    async with http_over(FakeVerifier(), api_keys=("secret",)) as stack:
        good, bad = [
            await stack.http.post(MESSAGES, json=HELLO[MESSAGES], headers={"x-api-key": x})
            for x in ("secret", "other")
        ]
    assert (good.status_code, bad.status_code, bad.json()["error"]["type"]) == (
        200,
        401,
        "authentication_error",
    )


@pytest.mark.parametrize(
    ("allowed", "seen"),
    [((), None), (("https://b.test",), None), (("https://a.test",), "https://a.test"), (("*",), "*")],
)
async def test_only_allowed_origins_get_cors_headers_on_preflights_answers_and_errors(allowed, seen):
    origin = {"origin": "https://a.test"}
    asks = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
    async with http_over(FakeVerifier(), api_keys=("secret",), allowed_origins=allowed) as stack:
        responses = [
            await stack.http.options(CHAT, headers=origin | asks),
            await stack.http.post(
                CHAT, json=body_for(CHAT, stream=True), headers=origin | {"x-api-key": "secret"}
            ),
            await stack.http.post(CHAT, json=body_for(CHAT), headers=origin),
        ]
    assert [each.headers.get("access-control-allow-origin") for each in responses] == [seen] * 3
    assert [each.is_success for each in responses] == [bool(seen), True, False]


async def test_a_model_answers_to_each_of_its_names_within_a_keys_limits(tmp_path):
    (tmp_path / "keys").write_text("mine models=tiny\ntheirs models=other")
    fake, mine = FakeVerifier(aliases=["gpt-4o"]), {"x-api-key": "mine"}
    async with http_over(fake, api_key_file=str(tmp_path / "keys")) as stack:
        listed = (await stack.http.get("/v1/models", headers=mine)).json()["data"]
        assert [each["id"] for each in listed] == ["gpt-4o", "tiny"]
        assert (await stack.http.get("/v1/models/gpt-4o", headers=mine)).json() == listed[0]
        for model in ("gpt-4o", None):
            assert (await stack.http.post(CHAT, json=body_for(CHAT, model=model), headers=mine)).json()[
                "model"
            ] == "tiny"
        refused = await stack.http.post(
            CHAT, json=body_for(CHAT, model="gpt-4o"), headers={"x-api-key": "theirs"}
        )
    assert "tiny" not in error_of(refused, 403)["message"]


async def test_every_field_of_every_body_is_described():
    async with http_over(FakeVerifier()) as stack:
        schemas = (await stack.http.get("/openapi.json")).json()["components"]["schemas"]
    bodies = {name: each["properties"] for name, each in schemas.items() if each.get("additionalProperties")}
    assert {"ChatBody", "Message", "InputItem", "Turn"} <= bodies.keys()
    assert [
        (name, key) for name, fields in bodies.items() for key in fields if "description" not in fields[key]
    ] == []


async def test_turns_of_one_role_become_one_message():
    fake, turns = FakeVerifier(), [{"role": "user", "content": each} for each in "ab"]
    async with http_over(fake) as stack:
        await stack.http.post(MESSAGES, json={"messages": turns, "max_tokens": 9})
    assert [each.content for each in fake.requests[0].request.chat.messages] == ["a\nb"]


async def test_the_commands_find_the_one_model_behind_several_names():
    async with http_over(FakeVerifier(aliases=["gpt-4o"])) as stack:
        with Client(stack.gateway.address) as client:
            assert (await asyncio.to_thread(find_model, client, "")).id == "gpt-4o"


async def chat_of(route, **fields):
    fake = FakeVerifier()
    async with http_over(fake) as stack:
        assert (await stack.http.post(route, json=HELLO[route] | fields)).status_code == 200
    return fake.requests[0].request.chat


@pytest.mark.parametrize(
    ("route", "field", "role"),
    [(MESSAGES, "messages", "user"), (MESSAGES, "messages", "system"), (RESPONSES, "input", "system")],
)
async def test_very_many_turns_of_one_role_are_joined(route, field, role):
    (message,) = (await chat_of(route, **{field: [{"role": role, "content": "one two"}] * 20_000})).messages
    assert message.content.count("one two") == 20_000


async def test_claude_codes_billing_header_is_left_out_so_that_its_prompts_are_cached():
    system = [{"type": "text", "text": each} for each in ("x-anthropic-billing-header: cch=1a2b3;", "A")]
    for form in (system, "\n".join(each["text"] for each in system)):
        assert (await chat_of(MESSAGES, system=form)).messages[0].content == "A"


async def test_no_text_comes_between_a_call_and_its_output():
    call = {"type": "function_call", "call_id": "1", "name": "f"}
    texts = [{"role": "assistant", "content": each} for each in "AB"]
    (message,) = (await chat_of(RESPONSES, input=[call, *texts])).messages
    assert (message.content, len(message.tool_calls)) == ("A\nB", 1)


async def test_reasoning_between_two_calls_does_not_part_them():
    first, second = ({"type": "function_call", "call_id": each, "name": "f"} for each in "12")
    thought = {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm."}]}
    (message,) = (await chat_of(RESPONSES, input=[first, thought, second])).messages
    assert (message.reasoning, len(message.tool_calls)) == ("Hm.", 2)


@pytest.mark.parametrize("switch", ["enable_thinking", "thinking"])
async def test_either_template_variable_turns_thinking_on_in_messages(switch):
    chat = await chat_of(MESSAGES, chat_template_kwargs={switch: True})
    assert json.loads(chat.chat_template_kwargs) == {switch: True}


async def test_messages_says_in_anthropics_words_that_the_context_is_full():
    error = invalid_argument("chat", "has 200 tokens", CONTEXT_LENGTH_EXCEEDED)
    async with http_over(FakeVerifier(error=error)) as stack:
        refusal = await stack.http.post(MESSAGES, json=HELLO[MESSAGES])
    assert refusal.json()["error"]["message"] == "prompt is too long: messages has 200 tokens"
    for context, reason in ((9, "max_tokens"), (8, "model_context_window_exceeded")):
        async with http_over(FakeVerifier(max_model_len=context)) as stack:  # it counts 5 + 3 tokens
            assert (await stack.http.post(MESSAGES, json=HELLO[MESSAGES])).json()["stop_reason"] == reason
    async with http_over(FakeVerifier(max_model_len=8), FakeVerifier(max_model_len=7)) as stack:
        assert (await stack.http.post(MESSAGES, json=HELLO[MESSAGES])).json()["stop_reason"] == reason


@pytest.mark.parametrize("route", [RESPONSES, MESSAGES])
async def test_a_stream_is_kept_alive_before_its_first_token(route, monkeypatch):
    monkeypatch.setattr(cancellable_responses, "_KEEP_ALIVE_SECONDS", 0.01)
    fake, lines = FakeVerifier(), []
    fake.pause_after = 0
    async with (
        http_over(fake) as stack,
        stack.http.stream("POST", route, json=HELLO[route] | {"stream": True}) as response,
    ):
        async for line in response.aiter_lines():
            lines += [line] * bool(line)
            fake.resume.set()
    assert lines[0] == ": keep-alive"
    assert {"event: message_stop", "event: response.incomplete"} & set(lines)
