"""The code that GPUs run. The tests without the gpu mark run it on the CPU."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from paceline_engine import devices
from paceline_engine.parallel.place import ALONE, Place
from paceline_engine.step import Span
from tests.engine.running import assert_close, assert_same_bits, load, random_tokens, small_settings
from tests.engine.steps import expected_of_steps, run_steps
from tests.families import FAMILIES
from tests.tiny import reference_model, save_tiny

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        self.names.append(operation.overloadpacket.__name__)
        return operation(*arguments, **(options or {}))


def operations(runner, sequences):
    with Operations() as seen:
        runner.run([Span(random_tokens(3), 0, [page]) for page in range(sequences)])
    return seen.names


@pytest.mark.parametrize("family", ["mistral", "gemma2", "gpt2"])
def test_a_step_reads_no_value_back_and_its_operations_do_not_grow_with_the_batch(tmp_path, family):
    runner = load(save_tiny(tmp_path, **FAMILIES[family]), "torch", quantization="int4", kv_cache_dtype="fp8")
    few, many = operations(runner, 2), operations(runner, 40)
    assert few == many
    assert not {"item", "_local_scalar_dense", "is_nonzero", "nonzero", "masked_select", "equal"} & set(many)


def test_what_a_page_held_before_does_not_matter(tmp_path):
    runner = load(save_tiny(tmp_path), "torch")
    fresh = run_steps(runner)
    runner.pool.keys[:, :, :8] = runner.pool.values[:, :, :8] = torch.nan
    assert_same_bits(run_steps(runner), fresh)


def test_ranks_take_consecutive_gpus_and_a_process_keeps_to_its_share_of_one(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (500, 1000))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 300)
    device = devices.choose_device("cuda:2", Place(2, 1, 1, 1, 2))
    assert device == torch.device("cuda:3")
    left = [
        devices.memory_left(device, small_settings(gpu_memory_utilization=u), ALONE) for u in (0.2, 0.5, 0.9)
    ]
    assert left == [0, 200, 500]


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_a_gpu_gives_the_logits_of_transformers(tmp_path, family):
    name = save_tiny(tmp_path, **FAMILIES[family])
    runner = load(name, device="cuda")
    assert_close(run_steps(runner), expected_of_steps(reference_model(name), runner.vocabulary_size), 1e-3)


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("kind", ["int8", "int4", "fp8", "fp4"])
@pytest.mark.parametrize("family", ["qwen2", "mixtral"])
def test_a_gpu_agrees_with_the_cpu_on_quantised_weights(tmp_path, family, kind):
    name = save_tiny(tmp_path, **FAMILIES[family])
    on_gpu, on_cpu = (load(name, "torch", device=device, quantization=kind) for device in ("cuda", "cpu"))
    assert_close(run_steps(on_gpu), run_steps(on_cpu), 1e-3)
