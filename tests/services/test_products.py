"""Limits on options that multiply: real clients' requests pass, and larger ones get a named field."""

import pytest

from paceline.v1 import generation_pb2 as pb
from paceline_services.errors import RequestError
from paceline_services.protocol import limits

SCORING = {"logprobs": 1, "prompt_logprobs": 1, "max_tokens": 1}


@pytest.mark.parametrize(
    ("options", "prompt_tokens", "prompts", "whole", "refused"),
    [
        (SCORING, 512 * 8000, 512, True, None),
        (SCORING, 1024 * 8000, 1024, True, "sampling.prompt_logprobs"),
        ({"prompt_logprobs": 20}, 131_071, 1, True, None),
        ({"prompt_logprobs": 20, "n": 128}, 4000, 1, False, "sampling.prompt_logprobs"),
        ({"logprobs": 20, "n": 128}, 100_000, 1, True, None),
        ({"logprobs": 20, "n": 64, "max_tokens": 1_000_000}, 10, 1, True, None),
        ({"logprobs": 20, "n": 128, "max_tokens": 8000}, 10, 1, True, "sampling.logprobs"),
        ({"logprobs": 20, "n": 128, "max_tokens": 8000}, 10, 1, False, None),
        ({"max_tokens": 100_000}, 2048 * 1000, 2048, True, None),
    ],
)
def test_logprobs_are_counted_over_choices_prompts_and_alternatives(
    options, prompt_tokens, prompts, whole, refused
):
    field = None
    try:
        limits.check_logprobs(pb.SamplingOptions(**options), prompt_tokens, prompts, whole=whole)
    except RequestError as error:
        field = error.field
    assert field == refused


def test_a_grpc_stream_may_hold_more_than_one_message_can():
    sampling = pb.SamplingOptions(prompt_logprobs=20, n=2)
    limits.check_grpc_logprobs(sampling, 131_071, whole=False)
    with pytest.raises(RequestError, match=r"in one gRPC message.*stream the answer"):
        limits.check_grpc_logprobs(sampling, 131_071, whole=True)
    with pytest.raises(RequestError, match="in one gRPC message"):
        limits.check_grpc_logprobs(sampling, 150_000, whole=False)
