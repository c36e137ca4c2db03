"""Sampling options: each does what transformers' does, with drafts and without."""

import json
import random
import shutil

import grpc
import pytest
import pytest_asyncio
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper

from paceline.v1 import generation_pb2 as pb
from paceline_engine.sampling.sampler import Sampling, distribution, top_tokens
from tests.gateway.joining import join_parts
from tests.stack.harness import TINY_PAGE_BYTES, drafting, engine, failure, fixed_drafting, request, serve
from tests.stack.prompts import EOS, TOKENIZER, VOCABULARY, prompt_of, reference
from tests.tiny import greedy_reference, reference_model

pytestmark = pytest.mark.asyncio(loop_scope="module")

PROMPT = prompt_of(9)


@pytest.fixture(scope="module")
def model(tiny):
    return reference_model(tiny()).requires_grad_(False)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def stack(tiny):
    async with drafting(tiny(), tiny(noise=0.01), prompt_lookup=True) as stack:
        yield stack


async def whole(stack, prompt, **options):
    return await stack.stub.Generate(request(prompt, **options))


async def both(stack, prompt=PROMPT, **options):
    """The tokens, which must be the same with and without drafts, of which some must be accepted."""
    answer = await stack.generate(prompt, **options)
    assert answer.output == (await stack.plain(prompt, **options)).output
    assert answer.speculation.accepted_tokens
    return answer.tokens


async def test_the_repetition_penalty_is_transformers(stack, model):
    expected = greedy_reference(model, PROMPT, 40, repetition_penalty=1.8)
    assert expected != greedy_reference(model, PROMPT, 40)
    assert await both(stack, max_tokens=40, repetition_penalty=1.8) == expected


async def test_presence_and_frequency_count_the_output_alone(stack, model):
    tokens = await both(stack, max_tokens=40, presence_penalty=-1.5, frequency_penalty=0.7, ignore_eos=True)
    logits = model(torch.tensor([PROMPT + tokens])).logits[0, len(PROMPT) - 1 :]
    for place, token in enumerate(tokens):
        counts = torch.bincount(torch.tensor(tokens[:place], dtype=torch.long), minlength=VOCABULARY)
        assert (logits[place] + 1.5 * (counts > 0) - 0.7 * counts).argmax() == token
    assert len(set(tokens)) < len(tokens)


async def test_logit_bias_and_min_tokens_are_transformers(stack, model):
    expected = greedy_reference(
        model, PROMPT, 24, sequence_bias=[[[EOS], 50.0], [[7], 3.0]], min_new_tokens=11
    )
    assert len(expected) == 12
    assert await both(stack, logit_bias={EOS: 50, 7: 3}, min_tokens=11) == expected


async def test_min_p_keeps_the_tokens_that_transformers_does():
    logits = torch.randn(1, 300, generator=torch.Generator().manual_seed(0)) * 2
    expected = MinPLogitsWarper(0.1)(None, TemperatureLogitsWarper(1.3)(None, logits))[0].softmax(0)
    how = Sampling(1.3, min_p=0.1)
    assert distribution(logits[0].numpy(), how) == pytest.approx(expected.numpy(), abs=1e-6)
    drawn = {top_tokens(logits[0].numpy(), how, place)[0][0] for place in range(3000)}
    assert drawn == set(expected.nonzero().flatten().tolist())


async def test_eos_can_be_ignored_and_other_tokens_can_stop(stack, tiny):
    assert await both(stack, logit_bias={EOS: 100}, ignore_eos=True, max_tokens=6) == [EOS] * 6
    usual = reference(tiny(), PROMPT)
    answer = await stack.generate(PROMPT, stop_token_ids=[usual[9]])
    assert answer.tokens == usual[: usual.index(usual[9]) + 1]
    assert (answer.text, answer.finish_reason) == (
        TOKENIZER.decode(answer.tokens[:-1]),
        pb.FINISH_REASON_STOP,
    )


