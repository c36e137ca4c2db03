"""Speculation changes when tokens arrive, never which."""

import asyncio
import logging

import pytest

from paceline.v1 import generation_pb2 as pb
from tests.stack.gate import holding, in_one_batch, slow_down
from tests.stack.harness import DRAFTS_PAY, TINY_PAGE_BYTES, drafting, engine, fixed_drafting, metric, serve
from tests.stack.models import endless
from tests.stack.prompts import accepted, prompt_of, reference

PROMPTS = [prompt_of(length) for length in (1, 2, 3, 5, 8, 13, 21, 30, 31, 32, 33, 47, 63, 64, 65, 90)]
SAMPLED = [
    {"temperature": 1.0, "seed": 0},
    {"temperature": 0.7, "top_k": 5, "seed": 1},
    {"temperature": 1.3, "top_p": 0.8, "seed": -2},
]


async def assert_as_transformers(stack, target, prompts=PROMPTS, max_tokens=24):
    answers = await in_one_batch(stack, [stack.generate(each, max_tokens=max_tokens) for each in prompts])
    assert [answer.tokens for answer in answers] == [reference(target, each, max_tokens) for each in prompts]
    assert accepted(answers)
    return answers


async def assert_sampling_as_plain(stack):
    answers = []
    for options in SAMPLED:
        answers += await stack.together(PROMPTS[::4], **options)
        plain = await stack.together(PROMPTS[::4], speculation=False, **options)
        assert [each.output for each in answers[-4:]] == [each.output for each in plain]
        assert accepted(answers[-4:])
    return answers


@pytest.mark.parametrize(
    ("family", "config"),
    [("llama", {}), ("qwen2", {}), ("gpt2", {}), ("opt", {}), ("mistral", {"sliding_window": 8})],
)
async def test_greedy_output_is_that_of_transformers_alone_and_in_a_batch(tiny, family, config):
    target = tiny(family, **config)
    async with drafting(target, tiny(family, noise=0.01, **config)) as stack:
        expected = reference(target, PROMPTS[5], 40)
        plain, alone = (
            await stack.plain(PROMPTS[5], max_tokens=40),
            await stack.generate(PROMPTS[5], max_tokens=40),
        )
        assert plain.tokens == alone.tokens == expected
        assert plain.output == alone.output
        assert plain.speculation == pb.SpeculationStats()
        assert accepted([alone])

        batch = await assert_as_transformers(stack, target)
        plain_batch = await stack.together(PROMPTS, speculation=False)
        assert [each.output for each in plain_batch] == [each.output for each in batch]
        assert 0 < accepted(batch) < sum(each.speculation.drafted_tokens for each in batch)


@pytest.mark.parametrize(("family", "config"), [("llama", {}), ("mistral", {"sliding_window": 8})])
async def test_a_model_that_drafts_for_itself_is_always_right_greedy_or_sampled(tiny, family, config):
    model = tiny(family, tokenizer=endless(), **config)
    async with fixed_drafting(model, model, speculative_width=1) as stack:
        for options in ({}, *SAMPLED):
            for answer in await stack.together(PROMPTS[::4], max_tokens=41, **options):
                assert answer.speculation == pb.SpeculationStats(
                    rounds=8, drafted_tokens=32, accepted_tokens=32
                )


@pytest.mark.parametrize("acceptance", ["coupled", "rejection"])
async def test_a_seeded_request_is_the_same_with_and_without_a_proposer(tiny, acceptance):
    async with (
        serve(tiny(), prompt_lookup=False) as without,
        drafting(tiny(), tiny(noise=0.01), acceptance=acceptance) as stack,
    ):
        for options in SAMPLED:
            answers, expected = (
                await stack.together(PROMPTS, **options),
                await without.together(PROMPTS, **options),
            )
            assert [each.output for each in answers] == [each.output for each in expected]
            assert accepted(answers)


async def test_the_default_settings_and_an_int8_draft_change_no_token(tiny, caplog):
    caplog.set_level(logging.INFO)
    draft = tiny(noise=0.01)
    async with serve(tiny(), draft, draft_engine={"quantization": "auto"}, **DRAFTS_PAY) as stack:
        assert "int8 weights" in caplog.text

        def accepted_of_draft():  # lookup is on, and its guesses must not stand in for the model's
            return stack.metric("spec_decode_source_accepted_tokens_total", source=draft)

        await assert_as_transformers(stack, tiny())
        greedy = accepted_of_draft()
        await assert_sampling_as_plain(stack)
        assert 0 < greedy < accepted_of_draft()


async def test_drafting_at_measured_step_costs_changes_no_token(tiny):
    async with serve(tiny(), tiny(noise=0.01), prompt_lookup=False) as stack:
        slow_down(stack, 0.03)
        answers = [await stack.generate(each) for each in PROMPTS[3:6]]
        assert [each.tokens for each in answers] == [reference(tiny(), each) for each in PROMPTS[3:6]]
        assert accepted(answers)


