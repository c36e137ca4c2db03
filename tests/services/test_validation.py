import math

import grpc
import pytest

from paceline.v1 import generation_pb2 as pb
from paceline_services.errors import RequestError
from paceline_services.validation import validate_generate, validate_tokenize


def sampled(**sampling):
    return {"prompt": "x", "sampling": sampling}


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
