"""Which head a verifier loads, which it refuses, and that loading one leaves the target as it is."""

import json
import math
import shutil
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from paceline_engine.backends.cpu.backend import CpuBackend
from paceline_engine.batch import Span
from paceline_engine.cache.allocator import CacheAllocator
from paceline_engine.loading import loader
from paceline_engine.loading.checkpoint import Checkpoint
from paceline_engine.settings import HeadSettings
from paceline_engine.tree import ROOT
from paceline_verifier.fingerprint import fingerprint
from tests.engine.hybrids.test_quantised_families import in_fp8
from tests.engine.loading.editing import edit_config, edit_tensors, refusal
from tests.engine.running import EXACT, assert_same_bits, load, run, small_settings
from tests.heads.cases import POSITIONS, TOKENS
from tests.heads.teacher_forcing import assert_same_logits, exact_head, head_logits

slow = pytest.mark.slow
EAGLE, SPECULATORS, DFLASH = "eagle3-specforge", "eagle3-speculators", "dflash"
ASSISTANT, QWEN, DEEPSEEK = "gemma4-assistant-centroids", "mtp-qwen3.5", "mtp-deepseek-v3"
FP8 = {"quant_method": "fp8", "weight_block_size": [16, 16]}
SMALL = {"max_num_seqs": 8, "max_model_len": 64}


@pytest.fixture
def changed(tmp_path_factory):
    """`changed(folder, *changes)` is a copy, to which each of these functions has been applied."""

    def copy(folder, *changes):
        folder = shutil.copytree(folder, tmp_path_factory.mktemp("changed") / "model")
        for change in changes:
            change(folder)
        return str(folder)

    return copy


def config(**fields):
    return lambda folder: edit_config(folder, **fields)


def nested(key, **fields):
    def change(folder):
        edit_config(folder, **{key: json.loads((folder / "config.json").read_bytes())[key] | fields})

    return change


def tensors(change):
    return lambda folder: edit_tensors(folder, change)


def without(prefix):
    return tensors(lambda own: {name: each for name, each in own.items() if not name.startswith(prefix)})


def tensor(name, change):
    return tensors(lambda own: own | {name: change(own[name])})


def fp8(*names, dequantised=False):
    """Quantises these matrices as `in_fp8` does a layer's."""

    def change(own):
        for name in names:
            made = in_fp8({"layers.0.q_proj.weight": own[f"{name}.weight"]}, dequantised=dequantised)
            own |= {key.replace("layers.0.q_proj", name): each for key, each in made.items()}
        return own

    return tensors(change)


def refused_unread(target, **settings):
    with patch.object(loader, "read_model", side_effect=AssertionError("the target's weights were read")):
        return refusal(target, head=HeadSettings(**settings))


