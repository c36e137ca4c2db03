"""An answer that changes verifiers after every message equals one that never does."""

import json
from contextlib import aclosing, contextmanager
from unittest.mock import patch

import grpc
import pytest
import pytest_asyncio

from paceline.internal.v1 import verifier_pb2, verifier_pb2_grpc
from paceline.v1 import generation_pb2 as pb
from paceline_gateway.fleet.link import VerifierLink
from paceline_services.network.transport import open_channel
from tests.gateway.joining import join_parts
from tests.stack.harness import (
    ADAPTIVE_POLICY,
    SMALL_DRAFT,
    failure,
    gateway,
    proposer,
    request,
    serve,
    verifier,
)
from tests.stack.models import save_reciter
from tests.stack.prompts import EOS, TOKENIZER, prompt_of
from tests.stack.test_structured_output import JSON, TOOLS, chat

module_loop = pytest.mark.asyncio(loop_scope="module")
PROMPT = prompt_of(40)
CUT = grpc.aio.AioRpcError(grpc.StatusCode.UNAVAILABLE, grpc.aio.Metadata(), grpc.aio.Metadata(), "cut")


@contextmanager
def hopping(messages=1):
    """Every call to a verifier breaks off after so many messages. Yields the addresses that resumed one."""
    generate, resumed_on = VerifierLink.generate, []

    async def briefly(link, asked, seconds_left):
        left = messages
        resumed_on.extend([link.address] * asked.HasField("resume"))
        async with aclosing(generate(link, asked, seconds_left)) as replies:
            async for reply in replies:
                yield reply
                if not (left := left - reply.HasField("response")):
                    raise CUT

    with patch.object(VerifierLink, "generate", briefly):
        yield resumed_on


def output(whole):
    return list(whole.choices), whole.usage.prompt_tokens, whole.usage.completion_tokens


async def streamed(stack, prompt, **options):
    return join_parts([part async for part in stack.stream(prompt, **options)])


async def undisturbed_and_equal(stack, prompt, **options):
    options = {"temperature": 1, "seed": 3} | options
    whole = await stack.stub.Generate(request(prompt, **options))
    with hopping() as resumed_on:
        assert output(await streamed(stack, prompt, **options)) == output(whole)
    assert resumed_on
    return whole


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def stack(tiny):
    model = tiny(max_position_embeddings=1024)
    async with (
        proposer(tiny(noise=0.01), step_cost=SMALL_DRAFT) as drafts,
        verifier(model, drafts, **ADAPTIVE_POLICY) as one,
        verifier(model, prompt_lookup=False) as other,
        gateway(one, other) as stack,
    ):
        yield stack


@module_loop
@pytest.mark.parametrize(
    ("prompt", "options"),
    [
        (PROMPT, {"temperature": 0}),
        (PROMPT, {"repetition_penalty": 1.5, "presence_penalty": 1, "frequency_penalty": 1, "top_k": 20}),
        (PROMPT, {"min_tokens": 9, "logit_bias": {EOS: 100}}),
        ("one two", {"n": 3, "max_tokens": 6, "echo": True, "logprobs": 2, "prompt_logprobs": 1}),
        (PROMPT, {"n": 4, "logit_bias": {EOS: 6}}),
        (PROMPT, JSON),
        (PROMPT, {"structured_output": {"regex": "[a-c]{5}"}, "n": 2}),
        (chat(tools=TOOLS, tool_choice=pb.TOOL_CHOICE_NAMED, tool_name="now"), {"max_tokens": 80}),
    ],
)
async def test_options_keep_their_state(stack, prompt, options):
    await undisturbed_and_equal(stack, prompt, **options)


@module_loop
async def test_choices_that_only_score_the_prompt_each_come_once(stack):
    options = {"n": 2, "max_tokens": 0, "echo": True, "prompt_logprobs": 0}
    assert len((await undisturbed_and_equal(stack, "one two", **options)).choices) == 2


@module_loop
async def test_a_whole_answer_is_resumed_and_its_usage_is_the_first_verifiers(stack):
    with hopping(3) as resumed_on:
        whole = await stack.generate(prompt_of(40, 1), max_tokens=60, ignore_eos=True)
    assert set(resumed_on) == {each.address for each in stack.verifiers}
    assert whole.output == (await stack.plain(prompt_of(40, 1), max_tokens=60, ignore_eos=True)).output
    assert whole.usage.cached_tokens == 0
    assert whole.speculation.rounds > 0


