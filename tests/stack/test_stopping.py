"""A round commits several tokens, and an answer must end at the same one as without drafts."""

import pytest
import pytest_asyncio

from paceline.v1 import generation_pb2 as pb
from tests.stack.harness import fixed_drafting
from tests.stack.models import save_reciter
from tests.stack.prompts import EOS, TOKENIZER, accepted
from tests.stack.scripted import knowing, scripted, when_awaited
from tests.tiny import WORDS

pytestmark = pytest.mark.asyncio(loop_scope="module")

COUNTING = TOKENIZER.encode(" " + " ".join(WORDS + WORDS[:3]))
SPLIT = TOKENIZER.encode("삼겹살🙂🙂")
TEXT = [*COUNTING, *COUNTING[3:], *SPLIT, *COUNTING[:3], EOS, *COUNTING]
SPLIT_AT = len(COUNTING) + 7 + 3


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def stack(tmp_path_factory):
    target = save_reciter(tmp_path_factory.mktemp("reciter"), TEXT)
    async with (
        scripted(when_awaited(knowing(TEXT))) as fake,
        fixed_drafting(target, proposers=[fake], num_speculative_tokens=8) as stack,
    ):
        yield stack


@pytest.mark.parametrize(
    ("stop", "text", "count"), [(" five", " two three four", 4), ("ve si", " two three four fi", 5)]
)
async def test_a_stop_string_inside_a_run_ends_it_as_plain_decoding_does(stack, stop, text, count):
    for max_tokens in range(1, 10):
        options = {"stop": [stop], "max_tokens": max_tokens}
        plain = await stack.plain(COUNTING[:1], **options)
        if max_tokens >= count:
            assert plain.output == (COUNTING[1 : 1 + count], text, pb.FINISH_REASON_STOP, 1, count)
        else:
            tokens = COUNTING[1 : 1 + max_tokens]
            assert plain.output == (tokens, TOKENIZER.decode(tokens), pb.FINISH_REASON_LENGTH, 1, max_tokens)
        for depth in range(1, 9):
            answer = await stack.generate(COUNTING[:1], speculation={"max_depth": depth}, **options)
            assert answer.output == plain.output
            assert bool(accepted([answer])) == (max_tokens > 2)
            assert accepted([answer]) < len(answer.tokens)


@pytest.mark.parametrize("depth", range(9))
async def test_no_part_of_a_stop_string_is_streamed(stack, depth):
    call = stack.stream(COUNTING[:1], stop=["ve si", "three fox"], speculation={"max_depth": depth})
    parts = [part async for part in call]
    assert "".join(part.choices[0].text for part in parts) == " two three four fi"
    assert bool(parts[-1].speculation.accepted_tokens) == bool(depth)
    assert [part.HasField("usage") for part in parts] == [False] * (len(parts) - 1) + [True]


async def test_drafts_past_eos_are_neither_emitted_nor_counted_as_accepted(stack):
    answer = await stack.generate(TEXT[: TEXT.index(EOS) - 3])
    assert (answer.tokens, answer.text) == ([*COUNTING[:3], EOS], " one two three")
    assert answer.finish_reason == pb.FINISH_REASON_STOP
    assert answer.speculation == pb.SpeculationStats(rounds=1, drafted_tokens=8, accepted_tokens=3)


@pytest.mark.parametrize("depth", [0, 1, 2, 5])
async def test_characters_cut_at_any_token_join_to_the_full_decode(stack, depth):
    for count in range(1, len(SPLIT) + 1):
        call = stack.stream(TEXT[:SPLIT_AT], max_tokens=count, speculation={"max_depth": depth})
        parts = [part async for part in call]
        assert bool(parts[-1].speculation.accepted_tokens) == (depth > 0 and count > 2)
        texts = [part.choices[0].text for part in parts]
        assert "".join(texts) == TOKENIZER.decode(SPLIT[:count])
        assert "\N{REPLACEMENT CHARACTER}" not in "".join(texts[:-1])
