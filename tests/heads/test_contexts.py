"""Whatever a served request has been through, a random head's logits are those of a fresh computation."""

import itertools
from contextlib import AsyncExitStack, asynccontextmanager

import pytest
import torch

from paceline_engine.cache.pages import PAGE_SIZE
from paceline_engine.drafting import head_trees
from paceline_verifier.speculation.heads.backlog import Backlog
from paceline_verifier.speculation.heads.drafter import HeadDrafter
from tests.engine.running import load
from tests.heads.cases import DEPTH, POSITIONS
from tests.heads.teacher_forcing import assert_same_logits, exact_head, head_logits
from tests.stack.gate import in_one_batch
from tests.stack.harness import FIXED_POLICY, engine, gateway, metric, request, verifier
from tests.stack.prompts import prompt_of
from tests.stack.test_resuming import hopping

slow = pytest.mark.slow
HYBRID, SLIDING = "mtp-qwen3.5", "gemma4-assistant"
ONE_OF_EACH = [HYBRID, *(pytest.param(name, marks=slow) for name in ("eagle3-specforge", "dflash", SLIDING))]
_POSITIONS_AT_ONCE = 8


class Rounds:
    """What the verifier's head has computed since the last `check`."""

    def __init__(self, case):
        self._fresh = load(case.target, head=exact_head(case), max_num_seqs=_POSITIONS_AT_ONCE * 2)
        self._taken = {}  # each context that may start a round, with its sequence's tokens
        self.first_logits = []  # with those tokens
        self.took_a_branch = False
        # With only these to choose from, random guesses are often right.
        possible = case.logits[0, POSITIONS].isfinite().all(0).nonzero().flatten()
        few = dict.fromkeys(possible[:3].tolist(), 100)
        self.options = {"logit_bias": few, "temperature": 2, "seed": 1, "ignore_eos": True}

    def watch(self, monkeypatch):
        take, new_round, follow = Backlog.take, head_trees.new_round, HeadDrafter.follow

        def watched_take(backlog):
            context = take(backlog)
            self._taken[id(context)] = context, list(backlog._sequence.tokens)
            return context

        def watched_round(runner, contexts, vocabulary):
            round_ = new_round(runner, contexts, vocabulary)

            def start(roots, start=round_.start):
                logits = start(roots)
                for context, row in zip(contexts, logits, strict=True):
                    self.first_logits.append((self._taken[id(context)][1], row.clone()))
                return logits

            round_.start = start
            return round_

        def watched_follow(drafter, committed):
            self.took_a_branch |= any(rows[-1] - rows[0] >= len(rows) for rows in committed.values())
            return follow(drafter, committed)

        monkeypatch.setattr(Backlog, "take", watched_take)
        monkeypatch.setattr(head_trees, "new_round", watched_round)
        monkeypatch.setattr(HeadDrafter, "follow", watched_follow)

    def check(self):
        rounds, self.first_logits = sorted(self.first_logits, key=lambda each: -len(each[0])), []
        assert rounds
        while rounds:
            longest = rounds[0][0]
            along = [each for each in rounds if longest[: len(each[0])] == each[0]][:_POSITIONS_AT_ONCE]
            rounds = [each for each in rounds if not any(each is other for other in along)]
            expected = head_logits(
                self._fresh, longest + [0] * DEPTH, [len(tokens) - 2 for tokens, _ in along]
            )
            assert_same_logits(torch.stack([logits for _, logits in along]), expected[0])


@pytest.fixture
def watched(case_of, monkeypatch):
    @asynccontextmanager
    async def serving(name, *, verifiers=1, **engine_changes):
        case = case_of(name)
        settings = FIXED_POLICY | {"prompt_lookup": True, "num_speculative_tokens": 3}
        settings |= {"head": exact_head(case), "engine": engine(**engine_changes)}
        async with AsyncExitStack() as exits:
            start = exits.enter_async_context
            running = [await start(verifier(str(case.target), **settings)) for _ in range(verifiers)]
            (rounds := Rounds(case)).watch(monkeypatch)
            yield await start(gateway(*running)), rounds

    return serving


