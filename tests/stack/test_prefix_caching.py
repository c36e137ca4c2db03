from tests.services.eventually import eventually
from tests.stack.gate import in_one_batch
from tests.stack.harness import drafting, engine, fixed_drafting, metric
from tests.stack.models import endless
from tests.stack.prompts import accepted, prompt_of, reference

PROMPT = prompt_of(100)


async def test_whole_pages_of_an_earlier_request_are_reused_and_change_no_token(tiny):
    model = tiny(tokenizer=endless())
    next_turn = PROMPT + reference(model, PROMPT, 40) + prompt_of(5)
    cases = [
        (PROMPT, 0),
        (PROMPT, 96),
        (PROMPT[:64], 32),
        (PROMPT[:70] + prompt_of(30), 64),
        (next_turn, 128),
        (PROMPT[1:], 0),
    ]
    async with drafting(model, tiny(noise=0.01)) as stack:
        for prompt, cached in cases:
            answer = await stack.generate(prompt, max_tokens=40)
            assert (answer.tokens, answer.usage.cached_tokens) == (reference(model, prompt, 40), cached)
            assert accepted([answer])
        assert stack.metric("prefix_cache_hits_total") == sum(cached for _, cached in cases)
        assert stack.metric("prefix_cache_queries_total") == sum(len(prompt) for prompt, _ in cases)


async def test_verifier_and_proposer_share_a_prefix_only_under_one_salt(tiny, monkeypatch):
    # How many rows go to n-gram lookahead depends on the measured cost of a step.
    monkeypatch.setattr("paceline_engine.drafting.session.DraftSession._ngram_lookahead", lambda *_: [])
    async with fixed_drafting(tiny(), tiny(), speculative_width=1) as stack:

        async def run(salt):
            """The tokens that the verifier found cached, and those that the draft had to read."""
            before = metric(stack.proposer, "proposer_step_tokens_total")
            answer = await stack.generate(PROMPT, cache_salt=salt)
            assert answer.tokens == reference(tiny(), PROMPT)
            assert answer.speculation.accepted_tokens == answer.speculation.drafted_tokens > 0
            await eventually(lambda: metric(stack.proposer, "proposer_sessions") == 0)
            return answer.usage.cached_tokens, metric(stack.proposer, "proposer_step_tokens_total") - before

        cached, cold = await run("a")
        assert cached == 0
        assert await run("a") == (96, cold - 96)
        assert await run("b") == await run("") == (0, cold)


async def test_requests_that_arrive_together_reuse_what_the_first_has_filled(tiny):
    async with drafting(tiny(), tiny(), engine=engine(max_num_batched_tokens=32)) as stack:
        answers = await in_one_batch(stack, [stack.generate(PROMPT) for _ in range(4)])
    assert [each.tokens for each in answers] == [reference(tiny(), PROMPT)] * 4
    assert sorted(each.usage.cached_tokens for each in answers) == [0, 96, 96, 96]


async def test_nothing_is_reused_with_prefix_caching_off(tiny):
    async with drafting(tiny(), engine=engine(enable_prefix_caching=False)) as stack:
        assert [(await stack.generate(PROMPT)).usage.cached_tokens for _ in range(2)] == [0, 0]
