"""Single blocks against the transformers modules that they are built from."""

import copy
from importlib import import_module

import pytest
import torch
from torch import nn
from transformers import AutoConfig

from paceline_engine.backends.cpu.modules import LAYOUT
from paceline_engine.backends.cpu.packed_blocks import BlockPacker
from paceline_engine.backends.cpu.packing import Packer
from paceline_engine.batch import Batch, Span
from paceline_engine.cache.pool import KVPool
from paceline_engine.models.block_builders import (
    Unfusable,
    attention_block,
    feed_forward_block,
    one_plus_weight,
    plain_weight,
)
from paceline_engine.models.projections import Experts, insert_placeholders
from tests.engine.running import assert_close

ROWS, WIDTH, EPSILON = 40, 48, 1e-6
SHAPE = {"hidden_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2}
SHAPE |= {"intermediate_size": 40, "moe_intermediate_size": 40, "num_experts_per_tok": 3}
GROUPED = {"n_routed_experts": 12, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}


def random_layer(package, model_type, prefix, kind, *arguments, **options):
    """The code of a family, a config, and a module with the norm before it."""
    config = AutoConfig.for_model(model_type, **SHAPE | options)
    config._attn_implementation = config._experts_implementation = "eager"
    modeling = import_module(f"transformers.models.{package}.modeling_{package}")
    module = getattr(modeling, prefix + kind)(config, *arguments)
    layer = nn.ModuleDict({"norm": getattr(modeling, f"{prefix}RMSNorm")(WIDTH, EPSILON), "module": module})
    torch.manual_seed(0)
    for tensor in layer.requires_grad_(False).eval().state_dict().values():
        tensor.normal_(std=0.2 if tensor.ndim > 1 else 0.5)
    return modeling, config, layer


def with_placeholders(layer):
    insert_placeholders(layer := copy.deepcopy(layer))
    return layer


def result_of(native, block, hidden):
    packed = BlockPacker(Packer(), EPSILON).pack(block)
    packed.attach(KVPool(block.own_caches, 2, torch.float32, torch.device("cpu"), LAYOUT))
    rows = hidden[0].numpy().copy()
    native.run_blocks((packed.handle,), rows, Batch([Span([0] * ROWS, 0, [1, 0])]).native_layout)
    return rows - hidden[0].numpy()


@pytest.mark.parametrize(
    ("names", "rotary_class", "weight_of", "options"),
    [
        (
            ("qwen3_5_moe", "qwen3_5_moe_text", "Qwen3_5Moe"),
            "Qwen3_5MoeTextRotaryEmbedding",
            one_plus_weight,
            {"head_dim": 256, "layer_types": ["full_attention"]},
        ),
        (("gpt_oss", "gpt_oss", "GptOss"), "GptOssRotaryEmbedding", plain_weight, {"head_dim": 16}),
    ],
    ids=["gate-and-partial-rotary", "sinks"],
)
def test_attention_gives_what_its_module_does(native, names, rotary_class, weight_of, options):
    modeling, config, layer = random_layer(*names, "Attention", 0, rms_norm_eps=EPSILON, **options)
    rotary, hidden = getattr(modeling, rotary_class)(config), torch.randn(1, ROWS, WIDTH)
    angles, mask = rotary(hidden, torch.arange(ROWS)[None]), torch.full((ROWS, ROWS), -torch.inf).triu(1)
    expected = layer.module(layer.norm(hidden), position_embeddings=angles, attention_mask=mask)[0][0]
    layer = with_placeholders(layer)
    block = attention_block(layer.module, layer.norm, rotary, weight_of)
    assert_close(result_of(native, block, hidden), expected.numpy())


def separate_experts(original, projections):
    """The placeholder for experts that are stored in a way of their own."""
    experts = Experts.__new__(Experts)
    nn.Module.__init__(experts)
    experts.shell, experts.mlps = original, nn.ModuleList()
    for index in range(original.num_experts):
        experts.mlps.append(mlp := nn.ModuleDict())
        for name, (weight, bias) in projections(original, index).items():
            mlp[name] = nn.Linear(*weight.T.shape, bias=bias is not None)
            mlp[name].load_state_dict({"weight": weight} | ({} if bias is None else {"bias": bias}))
    insert_placeholders(experts.mlps)
    return experts


def gpt_oss_expert(experts, index):
    both, biases = experts.gate_up_proj[index].T, experts.gate_up_proj_bias[index]
    return {
        "gate_proj": (both[::2], biases[::2]),
        "up_proj": (both[1::2], biases[1::2]),
        "down_proj": (experts.down_proj[index].T, experts.down_proj_bias[index]),
    }


def nemotron_expert(experts, index):
    return {"up_proj": (experts.up_proj[index], None), "down_proj": (experts.down_proj[index], None)}


MIXTURES = {
    "gated-shared-expert": (
        ("qwen3_5_moe", "qwen3_5_moe_text", "Qwen3_5Moe", "SparseMoeBlock"),
        {"num_experts": 20, "shared_expert_intermediate_size": 72},
        None,
    ),
    "sigmoid-groups": (("deepseek_v3", "deepseek_v3", "DeepseekV3", "MoE"), GROUPED, None),
    "clamped-with-biases": (
        ("gpt_oss", "gpt_oss", "GptOss", "MLP"),
        {"num_local_experts": 5, "swiglu_limit": 0.5},
        gpt_oss_expert,
    ),
    "ungated": (
        ("nemotron_h", "nemotron_h", "NemotronH", "MoE"),
        GROUPED | {"moe_shared_expert_intermediate_size": 72},
        nemotron_expert,
    ),
}


@pytest.mark.parametrize("kind", MIXTURES)
def test_a_mixture_of_experts_gives_what_its_module_does(native, kind):
    names, options, projections = MIXTURES[kind]
    _, _, layer = random_layer(*names, **options)
    hidden = torch.randn(1, ROWS, WIDTH)
    expected = layer.module(layer.norm(hidden))[0].view(ROWS, WIDTH)
    original, layer = layer.module.experts, with_placeholders(layer)
    if projections:
        layer.module.experts = separate_experts(original, projections)
    weight_of = one_plus_weight if kind == "gated-shared-expert" else plain_weight
    block = feed_forward_block(layer.module, layer.norm, weight_of)
    assert_close(result_of(native, block, hidden), expected.numpy())


def test_experts_of_another_width_than_the_model_make_no_block():
    names, options, projections = MIXTURES["ungated"]
    _, _, layer = random_layer(*names, **options, moe_latent_size=16)
    original, layer = layer.module.experts, with_placeholders(layer)
    layer.module.experts = separate_experts(original, projections)
    with pytest.raises(Unfusable):
        feed_forward_block(layer.module, layer.norm)
