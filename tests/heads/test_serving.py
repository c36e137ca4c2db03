"""A head changes when tokens arrive and never which, whatever a request asks and however the head fails."""

import math
import shutil
import threading
import time
from unittest.mock import patch

import grpc
import pytest
import pytest_asyncio

from paceline_engine.drafting.head_trees import cheapest_vocabulary
from paceline_engine.errors import ModelError
from paceline_engine.head_runner import HeadRunner
from paceline_engine.models.heads import outputs
from paceline_engine.settings import HeadSettings
from paceline_verifier.speculation.heads import drafter
from paceline_verifier.speculation.heads.backlog import Backlog
from tests.engine.loading.editing import edit_config, edit_tensors
from tests.heads.constructed import ruled
from tests.services.eventually import eventually
from tests.stack.gate import holding, in_one_batch, open_requests
from tests.stack.harness import drafting, engine, failure, fixed_drafting, request, verifier
from tests.stack.prompts import EOS, TOKENIZER, prompt_of
from tests.stack.test_leaks import drop
from tests.stack.test_sampled_distribution import CHANCE, EIGHT, fit, joint_distribution
from tests.stack.test_structured_output import JSON

module_loop = pytest.mark.asyncio(loop_scope="module")
PROMPT = ruled(29)
SAMPLED = {"temperature": 1, "seed": 2}
PENALTIES = {"repetition_penalty": 1.05, "presence_penalty": 0.4, "frequency_penalty": 0.5}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def stack(right):
    """Nothing names the head: the target's own is used by default."""
    async with fixed_drafting(right("mtp").target, prompt_lookup=True) as stack:
        yield stack


def loop_of(stack):
    return stack.verifier.service.api.loaded.loop


async def assert_nothing_is_held(stack):
    await eventually(lambda: open_requests(stack) == 0)
    head = loop_of(stack)._head
    assert (loop_of(stack).allocator.usage, head._backlogs, head._requests) == (0, {}, {})


async def same_as_plain(stack, prompt=PROMPT, source="mtp", **options):
    """Returns the statistics of the answer for which only the head has drafted."""
    drafted = await stack.stub.Generate(request(prompt, speculation={"drafts": [source]}, **options))
    plain = await stack.stub.Generate(request(prompt, speculation=False, **options))
    assert drafted.choices == plain.choices
    await assert_nothing_is_held(stack)
    return drafted.speculation


@module_loop
@pytest.mark.parametrize(
    "options",
    [
        PENALTIES | SAMPLED | {"top_k": 2},
        {"logit_bias": {ruled(40)[-1]: -100, 7: 14}},
        {"logit_bias": {EOS: 100}, "min_tokens": 9},
        {"stop": [TOKENIZER.decode(ruled(3, 36))]},
        {"structured_output": {"regex": "[!-Z]{20}"}},
        JSON | PENALTIES,
        SAMPLED | {"logprobs": 2, "prompt_logprobs": 1, "echo": True, "n": 2},
    ],
    ids=["penalties", "bias", "min_tokens", "stop", "regex", "json", "logprobs"],
)
async def test_the_output_is_the_targets_own_with_any_option(stack, options):
    assert (await same_as_plain(stack, **options)).accepted_tokens


@module_loop
@pytest.mark.parametrize("prompt", [ruled(1), ruled(32)], ids=["one token", "one page"])
@pytest.mark.parametrize("max_tokens", [0, 1, 2, 3, 11])
async def test_the_shortest_prompts_and_answers(stack, prompt, max_tokens):
    statistics = await same_as_plain(stack, prompt, max_tokens=max_tokens, echo=True)
    assert statistics.accepted_tokens == {3: 1, 11: 8}.get(max_tokens, 0)


@module_loop
async def test_an_answer_may_run_to_the_end_of_the_context(stack):
    assert (await same_as_plain(stack, ruled(495), max_tokens=None)).accepted_tokens > 10


@module_loop
async def test_tokens_that_wait_for_their_grammars_masks_keep_the_heads_place(stack):
    options = {"structured_output": {"regex": "[!-~]+"}, "max_tokens": 40}
    with patch("paceline_verifier.core.committing._MASK_WAIT_ALONE", 0):
        assert (await same_as_plain(stack, **options)).rounds


@module_loop
async def test_a_request_selects_the_head_by_name_and_metrics_and_status_report_it(stack):
    def counted():
        return stack.metric("spec_decode_source_accepted_tokens_total", source="mtp")

    async def reported():
        (status,) = await stack.status()
        (source,) = (each for each in status.speculation.sources if each.name == "mtp")
        assert source.HasField("step_seconds")
        return source.accepted_tokens

    await same_as_plain(stack)
    before = counted(), await reported()
    assert (await same_as_plain(stack, ruled(40), "lookup")).accepted_tokens
    assert (counted(), await reported()) == before
    accepted = (await same_as_plain(stack, max_tokens=21)).accepted_tokens
    assert (accepted, counted(), await reported()) == (16, before[0] + 16, before[1] + 16)
    error = await failure(stack.generate(PROMPT, speculation={"drafts": ["eagle3"]}))
    assert error.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert "mtp" in error.details()


