"""The default budget, with a target whose steps cost what a large model's do."""

import logging
import re

import pytest

from paceline_engine.cost import StepCost
from paceline_verifier.speculation import policy
from paceline_verifier.speculation.speculator import Speculator
from tests.stack.gate import holding, in_one_batch
from tests.stack.harness import request, serve
from tests.stack.prompts import prompt_of
from tests.stack.scripted import knowing, scripted

PROMPT = [5, 6, 7]
FREE_ROWS = 5


@pytest.fixture(autouse=True)
def large_target(monkeypatch):
    """The budget sees a fixed cost, so the machine's speed and noise decide nothing."""
    monkeypatch.setattr("paceline_verifier.app.measure_cost", lambda runner: StepCost(1.0, 1.0 / FREE_ROWS))
    monkeypatch.setattr(StepCost, "observe", lambda self, spans, seconds: None)
    ended = Speculator.step_ended
    monkeypatch.setattr(Speculator, "step_ended", lambda self, seconds: ended(self, 1.0))
    monkeypatch.setattr(policy, "_DEADLINE_SLACK", 20.0)


@pytest.fixture
def shared_cores(monkeypatch):
    monkeypatch.setattr("paceline_verifier.speculation.remote.link.compete", lambda ours, theirs: True)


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


async def test_a_draft_that_fails_at_sampled_requests_still_drafts_ahead_for_greedy_ones(tiny, caplog):
    sampled = {"temperature": 1, "seed": 0, "max_tokens": 150, "ignore_eos": True}
    async with (
        scripted(step_seconds=0.1) as proposer,
        adaptive(tiny(), proposer, speculate_ahead="on") as stack,
    ):
        greedy = await stack.plain(PROMPT, max_tokens=150)
        right = up_to_the_limit(PROMPT + greedy.tokens)
        wrong = always_wrong(PROMPT + (await stack.plain(PROMPT, **sampled)).tokens)
        proposer.script = lambda asked: (wrong if asked.options.temperature else right)(asked)
        await stack.generate(PROMPT, **sampled)
        assert re.search("rarely right .* for sampled requests", caplog.text)

        proposer.asked.clear()
        _, answer = await in_one_batch(
            stack, [stack.generate(PROMPT, **sampled), stack.generate(PROMPT, max_tokens=150)]
        )
    assert answer.output == greedy.output
    assert answer.speculation.accepted_tokens > 50
    assert {each.options.temperature for each in proposer.asked if each.request.HasField("ahead")} == {0}
    assert "for greedy requests" not in caplog.text
    assert "has improved" not in caplog.text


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


async def test_no_draft_takes_rows_from_a_neighbours_prefill(tiny, shared_cores):
    async with scripted(step_seconds=0.05) as proposer, adaptive(tiny(), proposer) as stack:
        plain = await stack.plain(PROMPT, max_tokens=40)
        proposer.script = up_to_the_limit(PROMPT + plain.tokens)
        steps = []  # the rows of each span, and whether it has a tree

        def record(spans):
            steps.append([(len(span.tokens), bool(span.parents)) for span in spans])

        with holding(stack, record):
            await in_one_batch(
                stack, [stack.generate(PROMPT, max_tokens=40), stack.plain(prompt_of(300), max_tokens=1)]
            )
    shared = [step for step in steps if len(step) == 2 and step[1][0] == 4 * FREE_ROWS]
    assert len(shared) > 10
    assert not any(tree for step in shared for _, tree in step)
    assert any(tree for step in steps for _, tree in step)


async def test_a_draft_as_dear_as_the_target_is_asked_only_once_to_time_it(tiny):
    async with scripted(knowing(), step_seconds=1.0) as proposer, adaptive(tiny(), proposer) as stack:
        assert len((await stack.generate(PROMPT, max_tokens=50)).tokens) == 50
        assert questions(proposer) == 1


async def test_with_cores_of_its_own_a_draft_reads_the_prompt_during_the_prefill(tiny):
    prompt = list(range(200))
    async with scripted(step_seconds=0.05) as proposer, adaptive(tiny(), proposer) as stack:
        await stack.generate(prompt, max_tokens=8)
        first = proposer.asked[0]
        assert (first.context, first.request.HasField("ahead")) == (prompt, True)


async def test_on_shared_cores_a_draft_waits_for_the_first_token_and_reads_what_the_answer_repays(
    tiny, shared_cores
):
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


async def test_a_dear_draft_that_had_a_bad_patch_is_taken_up_again(tiny, shared_cores):
    async with scripted(step_seconds=0.6) as proposer, adaptive(tiny(), proposer) as stack:
        text = PROMPT + (await stack.plain(PROMPT, max_tokens=150)).tokens
        proposer.script = up_to_the_limit(text)
        await stack.generate(PROMPT, max_tokens=150)
        proposer.script = always_wrong(text)
        assert (await stack.generate(PROMPT, max_tokens=40)).speculation.rounds < 30
        proposer.script = up_to_the_limit(text)
        answers = [await stack.generate(PROMPT, max_tokens=150) for _ in range(6)]
        assert answers[-1].speculation.accepted_tokens > 70


async def test_a_batch_spends_less_on_catching_up_than_its_drafts_can_save(tiny, shared_cores):
    prompt, row_seconds = prompt_of(385), 0.1 / 8
    async with scripted(step_seconds=0.1) as proposer, adaptive(tiny(), proposer) as stack:
        await stack.plain(prompt, max_tokens=1)
        await stack.stub.Generate(request(prompt, max_tokens=10, n=2))
        read = sum(asked.request.max_catch_up for asked in proposer.asked if asked.request.HasField("open"))
        assert 0 < read * row_seconds < 9 / 4  # a quarter of the time that plain decoding takes


async def test_a_draft_may_be_named_before_its_proposer_has_answered(tiny):
    async with scripted() as gone:
        pass
    async with serve(tiny(), proposers=[gone], wait_for=None) as stack:
        assert len((await stack.generate(PROMPT, speculation={"drafts": ["scripted"]})).tokens) == 24
