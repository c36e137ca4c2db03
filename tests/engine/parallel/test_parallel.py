import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import torch as safetensors
from transformers import AutoConfig, AutoModelForCausalLM

from paceline_engine.batch import Batch, Span
from paceline_engine.errors import ModelError
from paceline_engine.loading import loader, weights
from paceline_engine.loading.checkpoint import Checkpoint
from paceline_engine.loading.loader import load_runner
from paceline_engine.models.families import families
from paceline_engine.parallel.config import ParallelConfig, config_from_environment
from paceline_engine.parallel.group import Group
from paceline_engine.parallel.stepping import micro_batches
from paceline_engine.tree import ROOT
from tests.engine.ranks import Stopped, ThreadGroup, parallel
from tests.engine.running import (
    BACKENDS,
    assert_close,
    assert_same_bits,
    cache_tensors,
    load,
    random_tokens,
    run,
    small_settings,
)
from tests.engine.steps import expected_of_steps, run_steps
from tests.families import FAMILIES
from tests.hybrids import RECENT
from tests.tiny import byte_tokenizer, reference_model, save_tiny


def test_every_family_that_may_be_cut_is_tested():
    assert {options.get("family", "llama") for options in (FAMILIES | RECENT).values()} == set(families())


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_gives_the_logits_of_transformers_on_one_rank_and_on_four(tmp_path, family):
    name = save_tiny(tmp_path, **FAMILIES[family])
    expected = expected_of_steps(reference_model(name), len(byte_tokenizer()))
    for backend in (None, "reference"):
        assert_close(run_steps(load(name, backend)), expected)
    with parallel(name, 2, 2) as (runner, _):
        assert_close(run_steps(runner), expected)


@pytest.mark.parametrize(
    ("family", "tp_size", "pp_size"), [("mixtral", 2, 2), ("llama3", 4, 1), ("qwen2", 1, 2)]
)
def test_the_reference_backend_runs_on_several_ranks(tmp_path, family, tp_size, pp_size):
    name = save_tiny(tmp_path, **FAMILIES[family], num_hidden_layers=3)
    with parallel(name, tp_size, pp_size, "reference") as (runner, _):
        assert_close(run_steps(runner), expected_of_steps(reference_model(name), runner.vocabulary_size))


def assert_right_on_one_rank_and_on_four(name):
    expected = expected_of_steps(reference_model(name), len(byte_tokenizer()))
    assert_close(run_steps(load(name)), expected)
    with parallel(name, 2, 2) as (runner, _):
        assert_close(run_steps(runner), expected)


def test_gemma_3_with_a_vision_tower_is_served_as_its_language_model(tmp_path):
    text = AutoConfig.from_pretrained(name := save_tiny(tmp_path, **FAMILIES["gemma3"]))
    text_only = load(name).weight_bytes
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model("gemma3", text_config=text.to_dict(), vision_config=vision)
    model = AutoModelForCausalLM.from_config(config)
    model.model.language_model.load_state_dict(reference_model(name).model.state_dict())
    model.save_pretrained(name)
    assert_right_on_one_rank_and_on_four(name)
    assert load(name).weight_bytes == text_only


def test_an_embedding_narrower_than_the_layers_is_cut_too(tmp_path):
    """As in OPT-350m."""
    assert_right_on_one_rank_and_on_four(
        save_tiny(tmp_path, "opt", word_embed_proj_dim=32, do_layer_norm_before=False)
    )


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("stored_twice", [False, True])
def test_a_tied_head_is_kept_once_and_the_files_are_let_go(tmp_path, backend, stored_twice):
    name, untied = (save_tiny(tmp_path / str(tie), tie_word_embeddings=tie) for tie in (True, False))
    file = Path(name, "model.safetensors")
    tensors = safetensors.load(file.read_bytes())
    table = tensors["model.embed_tokens.weight"]
    if stored_twice:  # as in Qwen3-0.6B
        safetensors.save_file(tensors | {"lm_head.weight": table.clone()}, file)
    runner = load(name, backend)
    assert load(untied, backend).weight_bytes - runner.weight_bytes == table.nbytes
    assert not (maps := Path("/proc/self/maps")).exists() or str(file) not in maps.read_text()


@pytest.mark.parametrize("family", ["qwen2", "mixtral"])
def test_another_dtype_does_not_make_every_rank_convert_every_layer(tmp_path, monkeypatch, family):
    name = save_tiny(tmp_path, **FAMILIES[family], dtype=torch.bfloat16)
    converted, assemble = [], weights._assemble

    def record(model_class, config, tensors, dtype):
        converted.extend(key for key, each in tensors.items() if each.dtype != dtype)
        return assemble(model_class, config, tensors, dtype)

    monkeypatch.setattr(weights, "_assemble", record)
    with parallel(name, 2, 1, dtype="float32") as (runner, _):
        assert_close(run_steps(runner), expected_of_steps(reference_model(name), runner.vocabulary_size))
    assert converted
    assert [key for key in converted if key.endswith("proj.weight")] == []