async def test_a_stop_string_does_not_count_before_min_tokens(stack):
    (one,) = TOKENIZER.encode(" one")
    answer = await stack.generate(PROMPT, logit_bias={one: 100}, stop=["n"], min_tokens=3)
    assert (answer.tokens, answer.text) == ([one] * 3, " one one o")


async def test_the_generation_config_gives_every_eos_and_the_default_penalty(tiny, model, tmp_path):
    expected = greedy_reference(model, PROMPT, 24, repetition_penalty=1.8)
    folder = shutil.copytree(tiny(), tmp_path / "model")
    config = {"eos_token_id": [EOS, expected[15]], "repetition_penalty": 1.8}
    (folder / "generation_config.json").write_text(json.dumps(config))
    async with serve(str(folder)) as stack:
        assert (await stack.generate(PROMPT)).tokens == expected[: expected.index(expected[15]) + 1]


def assert_teacher_forced(model, tokens, entries, alternatives):
    """`entries` are of the last of `tokens`."""
    rows = model(torch.tensor([tokens])).logits[0, -len(entries) - 1 : -1].log_softmax(-1)
    assert [entry.token_id for entry in entries] == tokens[-len(entries) :]
    for entry, row in zip(entries, rows, strict=True):
        assert entry.logprob == pytest.approx(row[entry.token_id].item(), abs=1e-3)
        best = row.topk(alternatives).values.tolist()
        assert [other.logprob for other in entry.alternatives] == pytest.approx(best, abs=1e-3)
        assert [row[other.token_id].item() for other in entry.alternatives] == pytest.approx(best, abs=1e-3)


async def test_logprobs_are_the_models_own_whatever_the_options(stack, model):
    options = {"temperature": 0.8, "seed": 1, "top_k": 5, "repetition_penalty": 1.3, "logit_bias": {3: 4}}
    answer = await whole(stack, PROMPT, logprobs=4, **options)
    (choice,) = answer.choices
    assert answer.speculation.accepted_tokens
    assert_teacher_forced(model, PROMPT + list(choice.token_ids), choice.logprobs, 4)


async def test_a_prompt_is_scored_across_chunks_even_when_it_is_cached(stack, model):
    prompt = prompt_of(300)
    await stack.generate(prompt, max_tokens=1)
    answer = await whole(stack, prompt, prompt_logprobs=2, max_tokens=3, n=2)
    for choice in answer.choices:
        assert (choice.prompt_logprobs[0].token_id, choice.prompt_logprobs[0].HasField("logprob")) == (
            prompt[0],
            False,
        )
        assert_teacher_forced(model, prompt, choice.prompt_logprobs[1:], 2)
        assert list(choice.token_ids) == greedy_reference(model, prompt, 3)


async def test_echo_with_no_new_tokens_returns_the_prompt_and_its_exact_bytes(stack):
    answer = await whole(stack, " one 삼🙂</s>", echo=True, prompt_logprobs=0, max_tokens=0)
    (choice,) = answer.choices
    assert (choice.text, choice.finish_reason) == (" one 삼🙂</s>", pb.FINISH_REASON_LENGTH)
    assert b"".join(entry.token_bytes for entry in choice.prompt_logprobs) == choice.text.encode()
    assert answer.usage.completion_tokens == 0


async def test_choices_under_one_seed_differ_and_the_first_is_the_lone_answer(stack):
    prompt, options = prompt_of(100), {"temperature": 1, "seed": 0, "ignore_eos": True}
    answer = await whole(stack, prompt, n=5, **options)
    assert [choice.index for choice in answer.choices] == list(range(5))
    assert len({tuple(choice.token_ids) for choice in answer.choices}) == 5
    assert list(answer.choices[0].token_ids) == (await stack.plain(prompt, **options)).tokens
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (100, 5 * 24)
    assert answer.speculation.accepted_tokens


