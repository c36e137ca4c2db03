"""Draft heads on the CUDA backend, captured and replayed, against their reference implementations."""

import json
import logging
import weakref
from dataclasses import replace

import pytest
import torch

from paceline_engine import devices
from paceline_engine.backends.cuda import backend, graphs, self_check
from paceline_engine.backends.cuda.forward import CudaForward
from paceline_engine.backends.cuda.head import CudaHeadForward
from paceline_engine.backends.cuda.sampling import DeviceSampler
from paceline_engine.batch import Span, StepOutput
from paceline_engine.errors import ModelError
from paceline_engine.head_runner import HeadRunner
from paceline_engine.loading import loader
from paceline_engine.loading.heads import rehearsal
from paceline_engine.models.heads import outputs
from paceline_engine.models.heads.mtp import Mtp
from paceline_engine.settings import HeadSettings
from tests.engine.loading.editing import edit_config
from tests.engine.ranks import parallel
from tests.engine.running import load
from tests.heads.cases import build
from tests.heads.teacher_forcing import assert_same_logits, exact_head, head_logits
from tests.stack import harness

pytestmark = pytest.mark.triton


@pytest.fixture
def settings(on_cuda, monkeypatch):
    """Without the target's self-check, which would take the interpreter longer than the test does."""
    monkeypatch.setattr(self_check, "row_errors", lambda *arguments: {})
    monkeypatch.setattr(self_check, "check_sampler", lambda *arguments: None)
    if not torch.cuda.is_available():  # the interpreter has nothing to compile
        monkeypatch.setattr(CudaForward, "run_padding", lambda *arguments: None)
        monkeypatch.setattr(DeviceSampler, "warm_up", lambda *arguments: None)
    return on_cuda | {"max_model_len": 64, "max_num_seqs": 2}


@pytest.fixture
def unrehearsed(settings, monkeypatch):
    monkeypatch.setattr(loader, "rehearse_head", lambda *arguments: 0)
    return settings


def only_replaying(runner, monkeypatch):
    """Neither the target's layers nor the head's can run in Python after this."""
    for forward in runner._forward, runner.head._forward:
        monkeypatch.setattr(forward._model, "layers", None)
    return runner


@pytest.mark.parametrize(
    ("name", "layers", "positions"),
    [
        ("mtp-qwen3.5-moe", "unfused", [5]),
        ("mtp-deepseek-v3", "unfused", [5, 32]),  # latent attention, experts, and the end of a page
        ("eagle3-speculators", "fused", [0, 5]),
        ("dflash-sliding", "fused", [0, 5]),  # two blocks of 7 rows, in a bucket with room for three
        ("gemma4-assistant-centroids", "unfused", [0, 5]),
    ],
)
def test_a_head_replays_to_its_references_logits(tmp_path, unrehearsed, monkeypatch, name, layers, positions):
    monkeypatch.setattr(graphs, "_BUCKETS", (2, 8, 24))
    case = build(name, tmp_path)
    runner = load(case.target, head=exact_head(case), **unrehearsed | {"max_num_batched_tokens": 24})
    assert runner.backend.description.startswith(layers)

    logits = head_logits(only_replaying(runner, monkeypatch), case.tokens, positions)

    assert_same_logits(logits, case.logits[:, positions])


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("mtp-qwen3.5-moe", "bfloat16"),
        ("eagle3-specforge", "bfloat16"),
        ("dflash", "float16"),
        ("gemma4-assistant", "bfloat16"),
    ],
)
def test_in_16_bits_with_an_int8_output_logits_stay_close_and_in_fp32(
    tmp_path, unrehearsed, monkeypatch, name, dtype
):
    monkeypatch.setattr(outputs, "PART_ROWS", 128)
    case = build(name, tmp_path)
    runner = load(
        case.target, head=replace(exact_head(case), quantization="auto"), dtype=dtype, **unrehearsed
    )
    matrices = [each.matrix for each in runner.head.modules.output.modules() if hasattr(each, "out_dtype")]
    assert [each.kind for each in matrices] == ["int8"] * (1 if "eagle3" in name else 2)

    logits = head_logits(only_replaying(runner, monkeypatch), case.tokens, [5])

    expected = case.logits[:, [5], : logits.shape[-1]]
    finite = expected.isfinite()
    assert torch.equal(logits.isfinite(), finite)
    assert (logits - expected)[finite].std() < 0.1 * expected[finite].std()
    assert (logits != logits.to(getattr(torch, dtype)))[finite].float().mean() > 0.9


@pytest.mark.parametrize("layers", ["fused", "unfused"])
def test_an_int8_head_that_taps_both_ends_of_the_target_agrees_with_the_reference_backend(
    tmp_path, unrehearsed, monkeypatch, layers
):
    monkeypatch.setattr(backend, "can_fuse", lambda decoder: layers == "fused")
    case = build("eagle3-speculators", tmp_path)
    edit_config(case.head, eagle_aux_hidden_state_layer_ids=[8, 0, 7])  # 8 is the final norm's input
    head = replace(exact_head(case), quantization="int8")
    runner, reference = load(case.target, head=head, **unrehearsed), load(case.target, "reference", head=head)
    assert runner.backend.description.startswith(layers)

    assert_same_logits(*(head_logits(each, case.tokens, [5]) for each in (runner, reference)))


