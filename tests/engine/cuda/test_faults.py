"""Faults planted in the CUDA backend. It must notice each at load, say so, and serve on the reference."""

import logging
import os
import sys
import threading
from dataclasses import replace

import pytest
import torch

from paceline_engine import devices
from paceline_engine.backends.cuda import backend, forward, fused, modules, sampling, step
from paceline_engine.backends.cuda.kernels import attention
from paceline_engine.batch import Span
from paceline_engine.errors import ModelError
from paceline_engine.loading import loader
from paceline_engine.tree import ROOT
from tests.engine.ranks import parallel
from tests.engine.running import assert_close, load, reference_logits, small_settings
from tests.engine.steps import expected_of_steps, run_steps
from tests.tiny import reference_model

pytestmark = pytest.mark.triton

DIFFERS, NOT_CAPTURED = "fails its self-check: in ", "cannot be captured, which --enforce-eager would avoid"


def before(patch, owner, name, change):
    """`change` gets the function's arguments, and returns those that it is called with instead."""
    function = getattr(owner, name)
    patch.setattr(owner, name, lambda *arguments, **options: function(*change(*arguments), **options))


def in_layers(patch, change):
    """Changes the step that the layers see."""
    before(patch, fused.FusedModel, "layers", lambda model, step, *rest: (model, change(step), *rest))


def siblings_see_each_other(patch):
    table = step.tree_table
    patch.setattr(
        step,
        "tree_table",
        lambda parents: tuple(999 if at % 3 == 2 else each for at, each in enumerate(table(parents))),
    )


def a_split_is_lost(patch):
    plan = step.plan

    def without_first_keys(tiling, spans):
        items, partials = plan(tiling, spans)
        return [item._replace(start=item.masked_from) if not item.split else item for item in items], partials

    patch.setattr(step, "plan", without_first_keys)


def keys_are_not_stored(patch):
    in_layers(patch, lambda step: replace(step, slots=torch.full_like(step.slots, -1)))


def an_input_is_not_in_the_static_buffer(patch):
    """Right in an eager step. A graph keeps the copy that was made at capture."""
    view = step.StepLayout.view

    def copied(layout, array):
        return replace(found := view(layout, array), positions=found.positions.clone())

    patch.setattr(step.StepLayout, "view", copied)


def a_length_is_held_in_python(patch):
    """Right in an eager step. A graph keeps the number that it had at capture."""
    rows, pack = [0], step.StepLayout.pack

    def counting(layout, batch):
        rows[0] = len(batch.tokens)
        return pack(layout, batch)

    patch.setattr(step.StepLayout, "pack", counting)
    in_layers(
        patch,
        lambda step: replace(step, tokens=step.tokens * (torch.ones_like(step.tokens).cumsum(0) <= rows[0])),
    )


def the_static_buffer_is_not_refilled(patch):
    before(patch, forward.CudaForward, "_fill", lambda owner, array, *rest: (owner, array[:1], *rest))


def a_value_is_read_back(patch):
    in_layers(patch, lambda step: replace(step, tokens=step.tokens + 0 * step.live_rows.item()))


def a_list_is_read_back(patch):
    in_layers(patch, lambda step: step.positions.tolist() and step)


def a_tensor_comes_from_the_host(patch):
    in_layers(
        patch, lambda step: replace(step, tokens=step.tokens + torch.tensor([0], device=step.tokens.device))
    )


def a_kernel_does_not_compile(patch):
    before(patch, fused, "attend", lambda query, *rest: (query.repeat(1, 1, 2), *rest))
    patch.setattr(attention, "padded", lambda size: 24)  # not a power of two


def the_sampler_has_other_noise(patch):
    def rekeyed(sampler, requests, rows):
        return sampler, [replace(each, sampling=replace(each.sampling, key=8)) for each in requests], rows

    before(patch, sampling.DeviceSampler, "prepare", rekeyed)


FAULTS = {
    siblings_see_each_other: DIFFERS + "a tree,",
    a_split_is_lost: DIFFERS,
    keys_are_not_stored: DIFFERS,
    an_input_is_not_in_the_static_buffer: DIFFERS,
    a_length_is_held_in_python: DIFFERS,
    the_static_buffer_is_not_refilled: DIFFERS,
    a_value_is_read_back: NOT_CAPTURED,
    a_list_is_read_back: NOT_CAPTURED,
    a_tensor_comes_from_the_host: NOT_CAPTURED,
    a_kernel_does_not_compile: "its kernels do not compile or run",
    the_sampler_has_other_noise: "its sampler chooses other tokens",
}


def warnings_of(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def load_any(name, on_cuda, **options):
    settings = small_settings(**on_cuda, **options)
    return loader.load_runner(loader.Checkpoint(name, settings), settings)


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.__name__)
def test_a_fault_is_caught_at_load_and_the_reference_serves(tiny, on_cuda, monkeypatch, caplog, fault):
    fault(monkeypatch)
    name = tiny(dtype=torch.bfloat16)  # which has wider limits than fp32
    runner = load_any(name, on_cuda)
    (warning,) = warnings_of(caplog)
    assert FAULTS[fault] in warning
    assert warning.endswith("serving on the slower reference backend")
    assert runner.backend.name == "reference"
    assert_close(run_steps(runner), expected_of_steps(reference_model(name), runner.vocabulary_size), 5e-2)


