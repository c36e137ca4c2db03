"""Gemma 4 on the fused path."""

from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from paceline_engine.batch import Span
from paceline_engine.errors import ModelError
from paceline_engine.loading.checkpoint import Checkpoint
from paceline_engine.loading.skeleton import skeleton_of
from paceline_engine.parallel.config import ParallelConfig
from paceline_engine.parallel.sharding import cut
from tests.engine.ranks import parallel
from tests.engine.running import (
    BACKENDS,
    assert_close,
    assert_same_bits,
    load,
    random_tokens,
    run,
    small_settings,
)
from tests.engine.steps import expected_of_steps, run_steps
from tests.families import FAMILIES, GEMMA_4_WITH_EVERYTHING
from tests.tiny import byte_tokenizer, reference_model, save_tiny


def save_gemma(folder, **options):
    """Returns its name, and transformers' logits for `run_steps`. Its layer scalars are not 1."""
    model = reference_model(name := save_tiny(folder, **GEMMA_4_WITH_EVERYTHING | options))
    for index, layer in enumerate(model.model.layers):
        layer.layer_scalar.fill_(0.5 + index / 5)
    model.save_pretrained(name)
    return name, expected_of_steps(model, len(byte_tokenizer()))


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return save_gemma(tmp_path_factory.mktemp("gemma"))


@pytest.mark.parametrize("backend", BACKENDS)
def test_every_option_at_once_gives_the_logits_of_transformers(gemma, backend):
    name, expected = gemma
    assert_close(run_steps(load(name, backend)), expected)


def test_tensor_parallel_ranks_sum_their_terms_before_each_post_norm(gemma):
    name, expected = gemma
    with parallel(name, 2, 1) as (runner, _):
        assert runner.backend.name == "fused"
        assert_close(run_steps(runner), expected)


def test_pipeline_stages_compute_their_own_layer_inputs(tmp_path):
    name, _ = save_gemma(tmp_path, num_kv_shared_layers=0)
    with parallel(name, 1, 2) as (runner, _):
        logits = run_steps(runner)
    assert_same_bits(logits, run_steps(load(name, "fused")))


@pytest.mark.parametrize(("backend", "tp_size", "pp_size"), [("fused", 2, 3), ("reference", 2, 2)])
@pytest.mark.slow
def test_ranks_divide_layers_with_their_own_kv_heads_and_keep_sharing_layers_together(
    tmp_path, backend, tp_size, pp_size
):
    types = ["sliding_attention", "full_attention"] * 4
    name, expected = save_gemma(
        tmp_path, num_hidden_layers=8, layer_types=types, num_kv_shared_layers=4, num_global_key_value_heads=1
    )
    with parallel(name, tp_size, pp_size, backend) as (runner, _):
        assert_close(run_steps(runner), expected)


def test_more_stages_than_shared_keys_and_values_allow_are_refused(gemma):
    checkpoint = Checkpoint(gemma[0], settings := small_settings())
    with pytest.raises(ModelError, match="layers from 0 on share keys and values"):
        cut(skeleton_of(checkpoint, settings), ParallelConfig(1, 2, 0, 0, 2, ""))


def test_layers_that_share_keys_and_values_have_no_cache(gemma):
    assert [spec.key_size for spec in load(gemma[0], "fused").pool.specs] == [16, 32]


def test_rows_without_logits_skip_the_layers_that_share_and_change_no_bit(gemma, native, monkeypatch):
    runner, tokens = load(gemma[0], "fused"), random_tokens(40)
    (every,) = run(runner, [Span(tokens, 0, [0, 1], outputs=40)])
    calls, run_blocks = [], native.run_blocks

    def record(blocks, hidden, *rest):
        calls.append((len(blocks), len(hidden)))
        run_blocks(blocks, hidden, *rest)

    monkeypatch.setattr(native, "run_blocks", record)
    _, last = run(runner, [Span(tokens[:5], 0, [4], outputs=0), Span(tokens, 0, [2, 3], outputs=2)])
    assert_same_bits(last, every[-2:])
    assert calls == [(4, 45), (8, 2)]  # three blocks a layer, and the second layer's attention caches last


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_per_layer_table_keeps_its_stored_type_and_the_file_is_let_go(tmp_path, backend):
    options = GEMMA_4_WITH_EVERYTHING | {"dtype": torch.bfloat16}
    names = [
        save_tiny(tmp_path / str(rows), **options | {"vocab_size_per_layer_input": rows})
        for rows in (400, 500)
    ]
    small, large = (load(name, backend) for name in names)
    assert large.weight_bytes - small.weight_bytes == 100 * 4 * 24 * 2
    assert not (maps := Path("/proc/self/maps")).exists() or str(tmp_path) not in maps.read_text()


@pytest.mark.parametrize(
    ("wrapper", "options"),
    [("gemma4", GEMMA_4_WITH_EVERYTHING), ("gemma4_unified", FAMILIES["gemma4-unified"])],
)
def test_the_text_model_is_served_from_inside_its_wrapper(tmp_path, wrapper, options):
    text = reference_model(name := save_tiny(tmp_path, **options))
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(wrapper, text_config=text.config.to_dict()))
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.save_pretrained(name)
    assert_close(run_steps(load(name, "fused")), expected_of_steps(text, len(byte_tokenizer())))
