"""What a verifier is asked, and how its parts become a whole answer."""

import pytest

from paceline.v1 import generation_pb2 as pb
from tests.gateway.fake_verifier import FakeVerifier, gateway_over
from tests.gateway.grpc_client import HELLO, STREAM_HELLO, read_all


@pytest.mark.parametrize(
    ("unary", "stream"),
    [(pb.GenerateRequest, pb.GenerateStreamRequest), (pb.GenerateResponse, pb.GenerateStreamResponse)],
)
def test_the_unary_and_streaming_messages_have_the_same_fields(unary, stream):
    def fields(message):
        return [(f.name, f.number, f.type, f.message_type, f.is_repeated) for f in message.DESCRIPTOR.fields]

    assert fields(unary) == fields(stream)


async def test_a_whole_answer_is_the_sum_of_its_stream():
    async with gateway_over(FakeVerifier()) as stack:
        parts = await read_all(stack.stub.GenerateStream(STREAM_HELLO))
        whole = await stack.stub.Generate(HELLO)
    assert [part.choices[0].text for part in parts] == ["one", " two", " three"]
    assert list(whole.choices) == [
        pb.Choice(text="one two three", token_ids=[0, 1, 2], finish_reason=pb.FINISH_REASON_LENGTH)
    ]
    assert (whole.usage, whole.speculation) == (parts[-1].usage, parts[-1].speculation)
    assert {whole.model, *(part.model for part in parts)} == {"tiny"}


async def test_every_field_of_interleaved_choices_is_joined():
    def part(index, word, **fields):
        lists = {"logprobs": [{"token": word}], "tool_calls": [{"id": word}], "spans": [{"text": word}]}
        return pb.Choice(
            index=index, text=word, reasoning=word.upper(), token_ids=[ord(word)], **lists, **fields
        )

    words = [
        part(1, "a", prompt_logprobs=[{"token": "p"}]),
        part(0, "x", finish_reason=pb.FINISH_REASON_STOP),
        part(1, "b", finish_reason=pb.FINISH_REASON_TOOL_CALLS),
    ]
    async with gateway_over(FakeVerifier(words=words)) as stack:
        first, second = (await stack.stub.Generate(HELLO)).choices
    assert first == words[1]
    assert second == pb.Choice(
        index=1,
        text="ab",
        reasoning="AB",
        token_ids=[97, 98],
        finish_reason=pb.FINISH_REASON_TOOL_CALLS,
        prompt_logprobs=[{"token": "p"}],
        logprobs=[{"token": "a"}, {"token": "b"}],
        tool_calls=[{"id": "a"}, {"id": "b"}],
        spans=[{"text": "a"}, {"text": "b"}],
    )


async def test_only_a_request_without_a_seed_gets_a_random_one():
    fake = FakeVerifier()
    async with gateway_over(fake) as stack:
        for request in (HELLO, HELLO, pb.GenerateRequest(prompt="", sampling=pb.SamplingOptions(seed=0))):
            await stack.stub.Generate(request)
    assert [each.seed_is_random for each in fake.requests] == [True, True, False]
    first, second, given = (each.request.sampling for each in fake.requests)
    assert first.seed != second.seed
    assert given == pb.SamplingOptions(seed=0)