@module_loop
@pytest.mark.parametrize("part", ["store", "run", "logits", "tapped", "take"])
async def test_a_head_that_raises_costs_only_its_guesses(stack, part, caplog):
    runner = loop_of(stack).runner
    owner = {"tapped": runner, "take": Backlog}.get(part, runner.head)
    with patch.object(owner, part, side_effect=RuntimeError("a planted fault")):
        await same_as_plain(stack, ruled(20, 1), max_tokens=30)
    assert "a step of the draft head mtp failed" in caplog.text
    assert (await same_as_plain(stack, max_tokens=21)).accepted_tokens == 16


@module_loop
async def test_requests_dropped_while_the_head_drafts_or_its_tree_is_verified_leave_nothing(stack):
    def start():
        return [stack.stream(ruled(30 + index), max_tokens=400) for index in range(3)]

    with holding(stack, lambda spans: sum(bool(span.parents) for span in spans) == 3) as gate:
        calls = start()
        await gate.reached()
        await drop(stack, calls)
    await assert_nothing_is_held(stack)

    reached, may_go = threading.Event(), threading.Event()

    def held(head, jobs, *rest, grow=drafter.grow_trees):
        if len(jobs) == 3:
            reached.set()
            may_go.wait()
        return grow(head, jobs, *rest)

    with patch.object(drafter, "grow_trees", held):
        try:
            calls = start()
            await eventually(reached.is_set)
            await drop(stack, calls)
        finally:
            may_go.set()
    await assert_nothing_is_held(stack)
    assert (await same_as_plain(stack, max_tokens=21)).accepted_tokens == 16


# A hybrid's requests are preempted instead, and the step that resumes one has no draft.
@pytest.mark.parametrize(
    ("method", "least"), [("eagle3", 16), pytest.param("mtp", 15, marks=pytest.mark.slow)]
)
async def test_the_head_follows_the_spans_that_are_run_again_after_a_step_fails(right, method, least):
    faulty, pair = prompt_of(7), right(method)
    async with fixed_drafting(pair.target, head=pair.settings()) as stack:
        with holding(stack, lambda spans: any(span.tokens == faulty for span in spans) and 1 / 0):
            calls = [stack.generate(ruled(9, start), max_tokens=21) for start in range(3)]
            *answers, _ = await in_one_batch(stack, [*calls, failure(stack.generate(faulty))])
        await assert_nothing_is_held(stack)
    assert [each.tokens for each in answers] == [ruled(21, 9 + start) for start in range(3)]
    assert min(each.speculation.accepted_tokens for each in answers) >= least


async def test_an_mtp_head_that_cannot_run_stops_the_start_only_if_it_was_asked_for(right, caplog):
    target, problem = right("mtp").target, "the draft head mtp cannot run: a planted fault"
    with patch.object(HeadRunner, "run", side_effect=RuntimeError("a planted fault")):
        async with fixed_drafting(target) as stack:
            answer = await stack.generate(PROMPT)
        assert (answer.tokens, answer.speculation.rounds) == (ruled(24, len(PROMPT)), 0)
        assert f"{problem}; serving without it, as with --no-mtp" in caplog.messages
        with pytest.raises(ModelError, match=problem):
            async with verifier(target, head=HeadSettings(mtp="on")):
                pass


async def test_a_tree_that_misses_its_deadline_is_waited_for_and_used(right):
    async with fixed_drafting(right("mtp").target, max_draft_wait=0) as stack:
        assert (await same_as_plain(stack, max_tokens=21)).accepted_tokens == 16


async def test_a_round_that_misses_its_deadline_counts_in_full_as_time_spent_on_drafts(right):
    delay, rounds = 0.1, []

    def late(*arguments, original=drafter.grow_trees):
        time.sleep(delay)
        rounds.append(arguments)
        return original(*arguments)

    async with fixed_drafting(right("mtp").target, max_draft_wait=0) as stack:
        with patch.object(drafter, "grow_trees", late):
            await stack.generate(PROMPT, max_tokens=11)
        for seconds in ("spec_decode_wait_seconds_sum", "spec_decode_spent_seconds_total"):
            assert stack.metric(seconds) >= delay * len(rounds) > 0


@pytest.mark.parametrize(
    ("name", "quantization"),
    [
        ("eagle3-specforge", "auto"),
        *(
            pytest.param(name, "none", marks=pytest.mark.slow)
            for name in ("dflash", "gemma4-assistant-centroids")
        ),
    ],
)
async def test_a_head_whose_weights_are_not_numbers_changes_no_output(case_of, tmp_path, name, quantization):
    case = case_of(name)
    head = str(shutil.copytree(case.head, tmp_path / "head"))
    edit_tensors(head, lambda own: own | {key: each * math.nan for key, each in own.items() if "norm" in key})
    settings = HeadSettings(checkpoint=head, quantization=quantization)
    async with fixed_drafting(str(case.target), head=settings) as stack:
        for options in ({}, SAMPLED):
            statistics = await same_as_plain(stack, prompt_of(40), head, ignore_eos=True, **options)
            assert not statistics.drafted_tokens


