"""The real step at the shapes of real models: its launches, its bytes, and that its kernels compile."""

from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pytest
import torch

from benchmarks.gpu import counts
from benchmarks.gpu.batches import GREEDY, full_step, prefill, tree
from benchmarks.gpu.launches import launches_of
from benchmarks.gpu.meta import unchecked_runner
from benchmarks.gpu.random_models import fill_cache
from benchmarks.gpu.shapes import LLAMA_1B, LLAMA_8B, MIXTRAL, QWEN_14B
from benchmarks.gpu.traffic import TrafficMeter
from paceline_engine.backends.cuda import graphs
from tests.engine.cuda.compiling import check_compiles

pytestmark = pytest.mark.triton

_KERNELS = {"_add_and_norm", "_write_cache", "_attend", "_merge", "_silu_and_multiply", "_product"}


@pytest.fixture(autouse=True)
def _few_buckets(monkeypatch):
    """Each bucket is a pass over the model when it loads. These are the ones that the batches here use."""
    monkeypatch.setattr(graphs, "_BUCKETS", (1, 16, 256, 512))


def test_the_8b_step_has_at_most_15_launches_a_layer_whatever_the_batch():
    steps = counts.launches_by_batch(LLAMA_8B).values()
    assert len({len(launches) for launches in steps}) == 1
    for launches in steps:
        names, cublas = [each.name for each in launches], sum(each.cublas for each in launches)
        assert (names.count("_attend"), cublas) == (LLAMA_8B.layers, 4 * LLAMA_8B.layers)
        assert len(launches) + cublas <= 15 * LLAMA_8B.layers  # even if cuBLAS adds a reduction to each call


def test_torch_operations_count_as_launches_unless_they_only_view_or_allocate():
    x = torch.empty(4, 8, device="meta")
    with torch.inference_mode():
        launches = launches_of(
            lambda: (x.new_empty(3), torch.nn.functional.linear(x.float(), x).T.cos_().cpu())
        )
    assert [each.name for each in launches] == ["mm", "cos_", "download"]


@pytest.mark.parametrize("context", counts.CONTEXTS)
def test_the_14b_fp4_step_is_handed_at_most_a_fifth_more_than_its_weights_and_kv(context):
    for size in counts.argument_bytes(QWEN_14B, context).values():
        assert 1 <= size / QWEN_14B.step_bytes(context) <= 1.2


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")
def test_kernels_touch_no_more_than_they_are_handed_and_read_each_weight_and_key_once():
    shape, context = replace(QWEN_14B, layers=1, hidden=640, heads=5, kv_heads=1, mlp=1024), 1024
    shape = replace(shape, vocabulary=256, tokens=None)
    meter, runner = TrafficMeter(), unchecked_runner(shape, 33, torch.device("cpu"))
    fill_cache(runner)
    found = meter.measure(partial(full_step, runner, [tree(1, context)], GREEDY))
    for each in found:
        assert 0 < each.distinct <= each.argument_bytes + 512, each.name  # small tensors fill whole sectors
    assert 1 <= sum(each.requested for each in found) / shape.step_bytes(context) <= 1.2


@pytest.mark.parametrize("shape", [LLAMA_8B, LLAMA_1B, QWEN_14B, MIXTRAL], ids=lambda shape: shape.name)
def test_the_benchmark_charges_for_the_weights_that_the_backend_holds(shape):
    shape = replace(shape, layers=2)
    assert unchecked_runner(shape, 1).weight_bytes == pytest.approx(shape.weight_bytes, rel=1e-3)


def steps_of_8b_and_14b():
    """Every layer has the same kernels."""
    for shape in LLAMA_8B, QWEN_14B:
        with patch.object(graphs, "_BUCKETS", (1, 512)):
            runner = unchecked_runner(replace(shape, layers=1), pages=64)
        for span in tree(1, 1024), prefill(512, 1024):
            runner.run([span])


def test_whole_steps_of_the_8b_and_the_14b_fp4_compile_without_spills():
    assert check_compiles(steps_of_8b_and_14b) == _KERNELS