def test_stages_work_on_different_micro_batches_at_once(tmp_path):
    with parallel(save_tiny(tmp_path), 1, 2, "reference") as (runner, shares):
        run(runner, [Span([1], 0, [0])])
        both, calls = threading.Barrier(2, timeout=30), [0, 0]

        def meet(pp_rank):
            calls[pp_rank] += 1
            if calls[pp_rank] == 2 - pp_rank:  # the first stage's second batch, and the second stage's first
                both.wait()

        for pp_rank, share in shares.items():
            layer = share.forward._model.model.layers[pp_rank]
            layer.register_forward_pre_hook(lambda *_, pp_rank=pp_rank: meet(pp_rank))
        run(runner, [Span(random_tokens(32), 0, [0])])
    assert calls == [2, 2]


def test_a_pipeline_gives_the_very_bits_of_one_rank(tmp_path):
    name = save_tiny(tmp_path, num_hidden_layers=4)
    with parallel(name, 1, 3, "fused", quantization="int4") as (runner, _):
        assert_same_bits(run_steps(runner), run_steps(load(name, quantization="int4")))


def test_on_four_shards_a_token_has_the_same_bits_in_any_batch(tmp_path):
    tokens = random_tokens(20)
    with parallel(save_tiny(tmp_path), 4, 1, "fused") as (runner, _):
        alone = [run(runner, [Span([token], index, [0])])[0] for index, token in enumerate(tokens)]
        _, together = run(runner, [Span([1, 2, 3], 0, [1]), Span(tokens, 0, [2], outputs=20)])
    assert_same_bits(together, np.concatenate(alone))


def test_replicas_of_a_kv_head_agree_after_every_step(tmp_path):
    with parallel(save_tiny(tmp_path, num_key_value_heads=1), 2, 1) as (runner, shares):

        def compare():
            for first, second in zip(*(cache_tensors(shares[rank].pool) for rank in (0, 1)), strict=True):
                assert first.any()
                assert torch.equal(first, second)

        run(runner, [Span([1], 0, [0])])
        run_steps(runner, compare)


@pytest.mark.parametrize(("tp_size", "pp_size"), [(2, 1), (1, 2)])
@pytest.mark.parametrize("family", ["llama2", "mixtral"])
def test_a_rank_holds_only_its_share(tmp_path, family, tp_size, pp_size):
    name = save_tiny(tmp_path, **FAMILIES[family], hidden_size=128, intermediate_size=256, head_dim=32)
    with parallel(name, tp_size, pp_size) as (runner, shares):
        run(runner, [Span([1], 0, [0])])
    whole = load(name).weight_bytes
    assert [0.45 < share.forward.weight_bytes / whole < 0.55 for share in shares.values()] == [True, True]


@pytest.mark.parametrize(
    ("config", "tp_size", "pp_size", "message"),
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
        ({"model_type": "stablelm"}, 2, 1, "-tp and -pp work with deepseek_v3, gemma2, "),
    ],
)
def test_a_shape_that_does_not_divide_is_refused_before_weights_or_ranks_are_needed(
    tmp_path, config, tp_size, pp_size, message
):
    AutoConfig.for_model(**({"model_type": "llama", "num_hidden_layers": 2} | config)).save_pretrained(
        tmp_path
    )
    byte_tokenizer().save_pretrained(tmp_path)
    with pytest.raises(ModelError, match=message):
        load_runner(
            Checkpoint(str(tmp_path), small_settings()),
            small_settings(),
            group=Group(ParallelConfig(tp_size, pp_size)),
        )


def test_ranks_whose_flags_differ_all_say_so(tmp_path):
    name, cpu = save_tiny(tmp_path), torch.device("cpu")

    def start(rank):
        settings = small_settings(quantization=("int8", "none")[rank])
        checkpoint, group = Checkpoint(name, settings), groups[rank]
        group.join()
        with pytest.raises(ModelError, match="the ranks differ in their model, --device, --dtype"):
            loader._check_agreement(checkpoint, settings, loader._choose_backend(settings, cpu, group))

    groups = [
        ThreadGroup(ParallelConfig(2, 1, rank, rendezvous=f"file://{tmp_path}/store")) for rank in range(2)
    ]
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(start, range(2)))
        list(threads.map(Group.leave, groups))


def test_a_connection_that_breaks_as_the_ranks_exit_is_no_fault(tmp_path):
    statuses = []

    class Exiting(Group):
        def _exit(self, status):
            statuses.append(status)
            if self is groups[1]:  # rank 3 gets its steps through rank 1
                with suppress(Stopped):
                    groups[3].fail("connection closed")
            elif threading.current_thread() is not self._heartbeat:
                raise Stopped

    groups = [Exiting(ParallelConfig(4, 1, rank, rendezvous=f"file://{tmp_path}/store")) for rank in range(4)]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(Group.join, groups))
        list(threads.map(Group.leave, groups))
    assert statuses == [0] * 4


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
        whole, parts = Batch(spans), Batch([span for batch in batches for span in batch])
        assert 1 <= len(batches) <= max(1, min(4, len(whole.tokens) // 16))
        for array in ("tokens", "output_rows", "positions", "slots"):
            np.testing.assert_array_equal(getattr(parts, array), getattr(whole, array))
    assert [len(batch[0].tokens) for batch in micro_batches([Span([1] * 100, 0, range(4))], 4, 16)] == [
        25
    ] * 4


def test_the_variables_of_a_job_of_one_process_leave_the_verifier_to_start_its_ranks():
    assert config_from_environment(2, 1, {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "localhost"}) is None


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
    assert config_from_environment(2, 1, variables) == ParallelConfig(2, 1, 1)
    with pytest.raises(ModelError, match=message):
        config_from_environment(2, 1, variables | changes)
