"""GGUF models against transformers, which is given the weights that the gguf package decodes."""

import copy

import pytest
import torch

from paceline_engine.loading.gguf.stored import TYPES
from paceline_engine.settings import HeadSettings
from tests.engine.backends.test_fused import assert_same_bits_in_random_steps
from tests.engine.gguf import writing
from tests.engine.gguf.logits import TOKENS, UNROUNDED, all_logits, assert_logits_of, tolerance_of
from tests.engine.gguf.models import MODELS
from tests.engine.loading.editing import refusal
from tests.engine.ranks import parallel
from tests.engine.running import assert_same_bits, load
from tests.heads.conftest import case_of  # noqa: F401
from tests.heads.teacher_forcing import assert_same_logits, exact_head, head_logits
from tests.tiny import byte_tokenizer, reference_model


@pytest.mark.parametrize("family", MODELS)
def test_every_family_gives_the_logits_of_transformers(converted, family):
    made = converted(family)
    for backend in (None, "reference"):
        assert_logits_of(made.model, load(made.path, backend, **UNROUNDED))


@pytest.mark.parametrize("kind", TYPES)
def test_every_type_is_decoded_as_the_gguf_package_does(converted, kind):
    made = converted("llama3", kind)
    for backend in ("fused", "reference"):
        assert_logits_of(made.model, load(made.path, backend, **UNROUNDED))


def test_a_file_of_mixed_types_is_fused_at_its_stored_size_with_the_same_bits_in_any_batch(converted, native):
    made = converted("llama3")
    runner = load(made.path, "fused")
    matrices = (each[0] if isinstance(each, tuple) else each for each in made.tensors.values())
    assert runner.weight_bytes <= 1.05 * sum(each.nbytes for each in matrices)
    assert_same_bits_in_random_steps(native, runner, seeds=1)


@pytest.mark.parametrize("family", ["llama3", "qwen3.5-moe", "gemma4", "gpt-oss"])
def test_the_reference_backend_keeps_the_stored_size(converted, family):
    made = converted(family)
    runner = load(made.path, "reference", **UNROUNDED)
    assert_logits_of(made.model, runner)
    stored = sum((each[0] if isinstance(each, tuple) else each).nbytes for each in made.tensors.values())
    assert runner.weight_bytes <= 1.05 * stored


@pytest.mark.parametrize(
    ("family", "tp_size", "pp_size", "backend"),
    [
        ("llama3", 2, 2, None),
        pytest.param("qwen3.5", 2, 1, None, marks=pytest.mark.slow),
        pytest.param("gemma4", 2, 1, None, marks=pytest.mark.slow),
        pytest.param("gpt-oss", 2, 2, "reference", marks=pytest.mark.slow),
    ],
)
def test_ranks_may_cut_through_blocks(converted, family, tp_size, pp_size, backend):
    made = converted(family)
    with parallel(made.path, tp_size, pp_size, backend, **UNROUNDED) as (runner, _):
        assert_logits_of(made.model, runner)


def test_a_bias_that_the_file_leaves_out_is_zero(converted, edited):
    made = converted("llama2")
    path = edited(tensors={f"blk.{layer}.attn_output.bias": None for layer in (0, 1)}, base=made)
    model = copy.deepcopy(made.model).requires_grad_(False)
    for layer in model.model.layers:
        layer.self_attn.o_proj.bias.zero_()
    assert_logits_of(model, load(path, **UNROUNDED))


def test_a_split_model_is_served_from_any_of_its_parts(converted, edited, tmp_path):
    edited(split_max_tensors=8)
    whole = all_logits(load(converted().path))
    assert_same_bits(all_logits(load(tmp_path / "model-00002-of-00003.gguf")), whole)


def test_overrides_change_the_config(converted):
    made, rope = converted("llama3", "F32"), {"rope_type": "linear", "factor": 2.0}
    config = copy.deepcopy(made.model.config)
    config.rope_parameters = rope | {"rope_theta": config.rope_parameters["rope_theta"]}
    model = type(made.model).from_pretrained(made.folder, config=config)
    assert_logits_of(model, load(made.path, hf_overrides={"rope_scaling": rope}, **UNROUNDED))


