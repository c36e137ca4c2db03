"""Runs a GGUF model with nothing rounded but its weights."""

from paceline_engine.batch import Span
from paceline_engine.cache.allocator import CacheAllocator
from tests.engine.running import EXACT, assert_close, random_tokens, reference_logits, run

UNROUNDED = EXACT | {"max_model_len": 256}
TOKENS = random_tokens(40)


def all_logits(runner, tokens=TOKENS):
    """A row for each token."""
    table = CacheAllocator(runner.pool, share_prefixes=False).table("", len(tokens))
    assert table.reserve(len(tokens))
    state = table.plan_step(0, len(tokens), 0)
    return run(runner, [Span(tokens, 0, table.pages, (), len(tokens), state, table.sliding_pages)])[0]


def tolerance_of(runner, family):
    """The integer kernels round activations to 16 bits, as they do for other quantised checkpoints.

    Gemma 4's unscaled attention magnifies that. The same rounding moves transformers' logits by 1e-3.
    """
    if not (runner.backend.has_kernels and runner.backend.weight_format.startswith("GGUF")):
        return 1e-4
    return 3e-3 if family.startswith("gemma4") else 1e-3


def assert_logits_of(model, runner, tolerance=None, tokens=TOKENS):
    expected = reference_logits(model, tokens)[:, : runner.vocabulary_size]
    assert_close(
        all_logits(runner, tokens), expected, tolerance or tolerance_of(runner, model.config.model_type)
    )
