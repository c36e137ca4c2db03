"""Requests that only score their prompt."""

import math

import grpc
import pytest

from tests.stack.harness import engine, failure, request, serve
from tests.stack.models import editing
from tests.tiny import save_tiny

SCORE = {"echo": True, "prompt_logprobs": 1, "max_tokens": 0}


@pytest.mark.parametrize("options", [SCORE, SCORE | {"n": 2}, {"logprobs": 1}])
async def test_logits_that_are_not_numbers_are_an_error_and_never_a_score(tmp_path, options):
    with editing(save_tiny(tmp_path, tie_word_embeddings=False)) as model:
        model.get_input_embeddings().weight[9] = math.nan
    async with serve(str(tmp_path)) as stack:
        error = await failure(stack.stub.Generate(request([5, 9, 6, 7], **options)))
        (choice,) = (await stack.stub.Generate(request([5, 6, 7], **SCORE))).choices
    assert (error.code(), error.details()) == (grpc.StatusCode.INTERNAL, "the model's logits are not finite")
    assert all(-50 < each.logprob < 0 for each in choice.prompt_logprobs[1:])


@pytest.mark.parametrize("options", [SCORE, SCORE | {"n": 3}, {"echo": True, "max_tokens": 0}])
async def test_a_scored_prompt_is_counted_once_and_has_a_latency(tiny, options):
    async with serve(tiny()) as stack:
        await stack.stub.Generate(request([5] * 40, **options))
        assert stack.metric("prompt_tokens_total") == stack.metric("prefix_cache_queries_total") == 40
        assert stack.metric("generation_tokens_total") == 0
        assert stack.metric("e2e_request_latency_seconds_count") == options.get("n", 1)
        assert stack.metric("e2e_request_latency_seconds_sum") > 0


async def test_a_long_prompt_is_scored_in_parts_however_large_a_step_may_be(tiny, monkeypatch):
    model, outputs = tiny(max_position_embeddings=2048), []
    async with serve(model, engine=engine(max_num_batched_tokens=2048)) as stack:
        runner = stack.verifier.service.api.loaded.loop.runner

        def step(spans, *rest, step=runner.step):
            outputs.append(sum(span.outputs for span in spans))
            return step(spans, *rest)

        monkeypatch.setattr(runner, "step", step)
        (choice,) = (await stack.stub.Generate(request([5] * 1500, **SCORE))).choices
    assert len(choice.prompt_logprobs) == sum(outputs) == 1500
    assert max(outputs) <= 512
