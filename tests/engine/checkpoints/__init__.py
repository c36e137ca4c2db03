"""Two-layer models as the quantisation tools wrote them; generate.py makes them anew.

To stay small, they share one copy of their embeddings, and each has a digest of every matrix that its tool
dequantised instead of the matrix.
"""

import hashlib
import json
import shutil
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from tests.tiny import byte_tokenizer

HERE = Path(__file__).parent
EMBEDDINGS = HERE / "embeddings.safetensors"
NAMES = sorted(path.parent.name for path in HERE.glob("*/dequantised.json"))

_MIXTRAL_NAMES = {"mlp": "block_sparse_moe", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}


def quantised_checkpoint(name, folder, *, original_names=False):
    """Writes the model, with the tokenizer of tests/tiny.py, and returns the folder's name.

    Today's tools rename Mixtral's experts. `original_names` restores the w1, w2 and w3 of older checkpoints.
    """
    tensors = stored_tensors(name)
    byte_tokenizer().save_pretrained(folder)
    shutil.copy(HERE / name / "config.json", folder)
    _save(_with_original_names(name, tensors) if original_names else tensors, folder)
    return str(folder)


def dequantised_checkpoint(name, folder):
    """The same model as a plain float32 checkpoint, whose weights are bit for bit the tool's."""
    weights = dequantised_weights(name)
    tensors = {
        key: each.float()
        for key, each in stored_tensors(name).items()
        if key.rpartition(".")[0] not in weights
    }
    tensors |= {f"{prefix}.weight": weight for prefix, weight in weights.items()}
    config = json.loads((HERE / name / "config.json").read_bytes()) | {"dtype": "float32"}
    del config["quantization_config"]
    byte_tokenizer().save_pretrained(folder)
    (Path(folder) / "config.json").write_text(json.dumps(config))
    _save(_with_original_names(name, tensors), folder)
    return str(folder)


def dequantised_model(name):
    """A plain transformers model in float32, whose weights are bit for bit the tool's."""
    with tempfile.TemporaryDirectory() as folder:
        model, report = AutoModelForCausalLM.from_pretrained(
            dequantised_checkpoint(name, folder),
            dtype=torch.float32,
            attn_implementation="eager",
            output_loading_info=True,
        )
    assert not any(report.values()), report  # transformers fills what it cannot find with random numbers
    return model


def dequantised_weights(name):
    """By module. The engine decodes them, and the digests prove that they are the tool's."""
    # Imported here, as the script that writes digests needs no engine.
    from paceline_engine.quant.formats import scheme_of
    from paceline_engine.quant.scheme import Stored

    scheme, tensors = scheme_of(AutoConfig.from_pretrained(HERE / name), HERE / name), stored_tensors(name)
    weights = {}
    for prefix, (outputs, inputs, expected) in tool_digests(name).items():
        weights[prefix] = scheme.read(Stored(tensors, prefix, outputs, inputs)).dense()
        assert digest(weights[prefix]) == expected, f"{prefix} of {name} is not what its tool dequantised"
    return weights


def stored_tensors(name):
    tensors = load_file(HERE / name / "model.safetensors")
    dtype = tensors["model.norm.weight"].dtype
    return tensors | {
        f"{module}.weight": weight.to(dtype)
        for module, weight in load_file(EMBEDDINGS).items()
        if not any(key.startswith(module) for key in tensors)
    }


def tool_digests(name):
    """[outputs, inputs, digest] of each quantised module."""
    lines = json.loads((HERE / name / "dequantised.json").read_bytes())["modules"]
    return {prefix: (*map(int, line.split()[:2]), line.split()[2]) for prefix, line in lines.items()}


def digest(weight):
    assert weight.dtype == torch.float32
    return hashlib.sha256((weight + 0.0).contiguous().numpy().tobytes()).hexdigest()[:16]  # -0 + 0 is 0


def _with_original_names(name, tensors):
    if not name.startswith("mixtral"):
        return tensors
    for new, old in _MIXTRAL_NAMES.items():
        tensors = {key.replace(new, old): each for key, each in tensors.items()}
    return tensors


def _save(tensors, folder):
    save_file(tensors, Path(folder) / "model.safetensors", {"format": "pt"})