@pytest.mark.parametrize(
    "name",
    [*ONE_OF_EACH, *(pytest.param(name, marks=slow) for name in ("mtp-deepseek-v3", "dflash-sliding"))],
)
async def test_after_chunked_prefill_and_accepted_branches_in_a_batch(watched, name):
    async with watched(name, max_num_batched_tokens=24) as (stack, rounds):
        options = rounds.options | {"max_tokens": 20}
        calls = [stack.generate(prompt_of(length), **options) for length in (1, 25, 59)]
        answers = await in_one_batch(stack, calls)
        assert rounds.took_a_branch
        rounds.check()
        assert answers[2].output == (await stack.plain(prompt_of(59), **options)).output

        whole = await stack.stub.Generate(request(prompt_of(45), n=2, **options | {"max_tokens": 8}))
        assert whole.choices[0].token_ids != whole.choices[1].token_ids
        rounds.check()


@pytest.mark.parametrize("name", ONE_OF_EACH)
async def test_after_a_prefix_hit(watched, name):
    seeds = itertools.count()
    async with watched(name, max_num_batched_tokens=64) as (stack, rounds):
        allocator = stack.verifier.service.api.loaded.loop.allocator
        assert bool(allocator.states.total) == (name == HYBRID)
        assert bool(allocator.sliding.total) == (name == SLIDING)

        async def follow_up(length, added, **first_options):
            """A second request repeats the first one's prompt and answer, and adds to them."""
            prompt = prompt_of(length, next(seeds))
            first = await stack.generate(prompt, **rounds.options | first_options)
            # A shared page's last slot is made with the writer's next token, or failing that its last one.
            repeated = prompt + (first.tokens or prompt[-1:])
            second = await stack.generate(repeated + prompt_of(added), max_tokens=5, **rounds.options)
            assert second.usage.cached_tokens == 2 * PAGE_SIZE
            rounds.check()

        await follow_up(50, 3, max_tokens=20)
        await follow_up(50, 3, max_tokens=20, speculation=False)
        # These end as the page fills. With nothing added, the second request computes one row of its prompt.
        await follow_up(55, 0, max_tokens=10)
        await follow_up(55, 3, max_tokens=10, speculation=False)
        await follow_up(64, 3, max_tokens=1)
        await follow_up(64, 0, max_tokens=0, echo=True)


@pytest.mark.parametrize(
    ("name", "caching"),
    [
        ("eagle3-specforge", True),
        pytest.param("eagle3-specforge", False, marks=slow),
        *(pytest.param(name, True, marks=slow) for name in (HYBRID, "dflash", SLIDING)),
    ],
)
async def test_after_preemption(watched, name, caching):
    async with watched(name, enable_prefix_caching=caching) as (stack, rounds):
        allocator = stack.verifier.service.api.loaded.loop.allocator
        for _ in range(allocator.total - 6):
            allocator.allocate()
        prompts, options = [prompt_of(55, seed) for seed in range(3)], rounds.options | {"max_tokens": 20}
        answers = await in_one_batch(stack, [stack.generate(prompt, **options) for prompt in prompts])
        assert stack.metric("num_preemptions_total")
        rounds.check()
        for prompt, answer in zip(prompts, answers, strict=True):
            assert answer.output == (await stack.plain(prompt, **options)).output


@pytest.mark.parametrize("name", ["dflash", pytest.param(HYBRID, marks=slow)])
async def test_after_failover(watched, name):
    async with watched(name, verifiers=2) as (stack, rounds):
        options = rounds.options | {"max_tokens": 60}
        with hopping(3) as resumed_on:
            answer = await stack.generate(prompt_of(40), **options)
        assert set(resumed_on) == {each.address for each in stack.verifiers}
        assert all(metric(each, "spec_decode_num_drafts_total") for each in stack.verifiers)
        rounds.check()
        assert answer.output == (await stack.plain(prompt_of(40), **options)).output
