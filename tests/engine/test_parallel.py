import numpy as np
import pytest
import torch
from transformers import AutoConfig

from paceline_engine.checkpoint import Checkpoint
from paceline_engine.errors import ModelError
from paceline_engine.loading import load_runner
from paceline_engine.parallel import cutting
from paceline_engine.parallel.group import Group
from paceline_engine.parallel.place import Place, given_place
from paceline_engine.parallel.stepping import micro_batches
from paceline_engine.step import Span, output_rows, token_ids
from paceline_engine.tree import ROOT
from tests.engine.ranks import parallel
from tests.engine.running import assert_close, assert_same_bits, load, random_tokens, small_settings
from tests.engine.steps import expected_of_steps, run_steps
from tests.families import FAMILIES
from tests.tiny import byte_tokenizer, reference_model, save_tiny


def test_every_family_that_may_be_cut_is_tested():
    assert {options.get("family", "llama") for options in FAMILIES.values()} == set(cutting.FAMILIES)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_gives_the_logits_of_transformers_on_one_rank_and_on_four(tmp_path, family):
    name = save_tiny(tmp_path, **FAMILIES[family])
    expected = expected_of_steps(reference_model(name), len(byte_tokenizer()))
    for path in (None, "torch"):
        assert_close(run_steps(load(name, path)), expected)
    with parallel(name, 2, 2) as (runner, _):
        assert_close(run_steps(runner), expected)


@pytest.mark.parametrize(
    ("family", "shards", "stages"), [("mixtral", 2, 2), ("llama3", 4, 1), ("qwen2", 1, 2)]
)
def test_the_torch_path_runs_on_several_ranks(tmp_path, family, shards, stages):
    name = save_tiny(tmp_path, **FAMILIES[family], num_hidden_layers=3)
    with parallel(name, shards, stages, "torch") as (runner, _):
        assert_close(run_steps(runner), expected_of_steps(reference_model(name), runner.vocabulary_size))


def test_a_pipeline_gives_the_very_bits_of_one_rank(tmp_path):
    name = save_tiny(tmp_path, num_hidden_layers=4)
    with parallel(name, 1, 3, "fused", quantization="int4") as (runner, _):
        assert_same_bits(run_steps(runner), run_steps(load(name, quantization="int4")))


def test_on_four_shards_a_token_has_the_same_bits_in_any_batch(tmp_path):
    tokens = random_tokens(20)
    with parallel(save_tiny(tmp_path), 4, 1, "fused") as (runner, _):
        alone = [runner.run([Span([token], index, [0])])[0] for index, token in enumerate(tokens)]
        _, together = runner.run([Span([1, 2, 3], 0, [1]), Span(tokens, 0, [2], outputs=20)])
    assert_same_bits(together, np.concatenate(alone))


def test_replicas_of_a_kv_head_agree_after_every_step(tmp_path):
    with parallel(save_tiny(tmp_path, num_key_value_heads=1), 2, 1) as (runner, shares):

        def compare():
            first, second = shares[0].pool, shares[1].pool
            assert first.keys.any()
            assert torch.equal(first.keys, second.keys)
            assert torch.equal(first.values, second.values)

        runner.run([Span([1], 0, [0])])
        run_steps(runner, compare)


@pytest.mark.parametrize(("shards", "stages"), [(2, 1), (1, 2)])
@pytest.mark.parametrize("family", ["llama2", "mixtral"])
def test_a_rank_holds_only_its_share(tmp_path, family, shards, stages):
    name = save_tiny(tmp_path, **FAMILIES[family], hidden_size=128, intermediate_size=256, head_dim=32)
    with parallel(name, shards, stages) as (runner, shares):
        runner.run([Span([1], 0, [0])])
    whole = load(name).weight_bytes
    assert [0.45 < share.forward.weight_bytes / whole < 0.55 for share in shares.values()] == [True, True]


@pytest.mark.parametrize(
    ("config", "shards", "stages", "message"),
    [
        ({}, 3, 1, "its 32 attention heads do not divide by -tp 3"),
        (
            {"num_attention_heads": 12, "hidden_size": 96, "num_key_value_heads": 6},
            4,
            1,
            "6 KV heads neither",
        ),
        ({"intermediate_size": 101}, 2, 1, "its MLP width of 101 does not divide by -tp 2"),
        ({}, 1, 3, "its 2 layers are too few for -pp 3"),
        ({"model_type": "stablelm"}, 2, 1, "-tp and -pp work with gemma2, "),
    ],
)
def test_a_shape_that_does_not_divide_is_refused_before_weights_or_ranks_are_needed(
    tmp_path, config, shards, stages, message
):
    AutoConfig.for_model(**({"model_type": "llama", "num_hidden_layers": 2} | config)).save_pretrained(
        tmp_path
    )
    byte_tokenizer().save_pretrained(tmp_path)
    with pytest.raises(ModelError, match=message):
        load_runner(
            Checkpoint(str(tmp_path), small_settings()), small_settings(), group=Group(Place(shards, stages))
        )


def test_micro_batches_keep_every_row_and_output_in_order_and_trees_whole():
    rng = np.random.default_rng(0)
    for _ in range(200):
        spans = []
        for _ in range(rng.integers(1, 5)):
            count, start = int(rng.integers(1, 60)), int(rng.integers(9))
            parents = (ROOT,) * int(rng.integers(min(count, 9)))
            spans.append(
                Span(random_tokens(count, start), start, [0, 1, 2], parents, int(rng.integers(count + 1)))
            )
        batches = micro_batches(spans, 4, 16)
        parts = [span for batch in batches for span in batch]
        assert 1 <= len(batches) <= max(1, min(4, len(token_ids(spans)) // 16))
        assert (token_ids(parts), output_rows(parts)) == (token_ids(spans), output_rows(spans))
        assert [at for span in parts for at in span.positions()[span.start :]] == [
            at for span in spans for at in span.positions()[span.start :]
        ]
    assert [len(batch[0].tokens) for batch in micro_batches([Span([1] * 100, 0, range(4))], 4, 16)] == [
        25
    ] * 4


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"WORLD_SIZE": "3"}, "-tp 2 -pp 1 makes 2 ranks, but WORLD_SIZE is 3"),
        ({"RANK": "2"}, "RANK 2 is not below"),
        ({"RANK": "one"}, "RANK must be a whole number"),
        ({"MASTER_PORT": ""}, "MASTER_PORT must be a whole number"),
        ({"MASTER_ADDR": ""}, "MASTER_ADDR must name"),
    ],
)
def test_rank_variables_that_cannot_work_are_named(changes, message):
    variables = {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
    assert given_place(2, 1, variables) == Place(2, 1, 1)
    with pytest.raises(ModelError, match=message):
        given_place(2, 1, variables | changes)
