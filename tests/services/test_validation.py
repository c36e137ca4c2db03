import json
import math
import random

import grpc
import pytest

from paceline.v1 import generation_pb2 as pb
from paceline_services.errors import RequestError
from paceline_services.protocol.validation import validate_generate, validate_tokenize


def sampled(**sampling):
    return {"prompt": "x", "sampling": sampling}


def chatting(**chat):
    return {"chat": {"messages": [{"role": "user"}]} | chat}


def formed(**form):
    return {"prompt": "x", "structured_output": form}


@pytest.mark.parametrize(
    ("fields", "field", "limit"),
    [
        ({}, "input", "prompt, tokens and chat"),
        ({"tokens": {"ids": [3, -1]}}, "tokens.ids[1]", "at least 0"),
        ({"chat": {}}, "chat.messages", "at least 1"),
        ({"chat": {"messages": [{"content": "x"}]}}, "chat.messages[0].role", "not be empty"),
        (sampled(max_tokens=0), "sampling.max_tokens", "at least 1"),
        *[(sampled(temperature=t), "sampling.temperature", "at least 0") for t in (math.nan, math.inf, -0.1)],
        *[(sampled(top_p=p), "sampling.top_p", "at most 1") for p in (math.nan, 0, 1.01)],
        (sampled(top_k=-2), "sampling.top_k", "-1"),
        (sampled(stop=["a", ""]), "sampling.stop[1]", "at least 1"),
        ({"prompt": "x", "speculation": {"max_depth": -1}}, "speculation.max_depth", "at least 0"),
        (sampled(min_p=math.nan), "sampling.min_p", "at most 1"),
        (sampled(repetition_penalty=0), "sampling.repetition_penalty", "at least 0.01"),
        (sampled(presence_penalty=2.1), "sampling.presence_penalty", "at most 2"),
        (sampled(frequency_penalty=-2.1), "sampling.frequency_penalty", "at least -2"),
        *[(sampled(n=n), "sampling.n", "at most 128") for n in (0, 129)],
        (sampled(logprobs=21), "sampling.logprobs", "at most 20"),
        (sampled(prompt_logprobs=-1), "sampling.prompt_logprobs", "at least 0"),
        *[(sampled(logit_bias=bias), "sampling.logit_bias", "to 100") for bias in ({-1: 0}, {1: math.nan})],
        (sampled(logit_bias=dict.fromkeys(range(16385), 1)), "sampling.logit_bias", "16,384"),
        (sampled(min_tokens=3, max_tokens=2), "sampling.min_tokens", "at most max_tokens"),
        (sampled(stop_token_ids=[1, -1]), "sampling.stop_token_ids[1]", "at least 0"),
        (sampled(stop=["a"] * 257), "sampling.stop", "at most 256"),
        (sampled(stop=["a" * 4097]), "sampling.stop[0]", "at most 4,096"),
        (chatting() | {"sampling": {"echo": True}}, "sampling.echo", "not for chat"),
        (chatting(tools=[{"name": 'a"'}]), "chat.tools[0].name", "letters"),
        (chatting(tools=[{"name": "a"}] * 2), "chat.tools[1].name", "unique"),
        (chatting(tools=[{"name": "a", "parameters": "[]"}]), "chat.tools[0].parameters", "JSON object"),
        (chatting(tool_choice="TOOL_CHOICE_REQUIRED"), "chat.tool_choice", "at least 1 tool"),
        (chatting(tool_choice="TOOL_CHOICE_NAMED", tool_name="a"), "chat.tool_name", "one of the tools"),
        (chatting(chat_template_kwargs="{"), "chat.chat_template_kwargs", "must be JSON"),
        *[
            (formed(json_schema=text), "structured_output.json_schema", limit)
            for text, limit in [
                ('{"const": NaN}', "must be JSON"),
                ('{"const": "\\ud800"}', "must be JSON"),
                ('{"a":' * 65 + "1" + "}" * 65, "at most 64 deep"),
                ("[" * 100_000, "at most 64 deep"),
                (" " * 600_000, "at most 524,288"),
            ]
        ],
        (formed(regex=""), "structured_output.regex", "at least 1"),
        (formed(choice={}), "structured_output.choice", "at least 1"),
    ],
)
def test_a_refusal_names_the_field_and_the_limit(fields, field, limit):
    with pytest.raises(RequestError, match=limit) as raised:
        validate_generate(pb.GenerateStreamRequest(**fields))
    assert (raised.value.status, raised.value.field) == (grpc.StatusCode.INVALID_ARGUMENT, field)
    assert raised.value.message.startswith(field)


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": ""},
        {"tokens": {"ids": [0]}, "speculation": {"max_depth": 0}},
        sampled(max_tokens=1, temperature=0, top_p=1, top_k=-1, seed=-(2**63)),
    ],
)
def test_values_at_the_limits_pass(fields):
    assert validate_generate(pb.GenerateStreamRequest(**fields)) is None


@pytest.mark.parametrize(("fields", "field"), [({}, "input"), ({"chat": {}}, "chat.messages")])
def test_tokenize_needs_an_input(fields, field):
    with pytest.raises(RequestError, match=field):
        validate_tokenize(pb.TokenizeRequest(**fields))


def test_a_negative_id_is_found_far_into_a_list():
    with pytest.raises(RequestError, match=r"tokens.ids\[10000\] must be at least 0, got -2"):
        validate_generate(pb.GenerateStreamRequest(tokens={"ids": [1] * 10_000 + [-2, -3]}))


def test_a_schema_passes_if_the_standard_library_can_write_it_back_as_json():
    dice, passed = random.Random(0), 0
    pieces = ["\\\\", '\\"', "\\ud83d", "\\uDE00", "\\ud83d\\ude00", "ud83d", "\\u00e9", "[" * 70, "}"]
    for _ in range(500):
        string = "".join(dice.choices(pieces, k=3))
        text = f'{{"{string}": {dice.choice(["1.5", "[[1e308]]", "{}", "-1e999", "Infinity"])}}}'
        request = pb.GenerateStreamRequest(**formed(json_schema=text))
        try:
            json.dumps(json.loads(text), allow_nan=False, ensure_ascii=False).encode()
        except ValueError:
            with pytest.raises(RequestError, match="must be JSON"):
                validate_generate(request)
        else:
            passed += 1
            assert validate_generate(request) is None
    assert 50 < passed < 450


def test_a_schema_may_be_nested_64_deep():
    schema = '{"a":[' * 32 + "]}" * 32
    assert validate_generate(pb.GenerateStreamRequest(**formed(json_schema=schema))) is None