async def test_more_choices_than_fit_at_once_all_finish(stack, tiny):
    options = {"n": 6, "temperature": 1, "seed": 2, "max_tokens": 40, "prompt_logprobs": 1, "logprobs": 0}
    small = engine(kv_cache_memory_bytes=7 * TINY_PAGE_BYTES, max_num_batched_tokens=40)
    async with serve(tiny(), engine=small) as tight:
        answer = await whole(tight, prompt_of(90), **options)
        assert tight.metric("num_preemptions_total")
    assert answer.choices == (await whole(stack, prompt_of(90), **options)).choices


async def test_unseeded_calls_differ_also_after_a_restart(tiny):
    answers = set()
    for _ in range(2):
        async with serve(tiny()) as stack:
            found = await stack.together([PROMPT] * 10, temperature=1.5, max_tokens=12, ignore_eos=True)
        answers |= {tuple(answer.tokens) for answer in found}
    assert len(answers) == 20


async def test_a_draft_that_is_the_target_is_always_right_under_every_option(tiny, punctual_masks):
    options = {"temperature": 1, "seed": 5, "min_p": 0.1, "repetition_penalty": 1.5, "frequency_penalty": 1}
    options |= {"logit_bias": {EOS: 100, 5: 4}, "min_tokens": 21, "max_tokens": 21}
    async with fixed_drafting(tiny(), tiny(), speculative_width=1) as stack:
        for structure in (None, {"regex": r"( [a-z]{2,5})+"}):
            stats = (await stack.generate(PROMPT, structured_output=structure, **options)).speculation
            assert stats.accepted_tokens == stats.drafted_tokens == 16


@pytest.mark.parametrize("options", [{"logit_bias": {VOCABULARY: 1}}, {"stop_token_ids": [VOCABULARY]}])
async def test_a_token_that_the_model_lacks_is_refused_by_field(stack, options):
    error = await failure(stack.generate(PROMPT, **options))
    assert error.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert (
        f"sampling.{next(iter(options))} must have ids below the vocabulary size {VOCABULARY}"
        in error.details()
    )


def random_options(dice):
    values = {
        "temperature": [0.5, 1, 2],
        "top_k": [1, 3, 40],
        "top_p": [0.3, 0.9],
        "min_p": [0.02, 0.5],
        "repetition_penalty": [0.7, 1.4],
        "presence_penalty": [-2, 1],
        "frequency_penalty": [-0.5, 2],
        "logit_bias": [{EOS: 6}, dict.fromkeys(range(256, 280), 5)],
        "min_tokens": [2, 8],
        "ignore_eos": [True],
        "stop_token_ids": [range(0, 300, 15)[:15]],
        "stop": [["e", " t"], ["o s", "ne"]],
        "n": [2, 3],
        "logprobs": [0, 3],
        "prompt_logprobs": [0, 2],
        "echo": [True],
        "structured_output": [{"json_object": True}, {"regex": "(삼| one| two|é)+x"}],
        "prediction": [" one two three"],
    }
    options = {name: dice.choice(each) for name, each in values.items() if dice.random() < 0.35}
    return options | {"seed": dice.randrange(99), "max_tokens": dice.randint(8, 20)}


async def test_no_set_of_options_tells_drafted_from_plain_or_streamed_from_whole(stack):
    accepted = 0
    for seed in range(80):
        dice = random.Random(seed)
        prompt, options = prompt_of(dice.randint(1, 40), seed), random_options(dice)
        plain = await whole(stack, prompt, speculation=False, **options)
        speculation = {"max_depth": dice.randint(1, 4), "return_spans": True}
        drafted = join_parts(
            [part async for part in stack.stream(prompt, speculation=speculation, **options)]
        )
        for choice in drafted.choices:
            assert "".join(span.text for span in choice.spans) == choice.text
            choice.ClearField("spans")
        assert drafted.choices == plain.choices, options
        assert drafted.usage.completion_tokens == plain.usage.completion_tokens
        accepted += drafted.speculation.accepted_tokens
    assert accepted > 300
