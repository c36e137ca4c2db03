"""Drives a loaded head as a verifier does, but along a case's own tokens."""

import torch

from paceline_engine.batch import Span
from paceline_engine.cache.allocator import CacheAllocator
from paceline_engine.drafting.growth import Node
from paceline_engine.drafting.head_rounds import new_round
from paceline_engine.head_runner import Context
from paceline_engine.settings import HeadSettings
from tests.heads.cases import DEPTH


def exact_head(case):
    return HeadSettings(checkpoint=case.head and str(case.head), mtp="on", quantization="none")


def head_logits(runner, tokens, positions):
    """[DEPTH, positions, vocabulary], as in `Case`. The positions are one batch. Each node has a rival."""
    allocator, contexts = CacheAllocator(runner.pool, share_prefixes=False), []
    for last in positions:
        table = allocator.table("", last + 1)
        for start, end in (0, last // 2), (last // 2, last + 1):  # the first part is only stored
            if start == end:
                continue
            assert table.reserve(end)
            state = table.plan_step(start, end, 0)
            runner.run([Span(tokens[start:end], start, table.pages, (), 0, state, table.sliding_pages)])
            table.fill(tokens, end)
            context = Context(start, runner.tapped(), tokens[start + 1 : end + 1], table.pages)
            if end <= last:
                runner.head.store([context])
        contexts.append(context)

    round_ = new_round(runner.head, contexts, runner.vocabulary_size)
    tips = [Node(0) for _ in positions]
    logits = [round_.start(tips)]
    for depth in range(1, DEPTH):
        pairs = [
            [Node(7, parent=tip), Node(tokens[last + 1 + depth], parent=tip)]
            for tip, last in zip(tips, positions, strict=True)
        ]
        logits.append(round_.grow(dict(enumerate(pairs)))[1::2])
        tips = [right for _, right in pairs]
    return torch.stack(logits).cpu()


def assert_same_logits(actual, expected, tolerance=2e-4):
    expected = expected[..., : actual.shape[-1]]
    assert torch.equal(actual.isinf(), expected.isinf())
    finite = expected.isfinite()
    assert (actual - expected)[finite].abs().max() <= tolerance * expected[finite].abs().max()