def test_taps_and_a_heads_outputs_outlast_later_replays(tmp_path, unrehearsed):
    case = build("mtp-glm4-moe", tmp_path)
    runner = load(case.target, head=exact_head(case), **unrehearsed)

    def step(tokens):
        runner.run([Span(tokens, 0, [0])])
        (taps,) = runner._forward.tapped
        return taps, *runner.head.run([Span(tokens, 0, [0])], taps)

    first = step([1, 2])
    copies = [each.clone() for each in first]
    step([3, 4])
    assert all(map(torch.equal, first, copies))


def test_a_head_gets_the_taps_of_each_pipeline_stage(tmp_path, unrehearsed):
    if 0 < torch.cuda.device_count() < 3:
        pytest.skip("needs a GPU for each rank")
    case = build("dflash", tmp_path)
    options = unrehearsed | {"head": exact_head(case), "enforce_eager": torch.cuda.is_available()}

    with parallel(str(case.target), 1, 3, **options) as (runner, shares):
        logits = head_logits(runner, case.tokens, [5])

    assert [share.forward.tap_count for _, share in sorted(shares.items())] == [1, 1, 1]
    assert_same_logits(logits, case.logits[:, [5]])


async def test_answers_drafted_by_a_head_are_those_of_the_cpu(tmp_path, settings, monkeypatch, caplog):
    """The head's vocabulary is cut down to its first part."""
    monkeypatch.setattr(outputs, "PART_ROWS", 128)
    target, prompt = str(build("mtp-glm4-moe", tmp_path).target), list(range(40, 70))
    requests = [
        {"temperature": 0.9, "top_p": 0.9, "seed": 3, "presence_penalty": 0.5, "max_tokens": 4},
        {"structured_output": {"json_schema": json.dumps({"enum": ["one", "ten"]})}, "max_tokens": 3},
    ]
    async with harness.serve(target, head=HeadSettings(mtp="off")) as cpu:
        expected = [await cpu.generate(prompt, **options) for options in requests]

    engine = harness.engine(**settings)
    async with harness.fixed_drafting(target, engine=engine, num_speculative_tokens=2) as stack:
        monkeypatch.setattr(StepOutput, "host_logits", None)
        answers = [await stack.generate(prompt, **options) for options in requests]
        assert stack.verifier.service.api.loaded.loop.runner.backend.name == "cuda"

    assert [each.output for each in answers] == [each.output for each in expected]
    assert all(each.speculation.drafted_tokens for each in answers)
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]


def reads_a_value_back(patch):
    forward = Mtp.forward
    patch.setattr(Mtp, "forward", lambda head, x, *rest: forward(head, x + 0 * x[0, 0].item(), *rest))


def fails_with_the_real_pool(patch):
    def attach(forward, pool, original=CudaHeadForward.attach):
        if pool.pages > 3:
            raise RuntimeError("the capture was invalidated")
        original(forward, pool)

    patch.setattr(CudaHeadForward, "attach", attach)


@pytest.mark.parametrize("fault", [reads_a_value_back, fails_with_the_real_pool])
def test_an_optional_head_that_cannot_be_captured_is_left_out(tmp_path, settings, monkeypatch, caplog, fault):
    fault(monkeypatch)
    runner = load(build("mtp-glm4-moe", tmp_path).target, head=HeadSettings(), **settings)

    assert runner.head is None
    assert "serving without it" in caplog.text
    assert runner.run([Span([1], 0, [0])]).logits.isfinite().all()


def test_a_head_that_fails_half_way_through_loading_gives_its_memory_back(tmp_path, settings, monkeypatch):
    matrices = []

    def linear(self, projection, original=backend.CudaBackend.linear):
        if len(matrices) == 3:
            raise torch.OutOfMemoryError("a planted fault")
        module = original(self, projection)
        matrices.append(weakref.ref(module.matrix))
        return module

    def load_head(*arguments, original=loader.load_head):
        monkeypatch.setattr(backend.CudaBackend, "linear", linear)
        return original(*arguments)

    monkeypatch.setattr(loader, "load_head", load_head)
    runner = load(build("mtp-glm4-moe", tmp_path).target, head=HeadSettings(), **settings)

    assert runner.head is None
    assert [each() is None for each in matrices] == [True] * 3


def test_a_required_head_that_cannot_be_captured_is_refused(tmp_path, settings, monkeypatch):
    reads_a_value_back(monkeypatch)
    with pytest.raises(ModelError, match="cannot use the MTP head"):
        load(build("mtp-glm4-moe", tmp_path).target, head=HeadSettings(mtp="on"), **settings)


def test_a_heads_graphs_and_steps_come_out_of_the_kv_budget(tmp_path, settings, monkeypatch):
    events = []

    def budget(device, settings, ranks, working_bytes=None):
        events.append(working_bytes)
        return devices.memory_budget(device, settings, ranks)

    def attach(*arguments, original=HeadRunner.attach):
        events.append("captured")
        original(*arguments)

    monkeypatch.setattr(loader, "memory_budget", budget)
    monkeypatch.setattr(HeadRunner, "attach", attach)
    monkeypatch.setattr(rehearsal.PeakMemory, "growth", lambda memory: 1 << 30)
    load(build("mtp-glm4-moe", tmp_path).target, head=HeadSettings(), **settings)

    _, before_the_head, before, working_bytes, after = events
    assert before_the_head >> 30 == 1  # the target's
    assert before == after == "captured"
    assert working_bytes >> 30 == 2  # the target's and the head's
