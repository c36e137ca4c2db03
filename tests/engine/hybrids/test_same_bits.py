"""On the fused path, a hybrid's logits depend on the tokens and on nothing else."""

import numpy as np
import pytest
import torch

from paceline_engine.batch import Span
from paceline_engine.cache.pages import StateUse
from paceline_engine.tree import ROOT
from tests.engine.hybrids.walks import TEXTS, walk
from tests.engine.ranks import parallel
from tests.engine.running import assert_same_bits, load, run
from tests.families import GEMMA_4_WITH_EVERYTHING
from tests.hybrids import RECENT
from tests.tiny import save_tiny


def assert_walks_have_plain_bits(runner, plain, seed, prompt_length=80, steps=25):
    """Each row against the last row of its context, read alone and in one piece."""
    rows, hits = walk(runner, TEXTS, prompt_length, seed, steps)
    assert hits
    contexts, expected = {tuple(tokens) for tokens, _ in rows}, {}
    leaves = sorted(contexts - {each[:-1] for each in contexts})
    for leaf in leaves[:: 1 + sum(map(len, leaves)) // 12_000]:
        (logits,) = run(plain, [Span(leaf, 0, range(24), outputs=len(leaf))])
        expected |= {leaf[:end]: row for end, row in enumerate(logits, 1)}
    pairs = [(row, expected[tuple(tokens)]) for tokens, row in rows if tuple(tokens) in expected]
    assert len(pairs) > 0.8 * len(rows)
    assert_same_bits(*(np.stack(each) for each in zip(*pairs, strict=True)))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3.5", {}),
        ("qwen3.5", {"quantization": "int4"}),
        ("qwen3.5-moe", {}),
        ("gpt-oss", {}),
        ("glm4-moe", {}),
    ],
)
def test_trees_batches_chunks_replays_saved_states_and_threads_change_no_bit(
    tmp_path, native, family, options
):
    name = save_tiny(tmp_path, **RECENT[family], dtype=torch.bfloat16, max_position_embeddings=1024)
    runner = load(name, "fused", **options)
    for seed, variant in enumerate([*native.variants(), native.variants()[0]]):
        native.use_variant(variant)
        native.set_threads(1 + seed % 2)
        assert_walks_have_plain_bits(runner, runner, seed)


def test_a_pipeline_changes_no_bit(tmp_path):
    name = save_tiny(tmp_path, **RECENT["qwen3.5"], max_position_embeddings=1024)
    with parallel(name, 1, 2, "fused") as (runner, _):
        assert_walks_have_plain_bits(runner, load(name, "fused"), seed=4)


def test_freeing_the_pages_behind_a_window_changes_no_bit(tmp_path):
    name = save_tiny(
        tmp_path, **GEMMA_4_WITH_EVERYTHING | {"sliding_window": 40, "max_position_embeddings": 2048}
    )
    runner = load(name, "fused", max_num_batched_tokens=128, max_num_seqs=2)
    assert runner.pool.side.sliding_pages == 27
    assert_walks_have_plain_bits(runner, runner, seed=5, prompt_length=450, steps=40)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"state": StateUse(source=12)}, "out of range"),
        ({"state": StateUse(target=-2)}, "out of range"),
        ({"state": StateUse(kept=[0])}, "out of range"),
        ({"state": StateUse(0, 0, [32])}, "out of range"),
        ({"state": StateUse(saves=[(5, 0)])}, "out of range"),
        ({"state": StateUse(saves=[(8, 0)])}, "out of range"),
        ({"state": StateUse(saves=[(7, 0), (6, 1)])}, "out of range"),
        ({"state": StateUse(saves=[(7, 12)])}, "out of range"),
        ({"parents": [ROOT] * 3}, "a cached node has no kept input"),
        ({"tokens": [1] * 33, "parents": [ROOT] * 33}, "too many nodes"),
    ],
)
def test_the_kernel_refuses_a_span_that_would_reach_outside_the_states(hybrid, changes, message):
    with pytest.raises(ValueError, match=message):
        run(hybrid, [Span(**{"tokens": [1, 2], "start": 5, "pages": [0, 1]} | changes)])


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return load(save_tiny(tmp_path_factory.mktemp("hybrid"), **RECENT["qwen3.5"]), "fused")