@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        (EAGLE, [config(hidden_size=64)], "a hidden size of 64, and this one has 32"),
        (EAGLE, [config(vocab_size=300)], "a vocabulary of 300, and this one has 293"),
        (EAGLE, [config(eagle_config={"eagle_aux_hidden_state_layer_ids": [1, 2, 8]})], "has 8 layers"),
        (EAGLE, [without("norm.")], "its files lack norm.weight"),
        (EAGLE, [without("lm_head.")], "its files lack lm_head.weight"),
        (EAGLE, [without("d2t")], "its files lack d2t"),
        (EAGLE, [tensor("fc.weight", lambda each: each[:, :64])], "fc.weight has shape [32, 64]"),
        (EAGLE, [tensor("d2t", lambda each: each + 293)], "d2t names tokens that the target's vocabulary"),
        (EAGLE, [tensor("d2t", lambda each: each - 293)], "d2t names tokens that the target's vocabulary"),
        (EAGLE, [fp8("fc")], "fc.weight is quantised, in a format that its config does not describe"),
        (SPECULATORS, [fp8("embed_tokens")], "embed_tokens.weight is quantised, in a format that its"),
        (
            EAGLE,
            [fp8("fc"), config(quantization_config=FP8), tensor("fc.weight", lambda each: each[:16])],
            "fc.weight has shape [16, 96]",
        ),
        (EAGLE, [lambda folder: (folder / "model.safetensors").write_bytes(b"cut")], "model.safetensors"),
        (SPECULATORS, [config(speculators_model_type="medusa")], "its method is medusa, and the supported"),
        (SPECULATORS, [nested("transformer_layer_config", num_hidden_layers=2)], "it has 2 layers"),
        (SPECULATORS, [config(eagle_aux_hidden_state_layer_ids=[1, 3])], "fc.weight has shape [32, 96]"),
        (DFLASH, [config(hidden_size=64)], "a hidden size of 64, and this one has 32"),
        (DFLASH, [config(num_target_layers=36)], "a layer count of 36, and this one has 8"),
        (DFLASH, [nested("dflash_config", target_layer_ids=[0, 3, 9])], "layers [1, 4, 10]"),
        (DFLASH, [nested("dflash_config", mask_token_id=293)], "its mask_token_id of 293"),
        (DFLASH, [config(dflash_config={"target_layer_ids": [0, 3, 6]})], "missing name 'mask_token_id'"),
        (DFLASH, [config(block_size=1)], "its block_size of 1"),
        (DFLASH, [nested("dflash_config", projector_type="mlp")], "it sets projector_type"),
        (ASSISTANT, [config(backbone_hidden_size=96)], "a hidden size of 96, and this one has 64"),
        (ASSISTANT, [nested("text_config", num_key_value_heads=1)], "KV heads and sizes of (1, 16)"),
        (ASSISTANT, [tensor("masked_embedding.token_ordering", lambda each: each + 1)], "names tokens"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_head_that_does_not_fit_is_refused_before_the_target_is_read(
    case_of, changed, name, changes, reason
):
    case = case_of(name)
    head = changed(case.head, *changes)
    message = refused_unread(case.target, checkpoint=head)
    assert message.startswith(f"cannot use the draft head {head} with {case.target}: ")
    assert reason in message


def test_a_head_of_the_wrong_kind_is_refused_before_the_target_is_read(case_of, tiny):
    target, eagle, assistant = case_of(EAGLE).target, str(case_of(EAGLE).head), str(case_of(ASSISTANT).head)
    assert "for Gemma 4, and the target is a qwen3" in refused_unread(target, checkpoint=assistant)
    assert "a draft model runs on a proposer" in refused_unread(target, checkpoint=tiny())
    assert "its method is eagle3, and" in refused_unread(target, checkpoint=eagle, method="dflash")
    assert "a target of a listed family" in refused_unread(tiny("olmo"), checkpoint=eagle)
    assert "its config names no MTP layer" in refused_unread(target, mtp="on")


def test_a_targets_own_head_is_loaded_unless_it_is_off(case_of):
    target = case_of(QWEN).target
    assert load(target, head=HeadSettings()).head.name == "mtp"
    runner = load(target, head=HeadSettings(mtp="off"))
    assert (runner.head, list(runner.backend.taps)) == (None, [])


@pytest.mark.parametrize(
    ("name", "changes", "reason", "warns"),
    [
        (QWEN, [without("mtp.")], "its files lack mtp.", False),
        (QWEN, [without("mtp.fc.")], "its files lack mtp.fc.weight", True),
        (QWEN, [tensor("mtp.norm.weight", lambda each: each[1:])], "mtp.norm.weight has shape [63]", True),
        pytest.param(DEEPSEEK, [without("model.layers.2.")], "lack model.layers.2.", False, marks=slow),
        pytest.param(DEEPSEEK, [without("model.layers.2.mlp.experts.3.")], "experts.3.", True, marks=slow),
        (
            DEEPSEEK,
            [
                tensors(lambda own: in_fp8(own, dequantised=False)),
                config(quantization_config=FP8),
                tensor("model.layers.2.self_attn.o_proj.weight_scale_inv", lambda each: each * math.nan),
            ],
            "holds values that are not finite",
            True,
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_missing_or_damaged_mtp_head_is_left_out_unless_it_was_asked_for(
    case_of, changed, caplog, name, changes, reason, warns
):
    target = changed(case_of(name).target, *changes)
    runner = load(target, head=HeadSettings())
    assert runner.head is None
    warnings = [each for each in caplog.messages if each.endswith("serving without it, as with --no-mtp")]
    assert [reason in each for each in warnings] == [True] * warns
    assert_same_bits(target_logits(runner), target_logits(load(target)))

    with patch.object(CpuBackend, "build", side_effect=AssertionError("the target's weights were packed")):
        assert reason in refusal(target, head=HeadSettings(mtp="on"))


def test_an_mtp_head_is_named_when_memory_is_short(case_of, caplog):
    target = case_of(QWEN).target
    assert "--no-mtp" in refusal(target, head=HeadSettings(), kv_cache_memory_bytes=1)
    assert "--no-mtp" not in refusal(target, head=HeadSettings(mtp="off"), kv_cache_memory_bytes=1)

    def with_no_room(*arguments, load_head=loader.load_head):
        return load_head(*arguments[:-1], 1000)

    with patch.object(loader, "load_head", with_no_room):
        assert load(target, head=HeadSettings()).head is None
    assert "its weights need at least" in caplog.text


def test_a_tensor_that_is_not_used_gets_one_warning(case_of, changed, caplog):
    case = case_of(DFLASH)
    head = changed(case.head, tensors(lambda own: own | {"fc.bias": own["norm.weight"].clone()}))
    load(case.target, head=HeadSettings(checkpoint=head), **SMALL)
    assert caplog.text.count("has tensors that are not used (fc.bias)") == 1


def test_an_eagle_heads_layer_may_have_either_name(case_of, changed):
    case = case_of(EAGLE)
    renamed = tensors(lambda own: {name.replace("midlayer", "layers.0"): each for name, each in own.items()})
    head = HeadSettings(checkpoint=changed(case.head, renamed), quantization="none")
    runner = load(case.target, head=head, **SMALL)
    assert_same_logits(head_logits(runner, case.tokens, POSITIONS), case.logits[:, POSITIONS])


def test_an_eagle_head_without_an_output_matrix_uses_the_targets(case_of, changed):
    case = case_of("eagle3-speculators-norm-before-fc")
    theirs = load_file(case.target / "model.safetensors")["lm_head.weight"]
    heads = (
        changed(case.head, without("lm_head.")),
        changed(case.head, tensor("lm_head.weight", lambda _: theirs)),
    )
    runners = [
        load(case.target, head=HeadSettings(checkpoint=each, quantization="none"), **SMALL) for each in heads
    ]
    assert_same_logits(*(head_logits(each, TOKENS, POSITIONS) for each in runners))


@pytest.mark.parametrize("backend", [None, "reference"])
@pytest.mark.parametrize(
    ("name", "change", "normalised"),
    [
        (SPECULATORS, config(eagle_aux_hidden_state_layer_ids=[0, 4, 8]), False),
        (DFLASH, nested("dflash_config", target_layer_ids=[0, 3, 7]), True),
    ],
    ids=["eagle3", "dflash"],
)
def test_the_last_layers_output_is_read_on_the_side_of_the_norm_that_training_used(
    case_of, changed, name, change, normalised, backend
):
    case = case_of(name)
    model, seen = AutoModelForCausalLM.from_pretrained(case.target, dtype=torch.float32), []
    model.model.norm.register_forward_hook(lambda _, inputs, output: seen.extend([inputs[0], output]))
    model(torch.tensor([TOKENS]))

    head = HeadSettings(checkpoint=changed(case.head, change))
    runner = load(case.target, backend, head=head, kv_cache_dtype="float32", **SMALL)
    runner.run([Span(TOKENS, 0, range(4))])
    assert_same_logits(runner.tapped()[:, -runner.hidden_size :], seen[normalised][0].detach())


def test_a_speculators_dflash_head_slides_without_use_sliding_window(case_of, changed):
    def drop_the_option(folder):
        fields = json.loads((folder / "config.json").read_bytes())["transformer_layer_config"]
        del fields["use_sliding_window"]
        edit_config(folder, transformer_layer_config=fields)

    def logits(*changes):
        head = replace(exact_head(case), checkpoint=changed(case.head, *changes))
        return head_logits(load(case.target, head=head, **SMALL), case.tokens, POSITIONS)

    case, types = case_of("dflash-speculators"), ["sliding_attention", "full_attention"]
    sliding = nested("transformer_layer_config", layer_types=types, sliding_window=8, use_sliding_window=True)
    expected = logits(sliding)
    assert not torch.equal(expected, logits())
    assert torch.equal(logits(sliding, drop_the_option), expected)


def target_logits(runner):
    """Of a tree, beside a span that needs none."""
    allocator, spans = CacheAllocator(runner.pool, share_prefixes=False), []
    for parents, outputs in ((), 0), ((ROOT, ROOT, 1), 4):
        trunk = len(TOKENS) - len(parents)
        table = allocator.table("", trunk)
        assert table.reserve(len(TOKENS))
        state = table.plan_step(0, trunk, len(parents))
        spans.append(Span(TOKENS, 0, table.pages, parents, outputs, state, table.sliding_pages))
    return run(runner, spans)[1]


@pytest.mark.parametrize(
    "name", [QWEN, EAGLE, *(pytest.param(each, marks=slow) for each in (SPECULATORS, DFLASH, ASSISTANT))]
)
@pytest.mark.parametrize("quantization", ["none", pytest.param("int4", marks=slow)])
def test_a_head_changes_neither_the_targets_bits_nor_its_fingerprint(case_of, name, quantization):
    case, settings = case_of(name), small_settings(quantization=quantization)
    head = HeadSettings(checkpoint=case.head and str(case.head))
    alone, with_head = (
        load(case.target, "fused", head=each, quantization=quantization) for each in (None, head)
    )
    assert with_head.backend.taps
    assert_same_bits(target_logits(with_head), target_logits(alone))
    checkpoint = Checkpoint(str(case.target), settings)
    assert fingerprint(checkpoint, settings, with_head.backend) == fingerprint(
        checkpoint, settings, alone.backend
    )


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs /proc")
@pytest.mark.parametrize(
    ("name", "backend"),
    [
        *((name, None) for name in (QWEN, DEEPSEEK, SPECULATORS, ASSISTANT)),
        *(pytest.param(name, "reference", marks=slow) for name in (DEEPSEEK, SPECULATORS, DFLASH, ASSISTANT)),
    ],
)
def test_no_file_stays_mapped(case_of, changed, name, backend):
    case = case_of(name)
    target, head = changed(case.target), case.head and changed(case.head)
    runner = load(target, backend, head=HeadSettings(checkpoint=head, quantization="none"))
    maps = Path("/proc/self/maps").read_text()
    assert runner.head
    assert [each for each in (target, head) if each and each in maps] == []


@pytest.mark.parametrize(
    ("name", "prefix", "stored", "backend"),
    [
        (DEEPSEEK, "model.layers.2.", "fp8", None),
        (QWEN, "mtp.", "bf16", None),
        pytest.param(QWEN, "mtp.", "fp8", None, marks=slow),
        pytest.param("mtp-qwen3.5-moe", "mtp.", "fp8", None, marks=slow),
        pytest.param(DEEPSEEK, "model.layers.2.", "bf16", None, marks=slow),
        pytest.param(DEEPSEEK, "model.layers.2.", "fp8", "reference", marks=slow),
        pytest.param(QWEN, "mtp.", "bf16", "reference", marks=slow),
    ],
)
def test_the_mtp_head_of_an_fp8_checkpoint_has_the_logits_of_its_dequantised_weights(
    case_of, changed, name, prefix, stored, backend
):
    def quantised(dequantised):
        def change(own):
            kept = {key: each.bfloat16() for key, each in own.items() if key.startswith(prefix)}
            kept = {key: each.float() if dequantised else each for key, each in kept.items()}
            kept = kept if stored == "bf16" else {}
            return in_fp8({key: own[key] for key in own.keys() - kept}, dequantised=dequantised) | kept

        return tensors(change)

    case = case_of(name)
    targets = (
        changed(case.target, quantised(False), config(quantization_config=FP8)),
        changed(case.target, quantised(True)),
    )
    runners = [load(each, backend, head=exact_head(case), **EXACT, **SMALL) for each in targets]
    assert_same_logits(*(head_logits(each, TOKENS, POSITIONS) for each in runners))


def test_a_heads_quantised_router_and_embedding_are_read_with_their_scales(case_of, changed):
    case, names = case_of(DEEPSEEK), ["model.layers.2.mlp.gate", "model.layers.0.self_attn.o_proj"]
    targets = (
        changed(case.target, fp8(*names), config(quantization_config=FP8)),
        changed(case.target, fp8(*names, dequantised=True)),
    )
    runners = [load(each, head=exact_head(case), kv_cache_dtype="float32", **SMALL) for each in targets]
    assert_same_logits(*(head_logits(each, TOKENS, POSITIONS) for each in runners))

    case, names = case_of(SPECULATORS), ["embed_tokens", "fc", "lm_head"]
    heads = (
        changed(case.head, fp8(*names), config(quantization_config=FP8)),
        changed(case.head, fp8(*names, dequantised=True)),
    )
    runners = [
        load(case.target, head=HeadSettings(checkpoint=each, quantization="none"), **SMALL) for each in heads
    ]
    assert_same_logits(*(head_logits(each, TOKENS, POSITIONS) for each in runners))


@slow
@pytest.mark.parametrize("backend", [None, "reference"])
@pytest.mark.parametrize("name", [SPECULATORS, DFLASH])
@pytest.mark.parametrize("narrow", ["head", "target"])
def test_a_head_may_have_another_type_than_its_target(case_of, changed, name, narrow, backend):
    """These cases' weights are exact in bf16."""
    case = case_of(name)
    in_bf16 = tensors(
        lambda own: {key: each.bfloat16() if each.is_floating_point() else each for key, each in own.items()}
    )
    folders = {"head": case.head, "target": case.target}
    folders[narrow] = changed(folders[narrow], in_bf16)
    head = HeadSettings(checkpoint=str(folders["head"]), quantization="none")
    runner = load(folders["target"], backend, head=head, **EXACT, **SMALL)
    assert_same_logits(head_logits(runner, TOKENS, POSITIONS), case.logits[:, POSITIONS])