async def test_drafts_made_ahead_are_used_and_change_no_token(tiny):
    async with drafting(tiny(), tiny(noise=0.005), speculate_ahead="on") as stack:
        slow_down(stack, 0.02)
        await assert_as_transformers(stack, tiny(), PROMPTS[::4])
        await assert_sampling_as_plain(stack)
        assert stack.metric("spec_decode_replies_total", outcome="ahead")
        assert stack.metric("spec_decode_replies_total", outcome="invalid") == 0
        # A round that nobody asked for had its tree from drafting ahead.
        assert stack.metric("spec_decode_num_drafts_total") > stack.metric(
            "spec_decode_replies_total", outcome="on_time"
        )


async def test_two_drafts_merge_into_one_tree_and_a_request_can_name_one(tiny):
    drafts = tiny(noise=0.02), tiny(noise=0.01)
    async with fixed_drafting(tiny(), *drafts) as stack:

        def verified():
            return [stack.metric("spec_decode_source_draft_tokens_total", source=each) for each in drafts]

        named = await stack.generate(PROMPTS[5], speculation={"drafts": [drafts[1]]})
        assert named.tokens == reference(tiny(), PROMPTS[5])
        assert verified() == [0, named.speculation.drafted_tokens]
        assert accepted([named])

        await assert_as_transformers(stack, tiny())
        await assert_sampling_as_plain(stack)
        assert all(stack.metric("spec_decode_source_accepted_tokens_total", source=each) for each in drafts)


async def test_a_request_can_lower_the_depth_but_not_pass_the_ceiling(tiny):
    model = tiny(tokenizer=endless())
    async with fixed_drafting(model, model, speculative_width=1) as stack:
        for asked, depth in [(0, 0), (1, 1), (2, 2), (4, 4), (1000, 4)]:
            answer = await stack.generate(PROMPTS[4], max_tokens=31, speculation={"max_depth": asked})
            assert answer.tokens == reference(model, PROMPTS[4], 31)
            assert accepted([answer]) == 30 // (depth + 1) * depth


async def test_chunked_prefill_changes_no_token(tiny):
    settings = {"engine": engine(max_num_batched_tokens=7), "draft_engine": {"max_num_batched_tokens": 5}}
    async with drafting(tiny(), tiny(noise=0.01), **settings) as stack:
        await assert_as_transformers(stack, tiny(), PROMPTS[8:])


@pytest.mark.parametrize("caching", [True, False])
async def test_preempted_requests_end_as_if_they_had_not_been(tiny, caching):
    model, prompts = tiny(tokenizer=endless()), PROMPTS[4:12]
    small = engine(kv_cache_memory_bytes=5 * TINY_PAGE_BYTES, enable_prefix_caching=caching)
    async with drafting(model, tiny(noise=0.01), engine=small) as stack:
        await assert_as_transformers(stack, model, prompts, 40)
        assert stack.metric("num_preemptions_total")
        await assert_sampling_as_plain(stack)


async def test_a_proposer_short_of_pages_declines_sessions_and_changes_no_token(tiny):
    small = {"kv_cache_memory_bytes": 3 * TINY_PAGE_BYTES}
    async with drafting(tiny(), tiny(noise=0.01), draft_engine=small) as stack:
        await assert_as_transformers(stack, tiny())
        assert metric(stack.proposer, "proposer_declined_sessions_total")
        assert stack.metric("spec_decode_replies_total", outcome="declined")
        assert stack.metric("spec_decode_replies_total", outcome="invalid") == 0


async def test_staggered_requests_with_mixed_options_each_equal_their_solo_run(tiny):
    model = tiny(tokenizer=endless())
    prompts = [prompt_of(length) for length in (1, 200, 7, 64, 129, 2, 33, 96)]
    options = [
        {"temperature": (0, 0.7, 1.5)[index % 3], "seed": index // 2, "max_tokens": 60} for index in range(8)
    ]
    async with drafting(model, tiny(noise=0.01), prompt_lookup=True) as stack:
        readers = []
        for prompt, own in zip(prompts, options, strict=True):
            call = stack.stream(prompt, **own)
            readers.append(asyncio.create_task(read_tokens(await call.read(), call)))
        together = await asyncio.gather(*readers)
        assert stack.metric("spec_decode_source_accepted_tokens_total", source=tiny(noise=0.01))
        for prompt, own, tokens in zip(prompts, options, together, strict=True):
            assert tokens == (await stack.plain(prompt, cache_salt="solo", **own)).tokens


async def read_tokens(part, call):
    tokens = list(part.choices[0].token_ids)
    while not part.HasField("usage"):
        part = await call.read()
        tokens += part.choices[0].token_ids
    return tokens


async def test_no_step_passes_the_token_budget_and_all_requests_finish(tiny):
    settings = {"engine": engine(max_num_batched_tokens=64), "num_speculative_tokens": 8}
    async with drafting(tiny(), tiny(), **settings) as stack:
        rows = []
        with holding(stack, lambda spans: rows.append(sum(len(span.tokens) for span in spans))):
            answers = await stack.together(PROMPTS * 2)
        assert [each.tokens for each in answers] == [reference(tiny(), each) for each in PROMPTS * 2]
        assert accepted(answers)
        assert max(rows) == 64
