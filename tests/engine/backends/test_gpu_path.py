"""The reference backend as GPUs run it, on the CPU; and with the gpu mark, the default backend on a GPU."""

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from paceline_engine import devices
from paceline_engine.backends.reference import modules
from paceline_engine.backends.reference.backend import ReferenceBackend
from paceline_engine.batch import Batch, Span
from paceline_engine.loading.checkpoint import Checkpoint
from paceline_engine.loading.weights import read_model
from paceline_engine.models.projections import quantize_on_load
from paceline_engine.parallel.config import SINGLE_RANK
from paceline_engine.parallel.group import Group
from paceline_engine.parallel.sharding import cut
from paceline_engine.runner import Runner
from paceline_engine.tree import ROOT
from tests.engine.ranks import parallel
from tests.engine.running import (
    assert_close,
    assert_same_bits,
    cache_tensors,
    load,
    random_tokens,
    reference_logits,
    small_settings,
)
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


class Calls(TorchFunctionMode):
    """On the CPU, `.cpu()`, `.numpy()` and `.tolist()` dispatch no operation, so only this mode sees them."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_function__(self, function, types, arguments=(), options=None):
        self.names.append(function.__name__)
        targets = (*arguments[1:], *(options or {}).values()) if function.__name__ == "to" else ()
        self.names += ["cpu" for each in targets if isinstance(each, str) and each == "cpu"]
        return function(*arguments, **(options or {}))


READ_BACKS = {"item", "_local_scalar_dense", "is_nonzero", "nonzero", "masked_select", "equal"}
READ_BACKS |= {"cpu", "numpy", "tolist", "__array__"}


def operations(runner, sequences):
    with Operations() as dispatched, Calls() as called:
        runner.run([Span(random_tokens(3), 0, [page]) for page in range(sequences)])
    return dispatched.names + called.names


@pytest.mark.parametrize("family", ["mistral", "gemma2", "gpt2"])
def test_a_step_reads_no_value_back_and_its_operations_do_not_grow_with_the_batch(tmp_path, family):
    name = save_tiny(tmp_path, **FAMILIES[family])
    runner = load(name, "reference", quantization="int4", kv_cache_dtype="fp8")
    few, many = operations(runner, 2), operations(runner, 40)
    assert few == many
    assert not READ_BACKS & set(many)


class OnOneDevice(TorchDispatchMode):
    """What CUDA demands and the meta device does not: only numbers and copies come from the host."""

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        tensors = [each for each in tree_leaves((arguments, options)) if torch.is_tensor(each) and each.ndim]
        assert len({each.device for each in tensors}) <= 1, operation
        return operation(*arguments, **(options or {}))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_bf16_step_runs_on_a_device_whose_values_cannot_be_read(tmp_path, monkeypatch, family):
    name, settings = (
        save_tiny(tmp_path, **FAMILIES[family], dtype=torch.bfloat16, **aligned(family)),
        small_settings(),
    )
    model, meta = read_model(Checkpoint(name, settings), settings, None), torch.device("meta")
    quantize_on_load(model, "int4")
    cut(model, SINGLE_RANK)
    equal = torch.equal  # the loader compares a tied head with the embedding
    monkeypatch.setattr(torch, "equal", lambda one, other: not one.is_meta and equal(one, other))
    backend = ReferenceBackend(meta, Group(), 1)
    forward, vocabulary = backend.build(model, torch.bfloat16), Checkpoint(name, settings).vocabulary
    pool = backend.new_pool(forward.cache_specs, 4, torch.float8_e4m3fn)
    runner = Runner(forward, pool, vocabulary, model.config.vocab_size, 128, backend)
    pool.move([(1, 2)])
    with OnOneDevice():
        output = runner.run([Span([1, 2, 3], 40, [0, 1], (ROOT, ROOT), 3), Span([4], 0, [2])])
    assert forward(Batch([Span([4], 0, [2])])).dtype == torch.bfloat16
    assert (output.logits.device, output.logits.dtype, len(output.logits)) == (meta, torch.float32, 4)
    assert output.rows == [range(3), range(3, 4)]


def aligned(family):
    """With rows that the grouped product takes, as real experts have."""
    return {"intermediate_size": 96} if "num_local_experts" in FAMILIES[family] else {}


@pytest.fixture
def narrow_activations(monkeypatch):
    """As on a GPU, where activations have the weights' type."""
    monkeypatch.setattr(ReferenceBackend, "activation_dtype", lambda backend, weights: weights)