@pytest.mark.parametrize("fault", [an_input_is_not_in_the_static_buffer, a_length_is_held_in_python])
def test_a_fault_of_capture_alone_does_no_harm_without_graphs(tiny, on_cuda, monkeypatch, fault):
    fault(monkeypatch)
    assert load_any(tiny(), on_cuda, enforce_eager=True).backend.name == "cuda"


def test_a_wrong_product_is_caught(tiny, on_cuda, monkeypatch, caplog):
    before(monkeypatch, modules, "multiply", lambda x, *rest: (x.roll(1, 1), *rest))
    assert load_any(tiny("gpt2"), on_cuda).backend.name == "reference"
    assert DIFFERS in warnings_of(caplog)[0]


def test_a_sliding_layer_that_writes_to_the_other_pages_is_caught(tiny, on_cuda, monkeypatch, caplog):
    in_layers(monkeypatch, lambda step: replace(step, sliding_slots=step.slots))
    assert load_any(tiny("mistral", sliding_window=8), on_cuda).backend.name == "reference"
    assert DIFFERS in warnings_of(caplog)[0]


@pytest.mark.parametrize(("owner", "name"), [(fused.FusedModel, "layers"), (backend.CudaBackend, "linear")])
def test_if_one_rank_fails_all_serve_on_the_reference(tiny, on_cuda, monkeypatch, owner, name):
    if torch.cuda.device_count() == 1:
        pytest.skip("needs two GPUs")

    def failing(*arguments):
        assert threading.current_thread() is threading.main_thread()  # which is rank 0
        return arguments

    before(monkeypatch, owner, name, failing)
    with parallel(tiny(), 2, 1, **on_cuda) as (runner, shares):
        logits = run_steps(runner)
    assert [share.backend.name for share in shares.values()] == ["reference"] * 2
    assert_close(logits, expected_of_steps(reference_model(tiny()), runner.vocabulary_size))


def test_without_triton_the_reference_serves(tiny, on_cuda, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "triton", None)
    assert load_any(tiny(), on_cuda).backend.name == "reference"
    assert "the cuda backend needs Triton" in warnings_of(caplog)[0]


def test_a_context_that_dies_while_loading_is_an_error_with_advice(tiny, on_cuda, monkeypatch):
    monkeypatch.setattr(backend, "context_error", lambda device: "an illegal memory access")
    with pytest.raises(ModelError, match=r"an illegal memory access.*try --backend reference"):
        load_any(tiny(), on_cuda)


@pytest.mark.parametrize("lost", [False, True])
def test_a_failed_step_ends_the_process_only_if_the_context_is_dead(tiny, monkeypatch, caplog, lost):
    def synchronize(device):
        if lost:
            raise RuntimeError("CUDA error: an illegal memory access was encountered\nadvice")

    runner, exits = load(tiny(), "reference"), []
    runner.pool.device = torch.device("cuda", 0)
    monkeypatch.setattr(runner, "_forward", None)
    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    monkeypatch.setattr(os, "_exit", exits.append)
    with pytest.raises(TypeError):
        runner.step([Span([1], 0, [0], outputs=0)], [None], {})
    assert exits == [1] * lost
    assert ["illegal memory access" in each for each in warnings_of(caplog)] == [True] * lost


def test_activations_logits_and_graphs_come_out_of_the_kv_budget(tiny, on_cuda, monkeypatch):
    def on_a_gpu(device, *rest, budget=devices.memory_budget):
        return budget(torch.device("cuda", 0), *rest)

    monkeypatch.setattr(loader, "memory_budget", on_a_gpu)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (900 << 20, 1000 << 20))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 100 << 20)
    monkeypatch.setattr(devices.PeakMemory, "growth", lambda memory: 300 << 20)
    runner = load_any(tiny(), on_cuda, gpu_memory_utilization=0.5, max_num_seqs=4096)
    left = (500 - 100 - 300 - 2 * 4) << 20  # there are two graphs
    assert 0.96 * left < runner.pool.pages * runner.pool.page_bytes < 0.97 * left


def test_a_step_whose_upload_found_no_memory_can_run_again_with_its_moves(tiny, on_cuda, monkeypatch):
    def no_memory(*arguments, **options):
        raise torch.OutOfMemoryError

    runner, step, moves = load(tiny(), **on_cuda), [Span([7], 2, [0])], {1: 2}
    runner.run([Span([4, 5, 6], 0, [0], (ROOT, ROOT))])
    with monkeypatch.context() as patch:
        patch.setattr(torch, "empty", no_memory)
        with pytest.raises(torch.OutOfMemoryError):
            runner.run(step, moves)
    (logits,) = runner.run(step, moves).host_logits()
    assert_close(logits, reference_logits(reference_model(tiny()), [4, 6, 7])[-1:])


def test_a_kv_cache_that_does_not_fit_is_refused_with_advice(tiny, monkeypatch):
    def no_memory(*arguments):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(loader.Runner, "__init__", no_memory)
    with pytest.raises(ModelError, match="lower --kv-cache-memory-bytes"):
        load(tiny(), "reference")
