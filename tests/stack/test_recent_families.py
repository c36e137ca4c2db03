"""Recent families through the whole stack. Most have recurrent states, which cannot be rolled back."""

from itertools import count

import grpc
import pytest

from paceline_engine.tree import ROOT
from tests.gateway.joining import join_parts
from tests.hybrids import RECENT
from tests.published import save_published
from tests.services.eventually import eventually
from tests.stack.gate import in_one_batch
from tests.stack.harness import FIXED_POLICY, drafting, engine, failure, gateway, metric, verifier
from tests.stack.models import endless
from tests.stack.prompts import accepted, prompt_of
from tests.stack.prompts import reference as reference_of
from tests.stack.scripted import scripted, when_awaited
from tests.stack.test_resuming import hopping

PROMPT = prompt_of(75)
_PLAIN = {}  # for a folder in a published layout, the same model as transformers saves it


def reference(model, *request):
    return reference_of(_PLAIN.get(model, model), *request)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    models = {}

    def get(family, noise=0.0):
        if (family, noise) not in models:
            folder = tmp_path_factory.mktemp(family)
            name, plain = save_published(folder, family, tokenizer=endless(), noise=noise)
            models[family, noise] = name
            _PLAIN[name] = plain
        return models[family, noise]

    return get


def wrong_everywhere(text, shapes):
    """Trees with two nodes a level, whose right path ends at each depth and takes each branch in turn."""
    turns = count()

    def script(asked):
        turn, truth = next(turns), asked.continuation(text)
        right_depth, branches = turn % 5, turn // 5
        tokens, parents, parent = [], [], ROOT
        for depth, token in enumerate(truth):
            side = (branches >> depth % 2) % 2
            pair = [token if depth < right_depth else (token + 1) % 256, (token + 2) % 256]
            tokens += pair[::-1] if side else pair
            parents += parent, parent
            parent = len(tokens) - 2 + side
        shapes.add((min(right_depth, len(truth)), branches % 2))
        return asked.reply(tokens, parents, [0.49] * len(tokens))

    return when_awaited(script)


def loop_of(running):
    return running.service.api.loaded.loop


@pytest.mark.parametrize("family", RECENT)
async def test_wrong_drafts_a_prefix_hit_a_preemption_and_a_failover_change_no_token(saved, family):
    model, shapes = saved(family), set()
    expected = reference(model, PROMPT, 40)
    async with (
        scripted(wrong_everywhere(PROMPT + expected, shapes)) as drafts,
        verifier(model, drafts, **FIXED_POLICY) as one,
        verifier(model, drafts, **FIXED_POLICY) as other,
        gateway(one) as stack,
        gateway(one, other) as pair,
    ):
        cold, warm = [await stack.generate(PROMPT, max_tokens=40) for _ in range(2)]
        assert [cold.tokens, warm.tokens] == [expected, expected]
        assert (cold.usage.cached_tokens, warm.usage.cached_tokens) == (0, 64)
        assert shapes >= {(depth, side) for depth in range(5) for side in (0, 1)}
        assert 20 < cold.speculation.accepted_tokens < cold.speculation.drafted_tokens / 3

        scheduler = loop_of(one).scheduler
        plan, steps = scheduler.plan, count(1)

        def preempting(rows):
            if next(steps) % 5 == 0 and scheduler.running:
                scheduler.preempt(scheduler.running[0])
            return plan(rows)

        scheduler.plan = preempting
        assert (await stack.generate(PROMPT, max_tokens=40, cache_salt="other")).tokens == expected
        assert stack.metric("num_preemptions_total") > 1
        scheduler.plan = plan

        with hopping(3) as resumed_on:
            whole = join_parts([part async for part in pair.stream(PROMPT, max_tokens=40)])
        assert list(whole.choices[0].token_ids) == expected
        assert len(set(resumed_on)) == 2
        await eventually(lambda: loop_of(one).allocator.usage == loop_of(other).allocator.usage == 0)


