"""Sliding layers with pages of their own, in a pool that is much smaller than the sequences."""

import pytest

from paceline_engine.cache.allocator import CacheAllocator
from paceline_engine.cache.pages import PAGE_SIZE
from paceline_engine.cost import measure_cost
from tests.engine.hybrids.walks import assert_walks_as_transformers_does
from tests.engine.ranks import parallel
from tests.engine.running import load, random_tokens
from tests.families import FAMILIES
from tests.tiny import reference_model, save_tiny

LONG = {"sliding_window": 40, "max_position_embeddings": 2048}
SMALL_STEPS = {"max_num_batched_tokens": 128, "max_num_seqs": 2}


@pytest.mark.parametrize("backend", [None, "reference"])
@pytest.mark.parametrize("family", ["mistral", "gemma3"])
def test_rows_have_the_logits_of_transformers_while_pages_behind_the_window_are_reused(
    tmp_path, family, backend
):
    name = save_tiny(tmp_path, **FAMILIES[family] | LONG)
    runner = load(name, backend, **SMALL_STEPS)
    assert runner.pool.side.sliding_pages == 27
    assert_walks_as_transformers_does(runner, reference_model(name), prompt_length=450, steps=60)


def test_a_stage_without_sliding_layers_agrees_with_one_that_has_them(tmp_path):
    name = save_tiny(
        tmp_path, **FAMILIES["gemma3"] | LONG | {"layer_types": ["full_attention", "sliding_attention"]}
    )
    with parallel(name, 1, 2, **SMALL_STEPS) as (runner, _):
        assert runner.pool.side.sliding_pages == 27
        assert_walks_as_transformers_does(runner, reference_model(name), prompt_length=450, steps=40)


def test_a_long_sequence_holds_one_window_and_its_next_turn_resumes_at_its_prompt_or_its_end(tmp_path):
    allocator = CacheAllocator(load(save_tiny(tmp_path, **FAMILIES["gemma3"] | LONG), **SMALL_STEPS).pool)
    tokens, table = random_tokens(2000), allocator.table("", 600)
    for end in range(100, 2001, 100):
        assert table.reserve(len(tokens))
        table.fill(tokens, end)
    table.commit(tokens)
    assert (allocator.used, allocator.sliding.used) == (63, 2)
    table.release()
    for shared, resumed in [(2000, 62 * PAGE_SIZE), (595, 18 * PAGE_SIZE), (1000, 18 * PAGE_SIZE)]:
        table.reuse([*tokens[:shared], *[0] * 50])
        assert table.cached == resumed
        table.release()
    assert allocator.usage == 0


def test_the_cost_model_counts_attention_in_sliding_layers(tmp_path):
    runner = load(save_tiny(tmp_path, **FAMILIES["mistral"] | LONG), **SMALL_STEPS)
    assert runner.pool.page_bytes == 0
    assert measure_cost(runner).per_cached > 0
