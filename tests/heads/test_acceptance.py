"""Heads that are built to be right get whole runs accepted, through the whole stack."""

from unittest.mock import patch

import pytest

from tests.engine.ranks import parallel
from tests.heads.constructed import BLOCK_SIZE, METHODS, ruled
from tests.stack.gate import in_one_batch
from tests.stack.harness import drafting, engine, fixed_drafting

DEPTH = BLOCK_SIZE - 1
ROUNDS = 12
TOKENS = 1 + ROUNDS * (DEPTH + 1)  # the prefill gives the first
PROMPT = ruled(27)
SAMPLED = {"temperature": 1, "seed": 5}
PENALISED = {"frequency_penalty": 0.53, "logit_bias": {token + 2: 1.2 for token in ruled(30)[::2]}}


def chains(pair, quantization="none", **settings):
    """Each round verifies the head's best guess at every depth."""
    head = pair.settings(quantization)
    return fixed_drafting(
        pair.target, head=head, num_speculative_tokens=DEPTH, speculative_width=1, **settings
    )


async def assert_all_accepted(stack, prompt=PROMPT, **options):
    """Returns the tokens."""
    answer = await stack.generate(prompt, max_tokens=TOKENS, **options)
    assert answer.output == (await stack.plain(prompt, max_tokens=TOKENS, **options)).output
    assert (answer.speculation.rounds, answer.speculation.accepted_tokens) == (ROUNDS, ROUNDS * DEPTH)
    return answer.tokens


@pytest.mark.parametrize("method", METHODS)
async def test_every_guess_of_a_right_head_is_accepted(right, method):
    async with chains(right(method)) as stack:
        greedy = await assert_all_accepted(stack)
        assert greedy == ruled(TOKENS, len(PROMPT))
        # These differ from the greedy answer, so the head must share the request's noise and its options.
        assert await assert_all_accepted(stack, **SAMPLED) != greedy
        assert await assert_all_accepted(stack, **PENALISED) != greedy

        prompts = [ruled(20 + 7 * start, start) for start in range(3)]
        calls = [stack.generate(prompt, max_tokens=TOKENS, **SAMPLED) for prompt in prompts]
        assert [each.speculation.rounds for each in await in_one_batch(stack, calls)] == [ROUNDS] * 3


@pytest.mark.parametrize(
    "method",
    ["mtp", "dflash", *(pytest.param(each, marks=pytest.mark.slow) for each in ("eagle3", "assistant"))],
)
async def test_the_adaptive_budget_gets_long_runs_from_a_right_head_at_its_default_precision(right, method):
    pair = right(method)
    async with drafting(pair.target, head=pair.settings("auto"), num_speculative_tokens=16) as stack:
        for options in ({}, SAMPLED):
            answer = await stack.generate(PROMPT, max_tokens=120, **options)
            assert answer.output == (await stack.plain(PROMPT, max_tokens=120, **options)).output
            steps = 120 - answer.speculation.accepted_tokens
            assert 120 / steps > (5 if method == "dflash" else 6)


async def test_guesses_beyond_a_grammars_first_mask_keep_the_penalties(right):
    async with chains(right("mtp")) as stack:
        options = {"structured_output": {"regex": "[!-~]+"}, "speculation": {"drafts": ["mtp"]}}
        await assert_all_accepted(stack, **options, **PENALISED)


@pytest.mark.parametrize(
    ("method", "quantization"),
    [
        ("mtp", "int4"),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in [("mtp", "int8"), ("eagle3", "int4"), ("dflash", "int8"), ("assistant", "int4")]
        ),
    ],
)
async def test_a_right_head_stays_right_when_it_and_its_target_are_quantised(right, method, quantization):
    async with chains(right(method), "auto", engine=engine(quantization=quantization)) as stack:
        assert await assert_all_accepted(stack) == ruled(TOKENS, len(PROMPT))
        await assert_all_accepted(stack, **SAMPLED)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "backend"), [("mtp", "packed"), *((each, "reference") for each in METHODS)]
)
async def test_a_right_head_is_accepted_on_the_other_backends(right, method, backend):
    async with chains(right(method), "auto", engine=engine(backend=backend)) as stack:
        await assert_all_accepted(stack, **SAMPLED)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["mtp", "dflash"])
async def test_a_right_head_is_accepted_with_a_target_on_four_ranks(right, method):
    pair = right(method)
    tp_size = 2 if method == "mtp" else 1
    with (
        parallel(pair.target, tp_size, 4 // tp_size, head=pair.settings("auto")) as (runner, _),
        patch("paceline_verifier.app.load_runner", return_value=runner),
    ):
        async with chains(pair, engine=engine(max_num_seqs=4)) as stack:
            await assert_all_accepted(stack, ruled(150), **SAMPLED)