@pytest.mark.parametrize("family", ["llama3", "gemma2", "gpt2"])
def test_fp16_activations_stay_close_to_transformers(tmp_path, narrow_activations, family):
    name = save_tiny(tmp_path, **FAMILIES[family], dtype=torch.float16)
    runner = load(name, "reference")
    assert_close(run_steps(runner), expected_of_steps(reference_model(name), runner.vocabulary_size), 2e-2)


def test_a_tested_family_is_served_where_its_plain_fp16_attention_overflows(tmp_path, narrow_activations):
    """Qwen2.5's key biases are that large."""
    name = save_tiny(tmp_path, "qwen2", rope_parameters={"rope_type": "default", "rope_theta": 1e12})
    model = reference_model(name)
    attention = model.model.layers[0].self_attn
    for projection in (attention.q_proj, attention.k_proj):
        # In a dimension that hardly rotates. It adds one large number to every score, and softmax removes it.
        projection.weight.data[7::16], projection.bias.data[7::16] = 0, 300
    model.half().save_pretrained(name)
    assert not np.isfinite(reference_logits(model, random_tokens(9))).all()
    runner = load(name, "reference")
    assert_close(run_steps(runner), expected_of_steps(reference_model(name), runner.vocabulary_size), 2e-2)


def test_a_large_matrix_is_decoded_in_parts_with_the_same_result(tmp_path, monkeypatch):
    runner = load(save_tiny(tmp_path, **FAMILIES["mixtral"]), "reference", quantization="int4")
    whole = run_steps(runner)
    monkeypatch.setattr(modules, "_DECODED_AT_ONCE", 7 * 64)
    assert_same_bits(run_steps(runner), whole)


def test_what_a_page_held_before_does_not_matter(tmp_path):
    runner = load(save_tiny(tmp_path), "reference")
    fresh = run_steps(runner)
    for tensor in cache_tensors(runner.pool):
        tensor[:8] = torch.nan
    assert_same_bits(run_steps(runner), fresh)


def test_ranks_take_consecutive_gpus_and_a_process_keeps_to_its_share_of_one(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (500, 1000))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 300)
    device = devices.choose_device("cuda:2", 1, 2)
    assert device == torch.device("cuda:3")
    rooms = (
        devices.memory_budget(device, small_settings(gpu_memory_utilization=u), 2) for u in (0.2, 0.5, 0.9)
    )
    assert [room.free_bytes for room in rooms] == [0, 200, 500]


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_a_gpu_gives_the_logits_of_transformers(tmp_path, family):
    name = save_tiny(tmp_path, **FAMILIES[family])
    runner = load(name, device="cuda")
    assert_close(run_steps(runner), expected_of_steps(reference_model(name), runner.vocabulary_size), 1e-3)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize(("tp_size", "pp_size"), [(2, 1), (1, 2)])
def test_two_gpus_give_the_logits_of_transformers(tmp_path, tp_size, pp_size):
    name = save_tiny(tmp_path, **FAMILIES["mixtral"])
    with parallel(name, tp_size, pp_size, device="cuda", enforce_eager=True) as (runner, _):
        assert_close(
            run_steps(runner), expected_of_steps(reference_model(name), runner.vocabulary_size), 1e-3
        )


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("kind", ["int8", "int4", "fp8", "fp4"])
@pytest.mark.parametrize("family", ["qwen2", "mixtral"])
def test_a_gpu_agrees_with_the_cpu_on_quantised_weights(tmp_path, family, kind):
    name = save_tiny(tmp_path, **FAMILIES[family])
    on_gpu, on_cpu = (load(name, "reference", device=device, quantization=kind) for device in ("cuda", "cpu"))
    assert_close(run_steps(on_gpu), run_steps(on_cpu), 1e-3)
