"""gpt-oss's stacked experts, against transformers' reader for them."""

import re

import pytest
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from paceline_engine.errors import ModelError
from paceline_engine.quant.formats.mxfp4 import expert_weight
from paceline_engine.quant.microscaling import MXFP4
from paceline_engine.quant.scheme import Stored
from tests.engine.quant.test_formats import Q, scheme_for

EXPERTS = "model.layers.0.mlp.experts"
COUNT, HIDDEN, WIDTH = 3, 64, 96
SHAPES = {"gate_proj": (WIDTH, HIDDEN), "up_proj": (WIDTH, HIDDEN), "down_proj": (HIDDEN, WIDTH)}
SETTINGS = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}


@pytest.fixture
def tensors():
    """With every byte of codes, and every scale whose products are finite."""
    generator, stacks = torch.Generator().manual_seed(0), {}
    for name, outputs, inputs in (("gate_up_proj", 2 * WIDTH, HIDDEN), ("down_proj", HIDDEN, WIDTH)):
        grid = COUNT, outputs, inputs // 32
        blocks = torch.randint(256, (*grid, 16), dtype=torch.uint8, generator=generator)
        scales = (torch.randperm(blocks.numel() // 16, generator=generator) % 253).byte().view(grid)
        stacks |= {f"{EXPERTS}.{name}_blocks": blocks, f"{EXPERTS}.{name}_scales": scales}
    return stacks


def test_each_matrix_is_bit_for_bit_what_transformers_dequantises(tensors):
    gate_up, down = (
        convert_moe_packed_tensors(
            tensors[f"{EXPERTS}.{name}_blocks"], tensors[f"{EXPERTS}.{name}_scales"], dtype=torch.float32
        )
        for name in ("gate_up_proj", "down_proj")
    )
    expected = {"gate_proj": gate_up[..., ::2], "up_proj": gate_up[..., 1::2], "down_proj": down}
    scheme = scheme_for(SETTINGS)
    for part, shape in SHAPES.items():
        for index, matrix in enumerate(expected[part]):
            weight = expert_weight(Stored(tensors, EXPERTS, *shape), index, part)
            assert (weight.kind, weight.scales.shape) == ("fp4", (shape[0], shape[1] // 32))
            assert torch.equal(weight.dense(), matrix.T)
            by_name = scheme.read(Stored(tensors, f"{EXPERTS}.{index}.{part}", *shape))
            assert torch.equal(by_name.dense(), matrix.T)


def test_only_the_matrices_of_stored_experts_are_quantised(tensors):
    scheme, other_layer = scheme_for(SETTINGS), "model.layers.1.mlp.experts.0.up_proj"
    for prefix in (f"{EXPERTS}.2.{part}" for part in SHAPES):
        assert scheme.holds(tensors, prefix)
        assert scheme.width(prefix) == MXFP4
    assert not any(scheme.holds(tensors, prefix) for prefix in (Q, EXPERTS, other_layer))
    assert scheme.width(Q) is None
    with pytest.raises(ModelError, match=f"{Q} is not an expert's matrix"):
        scheme.read(Stored(tensors, Q, HIDDEN, HIDDEN))


@pytest.mark.parametrize("leaf", ["gate_up_proj_blocks", "gate_up_proj_scales"])
def test_a_missing_or_damaged_tensor_is_named(tensors, leaf):
    key = f"{EXPERTS}.{leaf}"
    tensor = tensors.pop(key)
    damaged = [tensor[:, 1:], tensor[..., 1:], tensor.flatten()[0], tensor.float()]
    if "scales" in leaf:
        damaged += [tensor[1:], torch.full_like(tensor, 255)]
    for change in [{}, *({key: each} for each in damaged)]:
        with pytest.raises(ModelError, match=re.escape(key)):
            expert_weight(Stored(tensors | change, EXPERTS, WIDTH, HIDDEN), 0, "up_proj")


def test_an_expert_that_the_files_lack_is_named(tensors):
    with pytest.raises(ModelError, match="down_proj_blocks has 3 experts, but its config calls for expert 3"):
        expert_weight(Stored(tensors, EXPERTS, HIDDEN, WIDTH), COUNT, "down_proj")
