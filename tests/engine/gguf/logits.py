"""Runs a GGUF model with nothing rounded but its weights."""

from paceline_engine.batch import Span
from paceline_engine.cache.allocator import CacheAllocator
from tests.engine.running import assert_close, random_tokens, reference_logits, run

UNROUNDED = {"kv_cache_dtype": "float32", "max_model_len": 256}
TOKENS = random_tokens(40)


def all_logits(runner, tokens=TOKENS):
    """A row for each token."""
    table = CacheAllocator(runner.pool, share_prefixes=False).table("", len(tokens))
    assert table.reserve(len(tokens))
    state = table.plan_step(0, len(tokens), 0)
    return run(runner, [Span(tokens, 0, table.pages, (), len(tokens), state, table.sliding_pages)])[0]


def assert_logits_of(model, runner, tolerance=1e-4, tokens=TOKENS):
    expected = reference_logits(model, tokens)[:, : runner.vocabulary_size]
    assert_close(all_logits(runner, tokens), expected, tolerance)