def test_overrides_restore_the_sliding_window_of_mistral(converted):
    made, window = converted("mistral", "F32"), {"sliding_window": 8}
    model = type(made.model).from_pretrained(made.folder, **window)
    assert_logits_of(model, load(made.path, hf_overrides={"model_type": "mistral"} | window, **UNROUNDED))


def test_weights_are_quantised_only_if_they_are_floats_and_a_flag_asks(converted):
    floats, blocks = converted("llama3", "F16").path, converted("llama3", "Q8_0").path
    assert load(floats, draft=True).backend.weight_format == "float16"
    assert load(floats, quantization="int8").backend.weight_format == "int8"
    assert load(blocks, draft=True).backend.weight_format == "GGUF Q8_0"
    assert "--quantization int4 was given, but it is quantised to Q8_0" in refusal(
        blocks, quantization="int4"
    )
    assert "it is not a GGUF file" in refusal(converted().folder, quantization="gguf")


def test_the_memory_estimate_is_the_stored_size(converted, monkeypatch):
    path, options = converted().path, {"kv_cache_memory_bytes": 1 << 17, "max_model_len": 32}
    needed = load(path, "reference").weight_bytes
    monkeypatch.setattr("paceline_engine.host_limits.free_memory", lambda: int(0.97 * needed))
    assert "try a smaller GGUF file, or -tp" in refusal(path, "reference", **options)
    monkeypatch.setattr("paceline_engine.host_limits.free_memory", lambda: int(1.03 * needed))
    load(path, "reference", **options)


@pytest.mark.parametrize("family", ["qwen3.5", pytest.param("qwen3.5-moe", marks=pytest.mark.slow)])
def test_an_mtp_head_in_the_file_guesses_as_it_does_from_safetensors(converted, edited, tmp_path, family):
    made, torch_head = converted(family), {}
    config, architecture = made.model.config, made.metadata["general.architecture"]
    parts = {"fc": "eh_proj", "pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm"}
    shapes = {"fc": (256, 512), "pre_fc_norm_embedding": (256,), "pre_fc_norm_hidden": (256,), "norm": (256,)}
    named = [(f"{own}.weight", f"{parts.get(own, 'shared_head.norm')}.weight", shapes[own]) for own in shapes]
    named += [
        (f"layers.0.{own}", own, each.shape) for own, each in made.model.model.layers[1].state_dict().items()
    ]
    torch.manual_seed(0)
    tensors = {}
    for own, in_layer, shape in named:
        torch_head[f"mtp.{own}"] = weight = 0.06 * torch.randn(shape)
        tensors |= writing.converted(config, f"model.layers.2.{in_layer}", weight, lambda name: "Q8_0")
    counts = {f"{architecture}.block_count": 3, f"{architecture}.nextn_predict_layers": 1}
    path = edited(counts, tensors, base=made)
    made.model.save_pretrained(folder := tmp_path / "plain", state_dict=made.model.state_dict() | torch_head)
    byte_tokenizer().save_pretrained(folder)

    def guesses(name, **options):
        runner = load(name, head=HeadSettings(mtp="on", quantization="none"), **UNROUNDED | options)
        return head_logits(runner, TOKENS, [5, 20])

    assert_same_logits(guesses(path), guesses(folder, hf_overrides={"mtp_num_hidden_layers": 1}))
    assert load(path, head=HeadSettings()).head is not None


@pytest.mark.parametrize("name", ["eagle3-speculators", pytest.param("dflash", marks=pytest.mark.slow)])
def test_a_trained_head_reads_a_gguf_target(case_of, tmp_path, name):  # noqa: F811
    case, tokenizer = case_of(name), byte_tokenizer()
    model = reference_model(case.target)
    metadata = writing.model_metadata(model) | writing.tokenizer_metadata(tokenizer, model.config.vocab_size)
    path = writing.write_gguf(
        tmp_path / "target.gguf", metadata, writing.model_tensors(model, lambda name: "Q8_0")
    )
    model.save_pretrained(folder := tmp_path / "decoded")
    tokenizer.save_pretrained(folder)
    for backend in (None, "reference"):
        runners = [load(each, backend, head=exact_head(case), **UNROUNDED) for each in (path, folder)]
        logits = (head_logits(runner, TOKENS, [5, 20]) for runner in runners)
        assert_same_logits(*logits, tolerance=tolerance_of(runners[0], model.config.model_type))
