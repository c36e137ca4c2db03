"""Drafts that come from the request itself."""

import pytest
import pytest_asyncio

from tests.stack.harness import fixed_drafting
from tests.stack.models import save_reciter
from tests.stack.prompts import TOKENIZER, accepted

pytestmark = pytest.mark.asyncio(loop_scope="module")

# No character comes twice in a line, so only a copy of it can be guessed.
LINE = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNO"
TEXT = TOKENIZER.encode(f">{LINE}#{LINE}")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def stack(tmp_path_factory):
    async with fixed_drafting(
        save_reciter(tmp_path_factory.mktemp("reciter"), TEXT), prompt_lookup=True
    ) as stack:
        yield stack


async def accepted_of_line(stack, prompt, **options):
    answer = await stack.generate(prompt, max_tokens=len(LINE), **options)
    assert answer.text == LINE
    return accepted([answer])


async def test_text_that_repeats_the_prompt_is_drafted_without_a_proposer(stack):
    assert await accepted_of_line(stack, f">{LINE}#") == 32


async def test_text_that_repeats_earlier_output_is_drafted(stack):
    answer = await stack.generate(">", max_tokens=len(TEXT) - 1)
    assert (answer.tokens, accepted([answer])) == (TEXT[1:], 32)


async def test_a_right_prediction_is_accepted_from_its_start(stack):
    assert await accepted_of_line(stack, ">", prediction=LINE) == 32


async def test_a_wrong_prediction_changes_nothing(stack):
    answer = await stack.generate(">", max_tokens=len(LINE), prediction=LINE[::-1])
    assert (answer.text, accepted([answer])) == (LINE, 0)
    assert answer.speculation.drafted_tokens


@pytest.mark.parametrize(
    "prediction",
    [LINE[:11] + "0123456789" + LINE[11:], LINE[:11] + LINE[15:], LINE[:11] + "0123" + LINE[15:]],
    ids=["inserted", "deleted", "replaced"],
)
async def test_a_prediction_that_diverges_is_followed_again_where_it_rejoins(stack, prediction):
    assert await accepted_of_line(stack, ">", prediction=prediction) >= 28


async def test_a_request_drafts_only_from_the_sources_that_it_names(stack):
    assert await accepted_of_line(stack, ">", prediction=LINE, speculation={"drafts": ["prediction"]}) == 32
    assert await accepted_of_line(stack, f">{LINE}#", speculation={"drafts": ["lookup"]}) == 32
    assert await accepted_of_line(stack, ">", prediction=LINE, speculation={"drafts": ["lookup"]}) == 0
    assert await accepted_of_line(stack, f">{LINE}#", speculation={"drafts": ["prediction"]}) == 0
    assert await accepted_of_line(stack, f">{LINE}#", prediction=LINE, speculation=False) == 0


async def test_one_clients_text_never_drafts_for_another(stack):
    assert await accepted_of_line(stack, f">{LINE}#", prediction=LINE)
    assert (await stack.generate(">", max_tokens=len(LINE))).speculation.drafted_tokens == 0