@pytest.mark.parametrize("serve", [fixed_drafting, pytest.param(drafting, marks=pytest.mark.slow)])
async def test_a_head_drafts_beside_a_proposers_model(case_of, serve):
    """The head is random, and the proposer has the target itself."""
    case = case_of("eagle3-specforge")
    target, head = str(case.target), str(case.head)
    async with serve(target, target, head=HeadSettings(checkpoint=head)) as stack:
        options = SAMPLED | {"max_tokens": 60, "ignore_eos": True}
        assert (await same_as_plain(stack, prompt_of(20), head, **options)).drafted_tokens
        answer = await stack.generate(prompt_of(20), **options)
        assert answer.output == (await stack.plain(prompt_of(20), **options)).output
        assert answer.speculation.accepted_tokens > 30
        assert stack.metric("spec_decode_source_accepted_tokens_total", source=target) > 30


@pytest.mark.slow
async def test_more_sequences_than_one_round_of_a_block_head_holds(right):
    pair, roomy = right("dflash"), engine(max_num_batched_tokens=2048)
    async with fixed_drafting(pair.target, head=pair.settings(), engine=roomy, speculative_width=1) as stack:
        count = loop_of(stack).runner.head.most_sequences + 3
        calls = [stack.generate(ruled(8, start), max_tokens=21) for start in range(count)]
        answers = await in_one_batch(stack, calls)
    assert [each.speculation.accepted_tokens for each in answers] == [16] * count


@pytest.mark.slow
async def test_rejection_sampling_with_a_head_has_the_targets_distribution(tiny, case_of, tmp_path):
    target = tiny(tokenizer=EIGHT, initializer_range=0.04, hidden_size=32)
    head = shutil.copytree(case_of("dflash").head, tmp_path / "head")
    edit_config(
        head,
        vocab_size=8,
        num_target_layers=2,
        dflash_config={"mask_token_id": 0, "target_layer_ids": [0, 0, 1]},
    )
    async with fixed_drafting(
        target, head=HeadSettings(checkpoint=str(head)), acceptance="rejection"
    ) as stack:
        assert await fit(stack, joint_distribution(target)) > CHANCE


async def test_rejection_sampling_accepts_a_right_heads_guesses(right):
    async with drafting(right("mtp").target, acceptance="rejection") as stack:
        # At this temperature the target is all but sure, so a rejection would be a wrong guess.
        answer = await stack.generate(PROMPT, temperature=0.02, max_tokens=41)
    assert answer.tokens == ruled(41, len(PROMPT))
    assert answer.speculation.accepted_tokens > 25


@pytest.mark.parametrize(
    ("tokens", "cost_per_id", "size"),
    [
        ([], 0.001, 100),
        ([5, 99], 0.001, 100),
        ([5, 100], 0.001, 200),  # a size does not include its own id
        ([5] * 95 + [250] * 5, 0.001, 100),  # 5% more guesses are not worth 20% of a step
        ([5] * 95 + [250] * 5, 0.0001, 300),
        ([5] * 50 + [150] * 45 + [250] * 5, 0.001, 200),
    ],
)
def test_the_vocabulary_grows_only_while_the_guesses_gained_outweigh_its_time(tokens, cost_per_id, size):
    assert cheapest_vocabulary([100, 200, 300], tokens, cost_per_id) == size


async def test_a_vocabulary_in_parts_is_cut_to_the_text_and_takes_a_grammar_and_penalties(
    right, monkeypatch, caplog
):
    monkeypatch.setattr(outputs, "PART_ROWS", 48)
    async with fixed_drafting(right("mtp").target) as stack:
        head = loop_of(stack).runner.head
        assert head.vocabulary_sizes == [48, 96, 144, 192, 240, 293]
        with patch.object(head, "logits", wraps=head.logits) as logits:

            async def sizes_used(prompt, **options):
                logits.reset_mock()
                statistics = await same_as_plain(stack, prompt, max_tokens=21, **options)
                return {call.args[1] for call in logits.call_args_list}, statistics.accepted_tokens

            assert await sizes_used(PROMPT) == ({96}, 16)
            # The bias, the end token and some of the prompt's tokens lie beyond the parts that are computed.
            options = PENALTIES | {"logit_bias": {200: 1, 7: 1}, "min_tokens": 5}
            sizes, accepted = await sizes_used(
                [250, *ruled(200)], **options, structured_output={"regex": ".+"}
            )
            assert sizes == {96}
            assert accepted > 10
            # At first this grammar allows no token of those parts. The text then calls for more of them.
            sizes, _ = await sizes_used(ruled(300), structured_output={"regex": "( [0-9])+"}, **options)
            assert sizes == {96, 240}
        assert "draft head" not in caplog.text