@module_loop
@pytest.mark.parametrize(
    "change",
    [
        {"admitted": {"fingerprint": "another"}},
        {"admitted": {"prompt": [1] * 1024}},
        {"choices": [{}]},
        {"characters": 99},
        {"token_ids": [-1]},
        {"token_ids": [EOS, 1]},
        {"tool_calls": 1},
    ],
)
async def test_a_verifier_does_not_continue_what_it_would_not_have_written(stack, change):
    call = verifier_pb2.GenerateRequest(
        request=request(PROMPT, pb.GenerateStreamRequest), heartbeat_seconds=9
    )
    async with open_channel(stack.verifier.address) as channel:
        generate = verifier_pb2_grpc.VerifierServiceStub(channel).Generate

        async def replies():
            return [reply async for reply in generate(call)]

        call.resume.admitted.CopyFrom((await replies())[1].admitted)
        delivered = call.resume.choices.add(token_ids=TOKENIZER.encode("ab"), characters=2)
        assert await replies()
        changed = call.resume if change.keys() & {"admitted", "choices"} else delivered
        changed.MergeFrom(type(changed)(**change))
        error = await failure(replies())
    assert error.code() == grpc.StatusCode.UNAVAILABLE
    assert "cannot continue" in error.details()


@module_loop
async def test_a_gateway_that_knows_no_heartbeats_gets_none(stack):
    call = verifier_pb2.GenerateRequest(request=request(PROMPT, pb.GenerateStreamRequest))
    async with open_channel(stack.verifier.address) as channel:
        replies = [reply async for reply in verifier_pb2_grpc.VerifierServiceStub(channel).Generate(call)]
    assert {len(reply.response.choices) for reply in replies} == {1}


async def test_text_that_was_held_back_is_neither_lost_nor_repeated(tmp_path):
    said = '?<think>a</think>삼🙂 ten<tool_call>{"name": "now", "arguments": {}}</tool_call> one two three'
    target = save_reciter(tmp_path, TOKENIZER.encode(said))
    async with serve(target, chat_template="{{ '?' }}{# tools #}", prompt_lookup=False) as stack:
        options = {"temperature": 0, "max_tokens": 200, "stop": ["🙂 tea", "e tw"]}
        (choice,) = (await undisturbed_and_equal(stack, chat(tools=TOOLS), **options)).choices
    assert (choice.reasoning, choice.text, choice.tool_calls[0].name) == ("a", "삼🙂 tenon", "now")


async def test_the_first_verifiers_prompt_and_defaults_hold(tiny, tmp_path):
    (tmp_path / "generation_config.json").write_text(json.dumps({"top_k": 2, "repetition_penalty": 2}))
    async with (
        verifier(tiny()) as one,
        verifier(tiny(), chat_template="{{ 'other' }}", generation_config=str(tmp_path)) as other,
        gateway(one) as only_one,
        gateway(other) as only_other,
        gateway(one, other) as both,
    ):
        options = {"temperature": None, "seed": 1, "ignore_eos": True}
        alone = [output(await streamed(each, chat(), **options)) for each in (only_one, only_other)]
        assert alone[0] != alone[1]
        generate = VerifierLink.generate

        def elsewhere(link, asked, seconds_left):
            """The first verifier only begins."""
            if not asked.HasField("resume"):
                return generate(both.gateway.service.fleet.link(other.address), asked, seconds_left)
            return generate(both.gateway.service.fleet.link(one.address), asked, seconds_left)

        with patch.object(VerifierLink, "generate", elsewhere), hopping() as resumed_on:
            assert output(await streamed(both, chat(), **options)) == alone[1]
    assert resumed_on


@pytest.mark.parametrize("temperature", [0, 0.8])
async def test_the_first_verifiers_acceptance_rule_holds(tiny, tmp_path, temperature):
    (tmp_path / "generation_config.json").write_text(json.dumps({"temperature": temperature}))
    async with (
        verifier(tiny(), generation_config=str(tmp_path)) as first,
        verifier(tiny(), acceptance="rejection") as second,
        gateway(first) as undisturbed,
        gateway(first, second) as both,
    ):
        options = {"temperature": None, "ignore_eos": True, "max_tokens": 40}
        generate, fleet = VerifierLink.generate, both.gateway.service.fleet

        def elsewhere(link, asked, seconds_left):
            chosen = second if asked.HasField("resume") else first
            return generate(fleet.link(chosen.address), asked, seconds_left)

        with patch("paceline_gateway.verifier_request.secrets.randbits", return_value=5):
            expected = output(await streamed(undisturbed, PROMPT, **options))
            with patch.object(VerifierLink, "generate", elsewhere), hopping() as resumed_on:
                assert output(await streamed(both, PROMPT, **options)) == expected
    assert resumed_on
