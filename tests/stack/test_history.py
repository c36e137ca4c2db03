"""Drafts that come from earlier requests."""

import threading
import uuid
from unittest.mock import patch

import grpc
import pytest
import pytest_asyncio

from paceline_verifier.speculation.history.recorder import THREAD_NAME, Recorder
from tests.services.eventually import eventually
from tests.stack.gate import holding, open_requests
from tests.stack.harness import drafting, failure, fixed_drafting, gateway, request, serve
from tests.stack.models import endless, save_reciter
from tests.stack.prompts import TOKENIZER, accepted, prompt_of, reference
from tests.stack.test_resuming import hopping, streamed
from tests.stack.test_tenants import as_user

pytestmark = pytest.mark.asyncio(loop_scope="module")

# No character comes twice in a line, so only a copy of it can be guessed.
LINE = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNO"
WHOLE = 31  # accepted tokens of LINE; the first guess is cut short, as it rests on a match of two tokens


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def stack(tmp_path_factory):
    model = save_reciter(tmp_path_factory.mktemp("reciter"), TOKENIZER.encode(f">{LINE}#{LINE}"))
    async with fixed_drafting(model, prompt_lookup=True, draft_history=True) as stack:
        yield stack


@pytest.fixture
def salt():
    return uuid.uuid4().hex


@pytest.fixture
def recorded():
    """Returns the exchanges that have gone to the index."""
    with patch.object(Recorder, "record", autospec=True, side_effect=Recorder.record) as record:
        yield lambda: [call.args[1] for call in record.call_args_list]


async def indexed(stack):
    await eventually(lambda: not open_requests(stack))
    await eventually(lambda: all(thread.name != THREAD_NAME for thread in threading.enumerate()))


async def recite(stack, salt, prompt=">", key="", **options):
    asked = request(prompt, max_tokens=len(LINE), cache_salt=salt, **options)
    whole = await stack.stub.Generate(asked, **(as_user(key) if key else {}))
    assert {choice.text for choice in whole.choices} == {LINE}
    await indexed(stack)
    return whole.speculation


def from_history(stack, what):
    return stack.metric(f"spec_decode_source_{what}_tokens_total", source="history")


async def test_an_earlier_answer_is_drafted_only_under_its_own_salt(stack, salt):
    before = from_history(stack, "accepted")
    assert (await recite(stack, salt)).drafted_tokens == 0
    assert (await recite(stack, salt + " ")).drafted_tokens == 0
    assert (await recite(stack, "")).drafted_tokens == 0
    assert (await recite(stack, salt)).accepted_tokens == from_history(stack, "accepted") - before == WHOLE


async def test_an_earlier_prompt_is_drafted(stack, salt):
    await stack.generate(f">{LINE}", max_tokens=1, cache_salt=salt)
    await indexed(stack)
    assert (await recite(stack, salt)).accepted_tokens == WHOLE


async def test_teams_share_a_history_only_under_a_salt_that_both_give(stack, salt, tmp_path):
    (tmp_path / "keys").write_text("a1 team=a\na2 team=a\nb1 team=b")
    async with gateway(stack.verifier, api_key_file=str(tmp_path / "keys")) as teams:
        turns = [("a1", ""), ("b1", "a"), ("b1", ""), ("a2", ""), ("a1", salt), ("b1", salt)]
        drafted = [(await recite(teams, given, key=key)).drafted_tokens for key, given in turns]
    assert drafted == [0, 0, 0, WHOLE, 0, WHOLE]


@pytest.mark.parametrize("speculation", [False, {"max_depth": 0}, {"drafts": ["lookup"]}])
async def test_a_request_that_does_not_use_the_history_stays_out_of_it(stack, salt, speculation):
    await recite(stack, salt, speculation=speculation)
    assert (await recite(stack, salt)).drafted_tokens == 0
    assert (await recite(stack, salt, speculation=speculation)).drafted_tokens == 0


async def test_a_request_that_only_scores_its_prompt_stays_out(stack, salt, recorded):
    await stack.generate(f">{LINE}", max_tokens=0, prompt_logprobs=1, cache_salt=salt)
    await indexed(stack)
    assert recorded() == []


async def test_choices_bring_their_prompt_once_and_each_different_answer_once(stack, salt, recorded):
    await recite(stack, salt, n=3)
    assert len(recorded()) == 1
    past_the_text = prompt_of(100)  # where the model's tokens are random
    await stack.stub.Generate(
        request(past_the_text, n=3, max_tokens=3, temperature=1, seed=1, cache_salt=salt)
    )
    await indexed(stack)
    assert [each.prompt_is_known for each in recorded()[1:]] == [False, True, True]


async def test_a_cancelled_answer_is_kept_as_far_as_it_got(stack, salt, recorded):
    with holding(stack, lambda spans: spans[0].start > 20) as gate:
        call = stack.stream(">", max_tokens=len(LINE), cache_salt=salt)
        await gate.reached()
        call.cancel()
        (sequence,) = stack.verifier.service.api.loaded.loop.scheduler.running
        await eventually(lambda: sequence.finish_reason)
    await indexed(stack)
    (exchange,) = recorded()
    assert LINE.startswith(TOKENIZER.decode(exchange.answer))
    assert 0 < (await recite(stack, salt)).accepted_tokens < len(exchange.answer) < len(LINE)


async def test_a_resumed_answer_is_kept_whole(stack, salt, recorded):
    with hopping(10) as resumed_on:
        await streamed(stack, ">", max_tokens=len(LINE), cache_salt=salt)
    await indexed(stack)
    assert resumed_on
    assert LINE in [TOKENIZER.decode(each.answer) for each in recorded()]


async def test_text_that_the_request_has_too_is_left_to_lookup(stack, salt):
    await stack.generate(f"xyz{LINE}#", max_tokens=1, cache_salt=salt)
    await indexed(stack)
    before = from_history(stack, "draft")
    assert (await recite(stack, salt, f">{LINE}#")).accepted_tokens == 32
    assert from_history(stack, "draft") == before


async def test_the_output_is_unchanged_by_a_history_that_is_partly_right_and_overflows(tiny):
    model = tiny(tokenizer=endless())
    prompts = [[*prompt_of(2, seed), *prompt_of(40)] for seed in range(2)]
    async with drafting(model, tiny(noise=0.05), draft_history=True, draft_history_tokens=500) as stack:
        for prompt in prompts:
            await stack.generate([*prompt, *reference(model, prompt)[:8], *prompt_of(9)], max_tokens=1)
            await indexed(stack)
            assert (await stack.generate(prompt)).tokens == reference(model, prompt)
            sampled = {"temperature": 0.5, "seed": 1}
            answers = [await stack.generate(prompt, **sampled) for _ in range(2)]
            assert {*(tuple(each.tokens) for each in answers)} == {
                tuple((await stack.plain(prompt, **sampled)).tokens)
            }
            assert accepted(answers)
        assert 0 < from_history(stack, "accepted") < from_history(stack, "draft")


async def test_naming_the_history_without_the_flag_is_refused_with_the_flags_name(tiny):
    async with serve(tiny()) as stack:
        error = await failure(stack.generate([1], speculation={"drafts": ["history"]}))
    assert error.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert "'history', which needs a verifier started with --draft-history" in error.details()
