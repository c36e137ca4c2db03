"""A SmolLM2 checkpoint as GGUF files, so that llama.cpp runs the same weights."""

import ctypes
import json
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
from huggingface_hub import snapshot_download
from safetensors import safe_open


def gguf_file(model: str, form: str, folder: Path) -> Path:
    """In F16, or in one of llama.cpp's quantised forms. It is made once, and kept in `folder`."""
    file = folder / f"{Path(model).name}-{form}.gguf"
    if not file.exists():
        folder.mkdir(parents=True, exist_ok=True)
        partial = file.with_suffix(".partial")
        if form == "F16":
            _write(Path(snapshot_download(model, allow_patterns=["*.json", "*.safetensors"])), partial)
        else:
            _quantise(gguf_file(model, "F16", folder), form, partial)
        partial.rename(file)
    return file


def _write(checkpoint: Path, file: Path) -> None:
    config = json.loads((checkpoint / "config.json").read_text())
    head_size = config["hidden_size"] // config["num_attention_heads"]
    out = gguf.GGUFWriter(file, "llama")
    _add_tokenizer(json.loads((checkpoint / "tokenizer.json").read_bytes()), config, out)
    out.add_rope_dimension_count(head_size)
    for add, key in (
        (out.add_vocab_size, "vocab_size"),
        (out.add_context_length, "max_position_embeddings"),
        (out.add_block_count, "num_hidden_layers"),
        (out.add_embedding_length, "hidden_size"),
        (out.add_feed_forward_length, "intermediate_size"),
        (out.add_head_count, "num_attention_heads"),
        (out.add_head_count_kv, "num_key_value_heads"),
        (out.add_layer_norm_rms_eps, "rms_norm_eps"),
        (out.add_rope_freq_base, "rope_theta"),
    ):
        add(config[key])
    names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for shard in sorted(checkpoint.glob("*.safetensors")):
        with safe_open(shard, "pt") as tensors:
            for name in tensors.offset_keys():
                weight = tensors.get_tensor(name)
                if name.endswith(("q_proj.weight", "k_proj.weight")):
                    # transformers rotates a head's dimension i with i + half, and llama.cpp 2i with 2i + 1.
                    weight = (
                        weight.view(-1, 2, head_size // 2, weight.shape[1]).swapaxes(1, 2).reshape_as(weight)
                    )
                stored = weight.half() if weight.ndim == 2 else weight.float()
                out.add_tensor(names[name.removesuffix(".weight")] + ".weight", stored.numpy())
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


def _add_tokenizer(tokenizer: dict[str, Any], config: dict[str, Any], out: gguf.GGUFWriter) -> None:
    ids, special = tokenizer["model"]["vocab"], {each["id"] for each in tokenizer["added_tokens"]}
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("smollm")
    out.add_token_list(sorted(ids, key=ids.get))
    out.add_token_types(
        [gguf.TokenType.CONTROL if each in special else gguf.TokenType.NORMAL for each in range(len(ids))]
    )
    out.add_token_merges(tokenizer["model"]["merges"])
    out.add_bos_token_id(config["bos_token_id"])
    out.add_eos_token_id(config["eos_token_id"])
    out.add_add_bos_token(False)


def _quantise(source: Path, form: str, file: Path) -> None:
    how = llama_cpp.llama_model_quantize_default_params()
    how.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{form}")
    if llama_cpp.llama_model_quantize(bytes(source), bytes(file), ctypes.byref(how)):
        raise RuntimeError(f"llama.cpp could not quantise {source} to {form}")