@pytest.mark.parametrize("family", RECENT)
async def test_a_family_drafts_trees_for_itself_in_a_batch(saved, family):
    prompts = [PROMPT, prompt_of(3)]
    async with drafting(saved(family), saved(family, 0.002), speculate_ahead="on") as stack:
        answers = await stack.together(prompts, max_tokens=40)
    assert [each.tokens for each in answers] == [reference(saved(family), each, 40) for each in prompts]
    assert accepted(answers) > 30


async def test_a_request_resumes_after_an_earlier_prompt_or_answer_or_where_two_prompts_parted(saved):
    model, system = saved("qwen3.5"), prompt_of(100)
    first = system + prompt_of(65)
    cases = [
        (first, 0),
        (first + reference(model, first, 40) + prompt_of(5), 192),
        (first[:-6] + prompt_of(20), 128),  # as a template that drops its opening <think> gives
        (system + prompt_of(40), 0),
        (system + prompt_of(41), 96),
    ]
    async with drafting(model) as stack:
        for prompt, cached in cases:
            answer = await stack.generate(prompt, max_tokens=40)
            assert (answer.tokens, answer.usage.cached_tokens) == (reference(model, prompt, 40), cached)


async def test_more_requests_than_states_take_turns_within_the_budget(saved):
    model, prompts = saved("granite4"), [prompt_of(40, seed) for seed in range(3)] * 2
    small = engine(kv_cache_memory_bytes=500_000)
    async with drafting(model, model, engine=small, draft_engine={"kv_cache_memory_bytes": 500_000}) as stack:
        pool = loop_of(stack.verifier).runner.pool
        assert pool.side.states < 4
        assert pool.side.states * pool.state_bytes + pool.pages * pool.page_bytes <= 500_000
        answers = await in_one_batch(stack, [stack.generate(prompt) for prompt in prompts])
    assert [each.tokens for each in answers] == [reference(model, prompt) for prompt in prompts]


async def test_a_proposer_declines_no_session_for_the_sake_of_saving_a_state(saved):
    model, prompts = saved("qwen3.5"), [prompt_of(45, seed) for seed in range(4)]
    async with drafting(model, model, draft_engine={"kv_cache_memory_bytes": 1_000_000}) as stack:
        answers = await in_one_batch(stack, [stack.generate(prompt) for prompt in prompts])
        assert metric(stack.proposer, "proposer_declined_sessions_total") == 0
    assert all(each.speculation.accepted_tokens for each in answers)


async def test_a_step_that_fails_after_it_has_changed_states_ends_only_the_request_at_fault(saved):
    model, others = saved("qwen3.5"), [prompt_of(12, seed) for seed in range(3)]
    faulty = prompt_of(7)
    async with drafting(model) as stack:
        runner = loop_of(stack.verifier).runner
        run = runner.run

        def failing_late(spans, moves):
            output = run(spans, moves)
            assert all(span.trunk != len(faulty) + 2 for span in spans)  # the others are longer
            return output

        runner.run = failing_late
        *answers, error = await in_one_batch(
            stack, [*map(stack.generate, others), failure(stack.generate(faulty))]
        )
        assert stack.metric("num_preemptions_total") == 4
    assert error.code() == grpc.StatusCode.INTERNAL
    assert [each.tokens for each in answers] == [reference(model, each) for each in others]


async def test_long_requests_that_share_fewer_sliding_pages_than_one_has_tokens_for(tiny):
    model = tiny("gemma3_text", sliding_window=40, max_position_embeddings=1024, tokenizer=endless())
    prompts = [prompt_of(400 + 30 * seed, seed) for seed in range(4)]
    small = engine(kv_cache_memory_bytes=14 * 16384, max_num_batched_tokens=64)
    async with drafting(model, model, engine=small, draft_engine={"max_num_batched_tokens": 64}) as stack:
        assert loop_of(stack.verifier).runner.pool.side.sliding_pages == 14
        answers = await in_one_batch(stack, [stack.generate(prompt) for prompt in prompts])
        await eventually(lambda: loop_of(stack.verifier).allocator.usage == 0)
    assert [each.tokens for each in answers] == [reference(model, prompt) for prompt in prompts]
    assert accepted(answers)
