"""Requests whose options multiply, and answers that come to the gateway in many slices."""

import asyncio
import gc
import json

import grpc
import pytest

from paceline.internal.v1 import verifier_pb2
from paceline.v1 import generation_pb2 as pb
from paceline_gateway.access import byte_budget
from paceline_gateway.grpc_receivers import Joiner
from paceline_gateway.http_api.cancellable_responses import EventStream
from paceline_gateway.http_api.encoded import PIECE_BYTES, Document, EncodedList, EncodedString
from paceline_gateway.http_api.errors import ApiError
from paceline_gateway.http_api.openai.receivers import WholeChoices
from paceline_services.errors import unavailable
from paceline_services.protocol import limits
from tests.gateway.fake_verifier import FakeVerifier, gateway_over
from tests.gateway.grpc_client import HELLO, failure, read_all
from tests.gateway.http_client import CHAT, COMPLETIONS, body_for, error_of, events, http_over
from tests.gateway.joining import join_parts
from tests.services.eventually import eventually

SCORED = {"echo": True, "logprobs": 20}


class Scorer(FakeVerifier):
    """Gives each byte of the prompt a logprob. With `apart` false, it sends them as the first release did."""

    def __init__(self, *, apart=True, width=1, **status):
        super().__init__(**status)
        self.apart, self.width = apart, width

    async def Generate(self, call, context):
        self.requests.append(call)
        prompt, choices = call.request.prompt, call.request.sampling.n or 1
        await context.write(verifier_pb2.GenerateResponse(admitted={"prompt": list(prompt.encode())}))
        scores = [
            {"token": each * self.width, "token_bytes": each.encode(), "logprob": -1} for each in prompt
        ]
        for start in range(0, len(scores) * self.apart, 100):
            await context.write(verifier_pb2.GenerateResponse(prompt_logprobs=scores[start : start + 100]))
            if self.error:
                await self.fail(context)
        for index in range(choices):
            choice = pb.Choice(
                index=index,
                text=prompt + "!",
                prompt_logprobs=() if self.apart else scores,
                logprobs=[{"token": "!", "token_bytes": b"!", "logprob": -index}],
                finish_reason=pb.FINISH_REASON_LENGTH,
            )
            usage = {"prompt_tokens": len(prompt)} if index == choices - 1 else None
            await context.write(verifier_pb2.GenerateResponse(response={"choices": [choice], "usage": usage}))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"prompt": [1] * 4000, "n": 128, **SCORED}, "logprobs"),
        ({"prompt": [[1] * 4000] * 8, "n": 16, **SCORED}, "logprobs"),
        ({"prompt": ["a" * 4000] * 8, "n": 16, **SCORED}, "logprobs"),
        ({"prompt": ["a" * 40_000] * 16, "n": 128, "echo": True}, "echo"),
        ({"prompt": ["a"] * 8, "prediction": {"type": "content", "content": "a" * 589_000}}, "prediction"),
        ({"prompt": "a", "n": 128, "stop": ["a" * 4096] * 3}, "stop"),
        ({"prompt": ["a"] * 64, "stop": ["a" * 4096] * 5}, "stop"),
    ],
)
async def test_a_product_past_its_bound_is_refused_before_any_generation(body, param, stream):
    fake = FakeVerifier()
    async with http_over(fake) as stack:
        error = error_of(await stack.http.post(COMPLETIONS, json=body | {"stream": stream}), 400)
    assert (error["param"], fake.requests) == (param, [])


async def test_a_text_is_counted_in_tokens_as_soon_as_any_verifier_has_admitted_it():
    async with http_over(Scorer(apart=False)) as stack:
        response = await stack.http.post(COMPLETIONS, json={"prompt": "a" * 4000, "n": 128, **SCORED})
        request = pb.GenerateRequest(prompt="a" * 4000, sampling={"n": 64, "prompt_logprobs": 20})
        refusal = await failure(stack.stub.Generate(request))
    assert "10,795,008 logprobs" in error_of(response, 400)["message"]
    assert refusal.code() is grpc.StatusCode.INVALID_ARGUMENT
    assert "5,376,000 logprobs in one gRPC message" in refusal.details()


