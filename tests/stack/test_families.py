"""Each listed family as a target and as a draft, through the whole stack."""

import pytest

from tests.families import FAMILIES
from tests.stack.harness import drafting
from tests.stack.models import endless
from tests.stack.prompts import accepted, prompt_of, reference
from tests.tiny import save_tiny


@pytest.mark.parametrize("family", FAMILIES)
async def test_a_family_drafts_for_itself_and_says_what_transformers_does(tmp_path, family):
    target, draft = (
        save_tiny(tmp_path / str(noise), **FAMILIES[family], tokenizer=endless(), noise=noise)
        for noise in (0, 0.003)
    )
    prompts = [prompt_of(3), prompt_of(30)]
    async with drafting(target, draft) as stack:
        answers = await stack.together(prompts, max_tokens=16)
    assert [answer.tokens for answer in answers] == [reference(target, prompt, 16) for prompt in prompts]
    assert accepted(answers) > 8
