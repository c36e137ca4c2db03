"""Sampled answers follow the target's distribution, through the whole stack."""

import itertools
from collections import Counter

import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from paceline_engine.drafting import rejection
from paceline_verifier.core import acceptance
from tests.stack.harness import drafting, fixed_drafting, serve
from tests.stack.models import editing, endless
from tests.stack.prompts import accepted, prompt_of
from tests.tiny import reference_model, save_tiny

EIGHT = PreTrainedTokenizerFast(
    tokenizer_object=Tokenizer(models.BPE({c: i for i, c in enumerate("abcdefgh")}, []))
)
PROMPT = [1, 5, 2]
OPTIONS = {"temperature": 0.7, "top_k": 3, "max_tokens": 3}
# Rejection sampling takes no seed, so a correct server fails with this chance.
CHANCE = 1e-7
# The budget gives drafts to only half of the answers or so. A few hundred would not always show a bias.
ANSWERS = 2000


def joint_distribution(target):
    answers = list(itertools.product(range(8), repeat=3))
    with torch.no_grad():
        logits = reference_model(target)(torch.tensor([[*PROMPT, *each] for each in answers])).logits[
            :, -4:-1
        ]
    logits[logits < logits.topk(3).values[..., -1:]] = -torch.inf
    chances = (logits.double() / 0.7).softmax(-1).gather(2, torch.tensor(answers)[..., None]).prod(1)
    return {answer: chance.item() for answer, chance in zip(answers, chances, strict=True) if chance}


async def fit(stack, joint):
    """The p-value of new answers."""
    answers = []
    for _ in range(ANSWERS // 50):
        answers += await stack.together([PROMPT] * 50, **OPTIONS)
    assert 0 < accepted(answers) < sum(each.speculation.drafted_tokens for each in answers)
    seen = Counter(tuple(each.tokens) for each in answers)
    assert seen.keys() <= joint.keys()
    # The test's tail is right only for well filled cells, so rare answers share one.
    ranked = sorted(joint, key=joint.get)
    chances, counts = np.array([joint[each] for each in ranked]), np.array([seen[each] for each in ranked])
    cells = [0, *range(max(1, np.searchsorted(chances, 10 / ANSWERS)), len(ranked))]
    return chisquare(np.add.reduceat(counts, cells), np.add.reduceat(chances, cells) * ANSWERS).pvalue


@pytest.mark.parametrize("rule", ["coupled", "rejection"])
@pytest.mark.slow
async def test_answers_have_the_targets_joint_distribution_and_a_planted_bias_shows(
    tiny, tmp_path, monkeypatch, rule
):
    target = tiny(tokenizer=EIGHT, initializer_range=0.04)
    draft = save_tiny(tmp_path, tokenizer=EIGHT, initializer_range=0.04)
    with editing(draft) as model:
        model.lm_head.weight *= 15  # far surer than the target, so that any leaning towards it shows
    module, name = (rejection, "accept") if rule == "rejection" else (acceptance, "coupled")
    joint, exact, calls = joint_distribution(target), getattr(module, name), []

    def watched(samples, tree, *drawn_from):
        calls.append(any(map(any, drawn_from)))
        return exact(samples, tree, *drawn_from)

    def lenient(samples, tree, *drawn_from):
        """Accepts a guess of the target's likeliest token outright, as if the request were greedy."""
        logits = samples.processed(0)
        if (best := logits.argmax()) in tree.tokens:
            logits[best] += 50
        return exact(samples, tree, *drawn_from)

    async with drafting(target, draft, acceptance=rule) as stack:
        monkeypatch.setattr(module, name, watched)
        assert await fit(stack, joint) > CHANCE
        assert any(calls) == (rule == "rejection")
        monkeypatch.setattr(module, name, lenient)
        assert await fit(stack, joint) < CHANCE


async def test_deep_drawn_trees_are_accepted_whole_when_the_draft_is_the_target(tiny):
    model = tiny(tokenizer=EIGHT)
    async with fixed_drafting(model, model, acceptance="rejection") as stack:
        answers = await stack.together([PROMPT] * 8, temperature=1, max_tokens=41)
        assert stack.metric("spec_decode_replies_total", outcome="invalid") == 0
    assert [each.speculation.accepted_tokens for each in answers] == [32] * 8


@pytest.mark.parametrize("rule", ["coupled", "rejection"])
async def test_unseeded_answers_differ_also_after_a_restart(tiny, rule):
    answers = []
    for _ in range(2):
        async with serve(tiny(tokenizer=endless()), acceptance=rule) as stack:
            answers += await stack.together([prompt_of(5)] * 20, temperature=1)
    assert len({tuple(each.tokens) for each in answers}) == 40
