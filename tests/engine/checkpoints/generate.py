"""Have the quantisation tools write the tiny checkpoints in tests/engine/checkpoints/.

The tools are no dependency of the project. In an environment of their own, from the repository's root:

    pip install gptqmodel==7.7.0 auto-round==0.16.1 compressed-tensors==0.21.0 nvidia-modelopt==0.49.0
    python -m tests.engine.checkpoints.generate [NAME ...]

compressed-tensors has since dropped act-order, so llama-compressed-act-order is made only when it is named,
and needs compressed-tensors==0.14.0.1.
"""

import argparse
import contextlib
import copy
import json
import os
import shutil
import tempfile
from functools import partial
from importlib.metadata import version
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn

from tests.engine.checkpoints import EMBEDDINGS, HERE, digest
from tests.tiny import byte_tokenizer, save_tiny

os.environ.setdefault("GPTQMODEL_CPU_WORKERS", "2")  # its default on two cores is too few for its own loader
os.environ.setdefault("AR_DISABLE_META_LOAD", "1")  # auto-round's lazy loader cannot find Mixtral's experts

LLAMA = {"family": "llama", "intermediate_size": 128, "max_position_embeddings": 4096}
NARROW = LLAMA | {"intermediate_size": 64}
MIXTRAL = LLAMA | {"family": "mixtral", "num_local_experts": 4, "max_position_embeddings": 8192}
QWEN3_MOE = LLAMA | {
    "family": "qwen3_moe",
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
}
FP16, BF16 = {"dtype": torch.float16}, {"dtype": torch.bfloat16}


def embeddings():
    """Values that float16 and bfloat16 both hold exactly."""
    shape, generator = (2, len(byte_tokenizer()), 64), torch.Generator().manual_seed(0)
    first, last = ((torch.randn(shape, generator=generator) * 0.2 * 256).round() / 256).half()
    return {"model.embed_tokens": first.clone(), "lm_head": last.clone()}


def save_original(folder, dtype, **shape):
    save_tiny(folder, dtype=dtype, **shape)
    tensors = load_file(folder / "model.safetensors")
    tensors |= {f"{module}.weight": weight.to(dtype) for module, weight in embeddings().items()}
    # Groups of one sign put an asymmetric zero at either end of its range.
    rows = tensors["model.layers.0.self_attn.q_proj.weight"]
    rows[2], rows[7], rows[12] = rows[2].abs(), rows[7].abs(), -rows[12].abs()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def tensors_in(folder):
    return {key: each for path in folder.glob("*.safetensors") for key, each in load_file(path).items()}


def modules_with(leaf, tensors):
    """The tensors of each module that has this one."""
    prefixes = [key.removesuffix(f".{leaf}") for key in tensors if key.endswith(f".{leaf}")]
    return {
        prefix: {
            key.rpartition(".")[2]: each for key, each in tensors.items() if key.startswith(f"{prefix}.")
        }
        for prefix in prefixes
    }


# Each function below quantises `original` into `folder`, and returns what the tool makes of those files.
# Scales are widened to float32 first, so that the tool's products are not rounded to 16 bits.


