"""Recent families with quantised weights, against transformers with the same weights dequantised."""

import json
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.engine.hybrids.walks import assert_walks_as_transformers_does
from tests.engine.ranks import parallel
from tests.engine.running import load
from tests.hybrids import RECENT
from tests.published import save_published
from tests.tiny import reference_model, save_tiny

# As in published fp8 checkpoints, embeddings, routers and the delta net's small gates stay as they are.
_QUANTISED = re.compile(r"layers\..*(_proj(_qkv|_z|_with_mqa)?|\.w\d|mlp\.\w+_linear)\.weight")


def rewrite(name, change, quantization=None):
    file, config = Path(name, "model.safetensors"), Path(name, "config.json")
    save_file(
        {key: each.contiguous() for key, each in change(load_file(file)).items()},
        new := file.with_suffix(".new"),
    )
    new.replace(file)
    if quantization:
        config.write_text(json.dumps(json.loads(config.read_bytes()) | {"quantization_config": quantization}))


def in_fp8(tensors, *, dequantised):
    for key in [key for key in tensors if _QUANTISED.search(key)]:
        blocks = [-(-size // 16) for size in tensors[key].shape]
        scales = 2.0 ** -(torch.arange(blocks[0] * blocks[1]).view(blocks) % 3 + 3)
        spread = torch.kron(scales, torch.ones(16, 16))[: len(tensors[key]), : tensors[key].shape[1]]
        codes = (tensors[key] / spread).to(torch.float8_e4m3fn)
        tensors |= {key: codes.float() * spread} if dequantised else {key: codes, f"{key}_scale_inv": scales}
    return tensors


@pytest.mark.parametrize("family", ["qwen3.5", "gemma4", "lfm2-moe", "granite4", "nemotron-h", "deepseek-v3"])
def test_a_block_fp8_checkpoint_on_two_ranks(tmp_path, family):
    name, plain = save_published(tmp_path, family)
    rewrite(
        name,
        lambda own: in_fp8(own, dequantised=False),
        {"quant_method": "fp8", "weight_block_size": [16, 16]},
    )
    rewrite(plain, lambda own: in_fp8(own, dequantised=True))
    with parallel(name, 2, 1, "fused" if family in ("qwen3.5", "gemma4") else "packed") as (runner, _):
        assert_walks_as_transformers_does(runner, reference_model(plain))


def in_mxfp4(tensors, *, dequantised):
    dice = torch.Generator().manual_seed(0)
    for key in sorted(key for key in tensors if re.search(r"experts\.\w+_proj$", key)):
        experts, inputs, outputs = tensors.pop(key).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8, generator=dice)
        scales = torch.randint(121, 125, blocks.shape[:3], dtype=torch.uint8, generator=dice)
        dense = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        tensors |= {key: dense} if dequantised else {f"{key}_blocks": blocks, f"{key}_scales": scales}
    return tensors


@pytest.mark.parametrize(("backend", "tp_size"), [("fused", 2), ("packed", 1), ("reference", 2)])
def test_gpt_oss_in_mxfp4(tmp_path, backend, tp_size):
    name, plain = (save_tiny(tmp_path / each, **RECENT["gpt-oss"]) for each in ("mxfp4", "plain"))
    rewrite(name, lambda own: in_mxfp4(own, dequantised=False), {"quant_method": "mxfp4"})
    rewrite(plain, lambda own: in_mxfp4(own, dequantised=True))
    wide = {"activation_dtype": "float32"}  # the kernels still round activations, to 16 bits
    if tp_size == 1:
        assert_walks_as_transformers_does(load(name, backend, **wide), reference_model(plain), tolerance=1e-3)
        return
    with parallel(name, tp_size, 1, backend, **wide) as (runner, _):
        assert_walks_as_transformers_does(runner, reference_model(plain), tolerance=1e-3)
