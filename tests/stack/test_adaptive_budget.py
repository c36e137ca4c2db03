"""The default budget, with a target whose steps cost what a large model's do."""

import logging

import pytest

from paceline_engine.cost import StepCost
from paceline_verifier import policy
from tests.stack.harness import serve
from tests.stack.scripted import knowing, scripted

PROMPT = [5, 6, 7]
FREE_ROWS = 5


@pytest.fixture(autouse=True)
def large_target(monkeypatch):
    """The budget sees a fixed cost, so the machine's speed and noise decide nothing."""
    monkeypatch.setattr("paceline_verifier.app.measure_cost", lambda runner: StepCost(1.0, 1.0 / FREE_ROWS))
    monkeypatch.setattr(StepCost, "observe", lambda self, rows, seconds: None)
    stepped = policy.AdaptivePolicy.stepped
    monkeypatch.setattr(policy.AdaptivePolicy, "stepped", lambda self, seconds: stepped(self, 1.0))
    monkeypatch.setattr(policy, "_DEADLINE_SLACK", 20.0)


def adaptive(model, proposer, **settings):
    settings = {"prompt_lookup": False, "speculate_ahead": "off", "max_draft_wait": 20.0} | settings
    return serve(model, proposers=[proposer], **settings)


def always_wrong(text):
    return lambda asked: asked.reply([(token + 1) % 256 for token in asked.continuation(text)[:3]])


def up_to_the_limit(*texts):
    return lambda asked: asked.reply(asked.continuation(*texts)[: asked.request.limits.max_nodes])


def questions(proposer):
    count = sum(not asked.is_probe for asked in proposer.asked)
    proposer.asked.clear()
    return count


async def test_a_useless_draft_is_dropped_with_a_warning_probed_and_taken_up_again(tiny, caplog):
    async with scripted(step_seconds=0.1) as proposer, adaptive(tiny(), proposer) as stack:
        plain = await stack.plain(PROMPT, max_tokens=150)
        assert len(plain.tokens) == 150
        proposer.script = always_wrong(PROMPT + plain.tokens)
        assert (await stack.generate(PROMPT, max_tokens=150)).output == plain.output
        warnings = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
        assert sum("scripted is rarely right" in warning for warning in warnings) == 1
        questions(proposer)

        assert (await stack.generate(PROMPT, max_tokens=150)).output == plain.output
        assert 1 <= questions(proposer) <= 5

        proposer.script = up_to_the_limit(PROMPT + plain.tokens)
        await stack.generate(PROMPT, max_tokens=150)
        recovered = await stack.generate(PROMPT, max_tokens=150)
        assert recovered.output == plain.output
        assert recovered.speculation.accepted_tokens > 100


async def test_drafting_stops_under_load_and_comes_back(tiny):
    prompts = [[*PROMPT, index] for index in range(24)]
    async with scripted(step_seconds=0.05) as proposer, adaptive(tiny(), proposer) as stack:
        plain = await stack.together(prompts, speculation=False, max_tokens=100)
        texts = [prompt + answer.tokens for prompt, answer in zip(prompts, plain, strict=True)]
        proposer.script = up_to_the_limit(*texts)
        crowded = await stack.together(prompts, max_tokens=100)
        assert [answer.output for answer in crowded] == [answer.output for answer in plain]
        # The first to arrive and the last to leave have the verifier nearly to themselves.
        assert sum(each.speculation.drafted_tokens for each in crowded) < 0.2 * sum(map(len, texts))

        longest = max(range(len(prompts)), key=lambda index: len(texts[index]))
        alone = await stack.generate(prompts[longest], max_tokens=100)
        assert alone.speculation.accepted_tokens > 70


async def test_a_draft_as_dear_as_the_target_is_never_asked(tiny):
    async with scripted(knowing(), step_seconds=1.0) as proposer, adaptive(tiny(), proposer) as stack:
        assert len((await stack.generate(PROMPT, max_tokens=50)).tokens) == 50
        assert questions(proposer) == 0


async def test_with_cores_of_its_own_a_draft_reads_the_prompt_during_the_prefill(tiny):
    prompt = list(range(200))
    async with scripted(step_seconds=0.05) as proposer, adaptive(tiny(), proposer) as stack:
        await stack.generate(prompt, max_tokens=8)
        first = proposer.asked[0]
        assert (first.context, first.request.HasField("ahead")) == (prompt, True)


async def test_on_shared_cores_a_draft_waits_for_the_first_token_and_reads_what_the_answer_repays(
    tiny, monkeypatch
):
    monkeypatch.setattr("paceline_verifier.link.compete", lambda ours, theirs: True)
    prompt = list(range(250)) * 2
    async with (
        scripted(step_seconds=0.1) as proposer,
        adaptive(tiny(max_position_embeddings=1024), proposer, speculate_ahead="auto") as stack,
    ):
        answer = await stack.generate(prompt, max_tokens=4)
        assert not any(asked.request.HasField("ahead") for asked in proposer.asked)
        first = proposer.asked[0]
        assert first.context == prompt + answer.tokens[:1]
        assert 32 <= first.request.max_catch_up < len(prompt)