@pytest.mark.parametrize("options", [{"n": 128}, {"n": 8, "max_tokens": 128_000}])
async def test_a_chat_is_not_refused_for_what_it_might_write(options):
    async with http_over(FakeVerifier()) as stack:
        response = await stack.http.post(CHAT, json=body_for(CHAT, logprobs=True, top_logprobs=20, **options))
    assert response.json()["choices"][0]["message"]["content"] == "one two three"


async def test_a_whole_answer_ends_with_an_error_once_it_outgrows_the_limit_and_a_stream_goes_on(monkeypatch):
    monkeypatch.setattr(limits, "MAX_HTTP_ANSWER_BYTES", 20)
    monkeypatch.setattr(limits, "MAX_GRPC_ANSWER_BYTES", 10)
    async with http_over(FakeVerifier()) as stack:
        one = await stack.http.post(COMPLETIONS, json={"prompt": "a"})
        two = await stack.http.post(COMPLETIONS, json={"prompt": ["a", "b"]})
        streamed = await stack.http.post(COMPLETIONS, json={"prompt": ["a", "b"], "stream": True})
        refusal = await failure(stack.stub.Generate(HELLO))
    assert (one.status_code, len(events(streamed))) == (200, 6)
    assert "grow past 20 bytes" in error_of(two, 400)["message"]
    assert "grow past 10 bytes" in refusal.details()


@pytest.fixture
def small_budget(monkeypatch):
    monkeypatch.setattr(byte_budget, "_UNCHARGED_BYTES", 1000)
    monkeypatch.setattr(byte_budget, "TENANT_ANSWER_BYTES", 20_000)


async def test_a_teams_whole_answers_share_a_budget_that_no_other_team_feels(small_budget, tmp_path):
    (keys := tmp_path / "keys").write_text("first-key team=a\nsecond-key team=b\n")
    fake = FakeVerifier(words=("a" * 6000, "b"))
    fake.pause_after = 1
    async with http_over(fake, api_key_file=keys) as stack:

        def post(key, **fields):
            body, headers = body_for(COMPLETIONS, **fields), {"authorization": f"Bearer {key}"}
            return asyncio.create_task(stack.http.post(COMPLETIONS, json=body, headers=headers))

        def generate():
            return stack.stub.Generate(HELLO, metadata=[("authorization", "Bearer first-key")])

        calls = [asyncio.ensure_future(generate()) for _ in range(2)]
        (refused,), (admitted,) = await asyncio.wait(calls, timeout=5, return_when=asyncio.FIRST_COMPLETED)
        assert refused.exception().code() is grpc.StatusCode.RESOURCE_EXHAUSTED
        assert "unsent answers" in error_of(await post("first-key"), 429)["message"]
        await eventually(lambda: fake.open_calls == 1)
        others = [post("first-key", stream=True), post("second-key")]
        await eventually(lambda: fake.open_calls == 3)
        fake.resume.set()
        assert [each.status_code for each in await asyncio.gather(*others)] == [200] * 2
        assert (await admitted).choices[0].text == "a" * 6000 + "b"
        for _ in range(5):  # each must release its share of the budget
            assert (await post("first-key")).status_code == 200
            assert (await generate()).choices


async def test_a_failed_answer_is_freed_without_waiting_for_pythons_collector(small_budget, monkeypatch):
    monkeypatch.setattr(byte_budget, "_BYTES_PER_GC", 10_000)
    async with http_over(FakeVerifier(words=["a" * 6000] * 5)) as stack:
        gc.disable()
        try:
            error_of(await stack.http.post(COMPLETIONS, json={"prompt": "a"}), 429)
            await eventually(lambda: WholeChoices not in map(type, gc.get_objects()))
        finally:
            gc.enable()


async def test_a_streamed_list_is_not_charged_for_prompts_that_have_been_sent(small_budget):
    body = {"prompt": ["a" * 500] * 8, "n": 64, "echo": True, "logprobs": 0}
    async with http_over(Scorer()) as stack:
        chunks = events(await stack.http.post(COMPLETIONS, json=body | {"stream": True}))
        error_of(await stack.http.post(COMPLETIONS, json=body), 429)
    assert [chunk["choices"][0]["index"] for chunk in chunks] == list(range(8 * 64))


