"""What the client puts on the wire, and what it makes of the answer."""

import pickle

import grpc
import pytest

from paceline import AsyncClient, Client, Options, PacelineError, SpeculationOptions
from paceline.v1 import generation_pb2 as pb
from tests.client.recorder import recording

HI = [{"role": "user", "content": "hi"}]


@pytest.fixture(scope="module")
def server():
    with recording() as recorder:
        yield recorder


@pytest.fixture
def sent(server):
    def sent(prompt, **options):
        with Client(server.address) as client:
            client.generate(prompt, **options)
        return server.requests[-1]

    return sent


def test_every_option_of_the_contract_has_a_type():
    def fields(message):
        return set(message.DESCRIPTOR.fields_by_name)

    nested = {"prompt", "tokens", "chat", "sampling", "structured_output", "messages", "tool_name"}
    contract = set().union(
        *map(fields, (pb.GenerateRequest, pb.SamplingOptions, pb.StructuredOutput, pb.Chat))
    )
    assert set(Options.__annotations__) == contract - nested | {"timeout", "request_id"}
    assert set(SpeculationOptions.__annotations__) == fields(pb.SpeculationOptions)


def test_none_is_unset_and_zero_and_false_are_sent(sent):
    assert sent("", top_p=None, json_object=False) == pb.GenerateRequest(prompt="")
    assert sent((1, 2), seed=0, echo=False, speculation=False) == pb.GenerateRequest(
        tokens={"ids": [1, 2]}, sampling={"seed": 0, "echo": False}, speculation={"enabled": False}
    )


def test_a_lone_string_is_not_a_list_of_characters(sent):
    request = sent("x", stop="END", choice="yes", speculation={"drafts": "lookup"})
    lists = (request.sampling.stop, request.structured_output.choice.texts, request.speculation.drafts)
    assert lists == (["END"], ["yes"], ["lookup"])


def test_options_reach_their_fields(sent):
    options = {"model": "m", "cache_salt": "s", "prediction": "p", "logit_bias": {3: -1}}
    assert sent("x", json_schema={}, **options) == pb.GenerateRequest(
        prompt="x",
        model="m",
        cache_salt="s",
        prediction={"content": "p"},
        sampling={"logit_bias": {3: -1}},
        structured_output={"json_schema": "{}"},
    )


def test_messages_and_tools_are_read_in_the_form_that_the_openai_package_gives_them(sent):
    from openai.types.chat import ChatCompletionMessage

    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
    messages = [
        {"role": "user", "name": "Ann", "content": [{"type": "text", "text": each} for each in "ab"]},
        ChatCompletionMessage(role="assistant", tool_calls=[call], reasoning_content="hm").model_dump(),
        {"role": "tool", "tool_call_id": "c", "content": "2"},
    ]
    request = sent(
        messages,
        tools=[{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}],
        tool_choice={"type": "function", "function": {"name": "f"}},
        parallel_tool_calls=False,
        chat_template_kwargs={"enable_thinking": False},
    )
    assert request.chat == pb.Chat(
        messages=[
            {"role": "user", "name": "Ann", "content": "a\nb"},
            {"role": "assistant", "reasoning": "hm", "tool_calls": [{"id": "c", **call["function"]}]},
            {"role": "tool", "tool_call_id": "c", "content": "2"},
        ],
        tools=[{"name": "f", "parameters": '{"type": "object"}'}],
        tool_choice=pb.TOOL_CHOICE_NAMED,
        tool_name="f",
        parallel_tool_calls=False,
        chat_template_kwargs='{"enable_thinking": false}',
    )


def test_a_choice_goes_back_into_the_conversation_whole(sent):
    said = {"reasoning": "hm", "tool_calls": [{"id": "c", "name": "f", "arguments": "{}"}]}
    choice = pb.Choice(text="so", finish_reason=pb.FINISH_REASON_TOOL_CALLS, **said)
    with recording(choice) as other, Client(other.address) as client:
        (answer,) = client.generate(HI).choices
    assert answer.finish_reason == "tool_calls"
    assert sent([answer.message]).chat.messages == [pb.ChatMessage(role="assistant", content="so", **said)]


@pytest.mark.parametrize(
    ("prompt", "options", "field"),
    [
        (["one", "two"], {}, "prompt"),
        (HI[0], {}, "prompt"),
        (None, {}, "prompt"),
        ("\ud800", {}, "prompt"),
        ([1.5], {}, "tokens"),
        ([*HI, {"content": "x"}], {}, "chat.messages[1]"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], {}, "chat.messages[0]"),
        (HI, {"tools": [{"type": "function"}]}, "chat.tools[0]"),
        (HI, {"tool_choice": "any"}, "chat.tool_choice"),
        ("x", {"tools": [{"name": "f"}]}, "chat.tools"),
        ("x", {"max_tokens": 2**40}, "sampling.max_tokens"),
        ("x", {"speculation": {"depth": 1}}, "speculation.depth"),
        ("x", {"regex": "a", "json_object": True}, "structured_output"),
        ("x", {"json_schema": {"enum": {1}}}, "structured_output.json_schema"),
        ("x", {"request_id": "a\nb"}, "request_id"),
    ],
)
def test_what_cannot_be_sent_is_refused_by_name(sent, prompt, options, field):
    with pytest.raises(PacelineError) as raised:
        sent(prompt, **options)
    error = pickle.loads(pickle.dumps(raised.value))
    assert (error.code, error.field) == (grpc.StatusCode.INVALID_ARGUMENT, field)
    assert str(error).startswith(field)


def test_a_misspelt_option_is_not_ignored(sent):
    with pytest.raises(TypeError, match="unknown option 'max_token'"):
        sent("x", max_token=1)


def test_a_url_or_a_key_with_a_line_break_is_refused_without_showing_the_key():
    with pytest.raises(PacelineError, match="not a URL"):
        Client("http://127.0.0.1:8000/v1")
    with pytest.raises(PacelineError, match="api_key") as raised:
        Client(api_key="secret\n")
    assert "secret" not in repr(raised.value)


async def test_both_clients_send_the_key_and_the_request_id_over_a_channel_with_credentials():
    given = {"api_key": "key", "credentials": grpc.local_channel_credentials()}
    with recording(credentials=grpc.local_server_credentials()) as server:
        with Client(server.address, **given) as client:
            client.list_models()
        assert server.metadata["authorization"] == "Bearer key"
        async with AsyncClient(server.address, **given) as client:
            await client.generate("x", request_id="mine")
        assert (server.metadata["authorization"], server.metadata["x-request-id"]) == ("Bearer key", "mine")


def test_an_answer_may_pass_the_default_message_limit():
    with recording(pb.Choice(text="x" * 5_000_000)) as server, Client(server.address) as client:
        assert len(client.generate("x").text) == 5_000_000
