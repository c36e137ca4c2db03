"""Rewrites tiny checkpoints of recent families in the layouts of their published ones."""

import json
import re
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.hybrids import RECENT
from tests.tiny import save_tiny

_WRAPPERS = {"qwen3_5_text": "qwen3_5", "qwen3_5_moe_text": "qwen3_5_moe", "gemma4_text": "gemma4"}


def save_published(folder, family, **options):
    """Returns the folder for Paceline, and that of the same model as transformers saves it."""
    plain = save_tiny(folder / "plain", **RECENT[family] | options)
    name = Path(shutil.copytree(plain, folder / "published"))
    config, tensors = json.loads((name / "config.json").read_bytes()), load_file(name / "model.safetensors")
    kind = config["model_type"]
    if kind in _WRAPPERS:
        config, tensors = _wrapped(config, _with_stacked_experts(tensors))
    elif kind == "granitemoehybrid":
        config["layer_types"] = ["attention" if "full" in each else "mamba" for each in config["layer_types"]]
    elif kind == "lfm2":
        config["full_attn_idxs"] = [at for at, each in enumerate(config.pop("layer_types")) if "full" in each]
    elif kind == "nemotron_h":
        del config["layers_block_type"]
        config["hybrid_override_pattern"] = RECENT[family]["hybrid_override_pattern"]
    elif kind in ("deepseek_v3", "glm4_moe"):  # an MTP head is stored as one more layer
        last = f"layers.{config['num_hidden_layers'] - 1}."
        head = f"layers.{config['num_hidden_layers']}."
        tensors |= {key.replace(last, head): each.clone() for key, each in tensors.items() if last in key}
        tensors[f"model.{head}eh_proj.weight"] = torch.ones(64, 128)
    (name / "config.json").write_text(json.dumps(config))
    save_file(tensors, name / "model.safetensors")
    return str(name), plain


def _wrapped(text, tensors):
    tensors = {re.sub(r"^model\.", "model.language_model.", key): each for key, each in tensors.items()}
    others = ["mtp.fc.weight", "model.visual.pos_embed.weight"]
    if "gemma" in text["model_type"]:
        others = ["model.embed_vision.embedding_projection.weight"]
    config = {"model_type": _WRAPPERS[text["model_type"]], "text_config": text}
    config["tie_word_embeddings"] = text["tie_word_embeddings"]
    return config, tensors | {key: torch.ones(8, 8) for key in others}


def _with_stacked_experts(tensors):
    first = ".0.down_proj.weight"
    for prefix in [key.removesuffix(first) for key in tensors if key.endswith(f"experts{first}")]:
        count = sum(key.startswith(prefix) for key in tensors) // 3
        gate, up, down = (
            torch.stack([tensors.pop(f"{prefix}.{index}.{part}_proj.weight") for index in range(count)])
            for part in ("gate", "up", "down")
        )
        tensors |= {f"{prefix}.gate_up_proj": torch.cat([gate, up], dim=1), f"{prefix}.down_proj": down}
    return tensors