@pytest.mark.parametrize("apart", [False, True])
async def test_every_choice_has_the_prompts_logprobs_once_after_a_verifier_is_lost_among_them(apart):
    prompt = "abcdefg" * 1000
    lost = Scorer(error=unavailable("going"))
    body = {"prompt": prompt, "n": 2, "echo": True, "logprobs": 1}
    fields = {"prompt": prompt, "sampling": {"n": 2, "prompt_logprobs": 1}}
    async with http_over(lost, Scorer(apart=apart, running_requests=9)) as stack:
        whole = (await stack.http.post(COMPLETIONS, json=body)).json()["choices"]
        chunks = events(await stack.http.post(COMPLETIONS, json=body | {"stream": True}))
        message = await stack.stub.Generate(pb.GenerateRequest(**fields))
        parts = await read_all(stack.stub.GenerateStream(pb.GenerateStreamRequest(**fields)))
    assert lost.requests
    assert whole == [chunk["choices"][0] for chunk in chunks]
    assert list(message.choices) == [part.choices[0] for part in parts]
    for index in range(2):
        assert whole[index]["logprobs"] == {
            "tokens": [*prompt, "!"],
            "token_logprobs": [-1] * 7000 + [-index],
            "top_logprobs": [*({each: -1} for each in prompt), {"!": -index}],
            "text_offset": list(range(7001)),
        }
        assert "".join(each.token for each in message.choices[index].prompt_logprobs) == prompt


async def test_prompt_logprobs_may_be_larger_than_a_message_between_services():
    async with gateway_over(Scorer(width=40_000)) as stack:
        options = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]
        async with grpc.aio.insecure_channel(stack.gateway.address, options) as channel:
            request = pb.GenerateRequest(prompt="a" * 900, sampling={"prompt_logprobs": 0})
            whole = await type(stack.stub)(channel).Generate(request)
    assert len(whole.choices[0].prompt_logprobs) == 900
    assert whole.ByteSize() > 32 << 20


@pytest.mark.parametrize("length", [0, 125, 126, 16_380, 16_381, 1 << 21])
async def test_a_joined_answer_reads_as_protobufs_own_merging_gives_it(length):
    """The lengths are at the boundaries where a choice's varint size needs another byte."""
    parts = [
        pb.GenerateStreamResponse(choices=[{"index": 1, "text": "é", "token_ids": [1]}]),
        pb.GenerateStreamResponse(choices=[{"text": "a" * length}]),
        pb.GenerateStreamResponse(id="a", choices=[{"index": 1, "text": "b", "token_ids": [2]}], usage={}),
    ]
    joiner = Joiner()
    for part in parts:
        joiner.add(part)
    assert pb.GenerateResponse.FromString(await joiner.serialize()) == join_parts(parts)


async def test_one_prompts_failure_does_not_cut_anothers_large_event_short():
    sent, text = [], EncodedString()
    for _ in range(8):
        text.extend("a" * PIECE_BYTES)

    async def send(message):
        sent.append(message.get("body", b""))

    async def produce(emit):
        async with asyncio.TaskGroup() as group:
            group.create_task(emit(Document.of_object({"text": text})))
            while len(sent) < 3:  # noqa: ASYNC110
                await asyncio.sleep(0)
            raise ApiError(400, "no")

    await EventStream(produce)({}, asyncio.Event().wait, send)
    large, error, done, _ = (each.removeprefix(b"data: ") for each in b"".join(sent).split(b"\n\n"))
    assert json.loads(large) == {"text": "a" * 8 * PIECE_BYTES}
    assert (json.loads(error)["error"]["message"], done) == ("no", b"[DONE]")


def test_json_that_is_encoded_bit_by_bit_reads_as_the_whole():
    text, numbers = EncodedString(), EncodedList()
    words = ['"', "", "\\", "🙂\n", "é" * PIECE_BYTES, "end"]
    for word in words:
        text.extend(word)
        numbers.extend([len(word)] * bool(word))
    longer = numbers.copy()
    longer.extend([None])
    inner = Document.of_array([Document.of_object({"empty": EncodedList()}), Document.of_object({})])
    value = {
        "a": 1,
        "b": {"c": []},
        "text": text,
        "numbers": numbers,
        "longer": longer,
        "inner": inner,
        "z": None,
    }
    lengths = [len(word) for word in words if word]
    assert json.loads(b"".join(Document.of_object(value).batches())) == value | {
        "text": "".join(words),
        "numbers": lengths,
        "longer": [*lengths, None],
        "inner": [{"empty": []}, {}],
    }
