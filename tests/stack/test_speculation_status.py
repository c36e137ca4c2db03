"""The status's figures for each source, against what the steps and the answers really were."""

import pytest

from tests.stack.gate import in_one_batch
from tests.stack.harness import LARGE_TARGET, drafting
from tests.stack.models import endless


@pytest.mark.parametrize("batch", [1, pytest.param(3, marks=pytest.mark.slow)])
async def test_the_estimated_speed_up_is_the_ratio_of_the_steps_costs_off_and_on(tiny, batch):
    target, draft = tiny(tokenizer=endless()), tiny(tokenizer=endless(), noise=0.01)
    async with drafting(target, draft, prompt_lookup=True) as stack:
        runner, steps = stack.verifier.service.api.loaded.loop.runner, []
        run = runner.run

        def recorded(spans, moves):
            if all(span.start for span in spans):  # not a prompt's
                steps.append(LARGE_TARGET.seconds_of(spans))
            return run(spans, moves)

        runner.run = recorded
        prompts = [[first, 6, 7, first, 6] for first in range(10, 10 + batch)]
        await in_one_batch(stack, [stack.plain(prompt, max_tokens=48) for prompt in prompts])
        (status,) = await stack.status()
        assert not status.speculation.total.HasField("estimated_speedup")
        assert status.speculation.available_sources == [draft, "grammar", "lookup", "prediction"]
        assert not status.proposers[0].translated_drafts
        off = sum(steps)
        answers = await in_one_batch(stack, [stack.generate(prompt, max_tokens=48) for prompt in prompts])
        on = sum(steps) - off

        (status,) = await stack.status()
        total, sources = status.speculation.total, status.speculation.sources
        assert off / on > 1.5
        # A batch's requests start and end in different steps, and then share them differently.
        assert total.estimated_speedup == pytest.approx(off / on, rel=0.001 if batch == 1 else 0.15)
        for count in ("rounds", "drafted_tokens", "accepted_tokens"):
            assert getattr(total, count) == sum(getattr(each.speculation, count) for each in answers)
        assert [each.name for each in sources] == [draft, "lookup"]
        for each in sources:
            counted = stack.metric("spec_decode_source_accepted_tokens_total", source=each.name)
            assert each.accepted_tokens == counted
        assert [each.HasField("step_seconds") for each in sources] == [True, False]