def gptqmodel(original, folder, **options):
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization.awq.utils.packing_utils import dequantize_gemm
    from gptqmodel.utils.model import convert_gptq_v1_to_v2_format_module

    config = QuantizeConfig(
        group_size=32, device="cpu", offload_to_disk=False, pack_impl="original", **options
    )
    model = GPTQModel.load(str(original), config, dtype=torch.float16)
    samples = torch.randint(256, (4, 128), generator=torch.Generator().manual_seed(0)).tolist()
    awq = options.get("method") == "awq"
    model.quantize(
        [{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in samples],
        backend=BACKEND.AWQ_TORCH if awq else BACKEND.GPTQ_TORCH,
    )
    model.save(str(folder))
    weights = {}
    for prefix, parts in modules_with("qweight", tensors_in(folder)).items():
        if awq:
            weights[prefix] = dequantize_gemm(
                parts["qweight"], parts["qzeros"], parts["scales"].float(), 4, 32
            ).T
            continue
        bits, size = (config.dynamic_get(prefix, key, getattr(config, key)) for key in ("bits", "group_size"))
        inputs, outputs = len(parts["g_idx"]), parts["scales"].shape[1]
        linear = TorchLinear(bits, size, config.sym, config.desc_act, inputs, outputs, register_buffers=True)
        linear.load_state_dict(parts | {"scales": parts["scales"].float()}, assign=True)
        if options.get("format") != "gptq_v2":
            convert_gptq_v1_to_v2_format_module(linear, bits, torch.int32)
        weights[prefix] = super(TorchLinear, linear).dequantize_weight().T
    return weights


def auto_round(original, folder, packing, **options):
    from auto_round.export.export_to_autoround.export import dynamic_import_quant_linear_for_packing
    from auto_round.export.export_to_awq.utils import dequantize_gemm

    run_auto_round(original, folder, packing, bits=4, group_size=32, **options)
    config = json.loads((folder / "config.json").read_bytes())["quantization_config"]
    weights = {}
    for prefix, parts in modules_with("qweight", tensors_in(folder)).items():
        parts["scales"] = parts["scales"].float()
        if "awq" in packing:
            weights[prefix] = dequantize_gemm(parts["qweight"], parts["qzeros"], parts["scales"], 4, 32).T
            continue
        layer = config | config.get("extra_config", {}).get(prefix, {})
        bits, size = layer["bits"], layer["group_size"]
        inputs, outputs = len(parts["qweight"]) * 32 // bits, parts["scales"].shape[1]
        linear_class = dynamic_import_quant_linear_for_packing(
            config["packing_format"], bits, size, config["sym"]
        )
        linear = linear_class(bits, size, inputs, outputs, bias=False)
        linear.load_state_dict(parts, assign=True)
        weights[prefix] = linear(torch.eye(inputs)).T
    return weights


def auto_round_fp8(original, folder):
    """Blocks of 128 by 128. auto-round leaves the reading of these to transformers."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    run_auto_round(original, folder, "fp8", scheme="FP8_BLOCK")
    return {
        prefix: Fp8Dequantize(None).convert(parts | {"weight_scale_inv": parts["weight_scale_inv"].float()})[
            "weight"
        ]
        for prefix, parts in modules_with("weight_scale_inv", tensors_in(folder)).items()
    }


def run_auto_round(original, folder, packing, **options):
    from auto_round import AutoRound

    tool = AutoRound(
        str(original), iters=0, disable_opt_rtn=True, disable_model_free=True, device_map="cpu", **options
    )
    tool.quantize_and_save(str(folder / "out"), format=packing)
    shutil.copytree(next(folder.rglob("config.json")).parent, folder, dirs_exist_ok=True)


def compressed_tensors(original, folder, groups, ignore=()):
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    model = module_tree(tensors_in(original))
    if not isinstance(groups, dict):  # a dict has the targets of the tool's own presets
        groups = {f"group_{index}": group for index, group in enumerate(groups)}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head", *ignore]))
    linears = {name: each for name, each in model.named_modules() if hasattr(each, "weight_scale")}
    for linear in linears.values():
        observe(linear)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    save_file(
        {key: each.contiguous() for key, each in model.state_dict().items()}, folder / "model.safetensors"
    )
    shutil.copy(original / "config.json", folder)
    compressor.update_config(str(folder))
    nvfp4 = {
        name: unrounded_nvfp4(each) for name, each in linears.items() if hasattr(each, "weight_global_scale")
    }
    for linear in linears.values():
        linear.weight_scale.data = linear.weight_scale.data.float()
    compressor.decompress_model(model)
    for name, weight in nvfp4.items():
        assert torch.equal(weight.bfloat16(), linears[name].weight.data)
    return {name: linear.weight.data.float() for name, linear in linears.items()} | nvfp4


def unrounded_nvfp4(linear):
    """The tool's own steps, in float32: its decompressor always rounds 4-bit floats to bfloat16."""
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization.lifecycle.forward import dequantize

    values = unpack_fp4_from_uint8(
        linear.weight_packed, linear.out_features, linear.in_features, torch.float32
    )
    args, scales = linear.quantization_scheme.weights, linear.weight_scale.float()
    return dequantize(values, scales, args=args, global_scale=linear.weight_global_scale)


def nvidia_modelopt(original, folder, preset, modules=()):
    """`modules` has pairs of a wildcard and what its weights get instead: a quantiser, or None for none."""
    from modelopt.torch import quantization
    from modelopt.torch.export import export_hf_checkpoint
    from transformers import AutoModelForCausalLM

    config = copy.deepcopy(getattr(quantization, preset))
    config["quant_cfg"] += quantization.FP8_KV_CFG["quant_cfg"]
    for wildcard, quantiser in modules:
        setting = {"cfg": quantiser} if quantiser else {"enable": False}
        config["quant_cfg"] += [
            {"quantizer_name": f"{wildcard}.weight_quantizer"} | setting,
            {"quantizer_name": f"{wildcard}.input_quantizer", "enable": False},
        ]
    model = AutoModelForCausalLM.from_pretrained(original)
    samples = torch.randint(256, (4, 128), generator=torch.Generator().manual_seed(0))
    quantization.quantize(model, config, lambda calibrated: calibrated(samples))
    export_hf_checkpoint(model, export_dir=folder)
    modules = modules_with("weight_scale", tensors_in(folder))
    return {prefix: modelopt_weight(parts) for prefix, parts in modules.items()}


def modelopt_weight(parts):
    from modelopt.torch.quantization import qtensor

    codes, scales = parts["weight"], parts["weight_scale"]
    packed = codes.dtype == torch.uint8
    shape = torch.Size([len(codes), codes.shape[1] * (2 if packed else 1)])
    if "weight_scale_2" in parts:
        kind = qtensor.NVFP4QTensor
        options = {"double_scale": parts["weight_scale_2"], "block_sizes": {-1: shape[1] // scales.shape[1]}}
    elif scales.dtype == torch.uint8:
        kind, options = qtensor.MXFP4QTensor if packed else qtensor.MXFP8QTensor, {"block_sizes": {-1: 32}}
    elif scales.ndim == 4:
        scales = scales.squeeze(1, 3)
        kind, options = (
            qtensor.FP8QTensor,
            {"block_sizes": dict.fromkeys((-1, -2), len(codes) // len(scales))},
        )
    else:
        kind, scales, options = qtensor.FP8QTensor, scales.view(-1, 1), {}
    return kind(shape, torch.float32, codes).dequantize(scale=scales, **options)


def module_tree(tensors):
    """A module for each stored weight. As in llm-compressor, that makes every expert's matrices linears."""
    root = nn.Module()
    for key, tensor in tensors.items():
        *path, name, _ = key.split(".")
        parent = root
        for step in path:
            if not hasattr(parent, step):
                parent.add_module(step, nn.Module())
            parent = getattr(parent, step)
        linear = tensor.ndim == 2 and name != "embed_tokens"
        module = nn.Linear(*tensor.shape[::-1], bias=False) if linear else nn.Module()
        module.weight = nn.Parameter(tensor, requires_grad=False)
        parent.add_module(name, module)
    return root


def observe(linear):
    """Sets scales from the least and greatest weights, which llm-compressor does for compressed-tensors."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    args, weight, shape = linear.quantization_scheme.weights, linear.weight.data, linear.weight_scale.shape
    if hasattr(linear, "weight_g_idx"):
        order = torch.randperm(weight.shape[1])
        linear.weight_g_idx.data = (order.argsort() // args.group_size).int()
        weight = weight[:, order]
    rows, columns = args.block_structure or (len(weight) // shape[0], weight.shape[1] // shape[1:].numel())
    blocks = [block for band in weight.split(rows) for block in band.split(columns, dim=1)]
    least, greatest = (
        torch.stack([end(block) for block in blocks]).view(shape) for end in (torch.min, torch.max)
    )
    global_scale = None
    if hasattr(linear, "weight_global_scale"):
        global_scale = linear.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
    if hasattr(linear, "input_global_scale"):
        linear.input_global_scale.data.fill_(100)
    linear.weight_scale.data, linear.weight_zero_point.data = calculate_qparams(
        least, greatest, args, global_scale
    )


def group(target, bits, strategy, *, activations=False, **weights):
    """With activations, the tool stores a code to a byte instead of packing them."""
    inputs = {"num_bits": 8, "type": weights.get("type", "int"), "strategy": "token", "dynamic": True}
    return {
        "targets": [target],
        "weights": {"num_bits": bits, "strategy": strategy, **weights},
        "input_activations": inputs if activations else None,
    }


fp8_group = partial(group, bits=8, type="float", activations=True)

MIXED_GPTQ = {r"+:.*1\.self_attn\.q_proj": {"bits": 8, "group_size": 16}, r"-:.*1\.self_attn\.k_proj": {}}
MIXED_AUTO_ROUND = {"layers.1.self_attn.q_proj": {"bits": 8}, "layers.1.self_attn.k_proj": {"bits": 16}}
MIXED_COMPRESSED = [
    group("Linear", 4, "group", group_size=32, symmetric=False),
    group("re:.*q_proj", 8, "group", group_size=32, symmetric=False),
    group("re:.*k_proj", 8, "channel", activations=True),
    group("re:.*v_proj", 8, "tensor", symmetric=False, activations=True),
    group("model.layers.0.self_attn.o_proj", 8, "channel"),
    group("model.layers.1.self_attn.o_proj", 4, "channel", activations=True),
    fp8_group("model.layers.0.mlp.down_proj", strategy="block", block_structure=[48, 64]),
]
E2M1, E4M3, E8M0 = (2, 1), (4, 3), (8, 0)


def microscaled(codes, size, scales):
    return {"num_bits": codes, "block_sizes": {-1: size, "type": "dynamic", "scale_bits": scales}}


MIXED_MODELOPT = [
    ("*0.self_attn.[qkv]_proj", {"num_bits": E4M3, "axis": None}),
    ("*0.self_attn.o_proj", {"num_bits": E4M3, "axis": 0}),
    ("*0.mlp.down_proj", {"num_bits": E4M3, "block_sizes": {-1: 32, -2: 32}}),
    ("*1.self_attn.[qkv]_proj", microscaled(E2M1, 32, E8M0)),
    ("*1.self_attn.o_proj", None),
    ("*1.mlp.down_proj", microscaled(E4M3, 32, E8M0)),
    ("lm_head", microscaled(E2M1, 16, E4M3)),
]
SMALL_MOE = QWEN3_MOE | {"moe_intermediate_size": 32}
OLD_TOOL = "llama-compressed-act-order"
# name: the original, the tool, and the tool's settings
RECIPES = {
    "llama-gptq": (LLAMA | FP16, gptqmodel, {"bits": 4, "desc_act": True}),
    "llama-gptq-mixed": (LLAMA | FP16, gptqmodel, {"bits": 4, "sym": False, "dynamic": MIXED_GPTQ}),
    "llama-gptq-v2-int8": (NARROW | FP16, gptqmodel, {"bits": 8, "sym": False, "format": "gptq_v2"}),
    "llama-awq": (
        LLAMA | FP16 | {"num_key_value_heads": 4},
        gptqmodel,
        {"bits": 4, "sym": False, "method": "awq", "format": "gemm"},
    ),
    "mixtral-gptq": (MIXTRAL | FP16, gptqmodel, {"bits": 4, "desc_act": True}),
    "mixtral-awq": (
        MIXTRAL | FP16 | {"intermediate_size": 64},
        auto_round,
        {"packing": "auto_awq", "sym": False},
    ),
    "llama-auto-round": (
        NARROW | FP16,
        auto_round,
        {"packing": "auto_round", "layer_config": MIXED_AUTO_ROUND},
    ),
    "llama-auto-round-asymmetric": (
        NARROW | FP16,
        auto_round,
        {"packing": "auto_round:gptqmodel", "sym": False},
    ),
    "llama-auto-round-awq": (NARROW | FP16, auto_round, {"packing": "auto_round:auto_awq", "sym": False}),
    "llama-fp8": (LLAMA | BF16 | {"intermediate_size": 256}, auto_round_fp8, {}),
    "llama-compressed": (
        LLAMA | BF16,
        compressed_tensors,
        {"groups": [group("Linear", 4, "group", group_size=32)], "ignore": ["re:.*1.self_attn.v_proj"]},
    ),
    OLD_TOOL: (
        NARROW | BF16,
        compressed_tensors,
        {"groups": [group("Linear", 4, "group", group_size=32, symmetric=False, actorder="group")]},
    ),
    "llama-compressed-mixed": (LLAMA | BF16, compressed_tensors, {"groups": MIXED_COMPRESSED}),
    "llama-compressed-fp8": (
        NARROW | BF16,
        compressed_tensors,
        {"groups": [fp8_group("Linear", strategy="tensor")]},
    ),
    "qwen3-moe-compressed-fp8": (
        QWEN3_MOE | BF16,
        compressed_tensors,
        {"groups": [fp8_group("Linear", strategy="channel")], "ignore": ["re:.*mlp.gate$"]},
    ),
    "qwen3-moe-compressed-nvfp4": (
        SMALL_MOE | BF16,
        compressed_tensors,
        {"groups": {"NVFP4": ["Linear"]}, "ignore": ["re:.*mlp.gate$"]},
    ),
    "llama-compressed-mxfp4": (NARROW | BF16, compressed_tensors, {"groups": {"MXFP4A16": ["Linear"]}}),
    "qwen3-moe-modelopt-nvfp4": (
        SMALL_MOE | BF16,
        nvidia_modelopt,
        {"preset": "NVFP4_DEFAULT_CFG", "modules": [("*1.self_attn.o_proj", None)]},
    ),
    "llama-modelopt-mixed": (
        NARROW | BF16,
        nvidia_modelopt,
        {"preset": "NVFP4_DEFAULT_CFG", "modules": MIXED_MODELOPT},
    ),
}


def generate(name, scratch):
    shape, tool, options = RECIPES[name]
    original, written, kept = scratch / "original", scratch / "written", HERE / name
    save_original(original, **shape)
    written.mkdir()
    weights = tool(original, written, **options)
    tensors = tensors_in(written)
    before = tensors_in(original)
    if tool is not gptqmodel or "method" not in options:  # AWQ moves scales from one layer to the next
        for prefix in (prefix for prefix in weights if f"{prefix}.weight" in before):
            error = (weights[prefix] - before[f"{prefix}.weight"]).norm() / weights[prefix].norm()
            assert error < 0.2, f"{prefix} of {name} is far from the weight that was quantised"
    for module, weight in embeddings().items():
        if module not in weights:
            assert torch.equal(tensors.pop(f"{module}.weight").half(), weight)
    kept.mkdir(exist_ok=True)
    save_file(tensors, kept / "model.safetensors", {"format": "pt"})
    for path in (written / "config.json", *written.glob("hf_quant_config.json")):
        shutil.copy(path, kept)
    package = tool.__name__.removesuffix("_fp8").replace("_", "-")
    modules = {
        prefix: f"{len(each)} {each.shape[1]} {digest(each.detach())}"
        for prefix, each in sorted(weights.items())
    }
    record = {"tool": f"{package} {version(package)}", "modules": modules}
    (kept / "dequantised.json").write_text(json.dumps(record, indent=2) + "\n")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(RECIPES))
    names = parser.parse_args().names or [name for name in RECIPES if name != OLD_TOOL]
    if unknown := [name for name in names if name not in RECIPES]:
        parser.error(f"there is no recipe for {unknown[0]}")
    save_file(embeddings(), EMBEDDINGS)
    # gptqmodel leaves logs where it runs. It goes last, as auto-round fails in a process that has run it.
    for name in sorted(names, key=lambda name: RECIPES[name][1] is gptqmodel):
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            generate(name, Path(scratch))


if __name__ == "__main__":
    main()
