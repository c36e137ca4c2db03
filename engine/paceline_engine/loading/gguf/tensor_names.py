"""Where a GGUF file has each of the transformers model's tensors."""

import re
from dataclasses import dataclass

from paceline_engine.errors import ModelError
from paceline_engine.loading.gguf.file import GgufFile

# The gguf package's map lacks these, because the converter renames them first.
_RENAMED = {
    "linear_attn.dt_bias": "ssm_dt.bias",
    "self_attn.sinks": "attn_sinks.weight",
    "layer_scalar": "layer_output_scale.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
}
# Qwen3.5's MTP head is the block after the model's own.
_MTP = {
    "mtp.fc.": "nextn.eh_proj.",
    "mtp.pre_fc_norm_embedding.": "nextn.enorm.",
    "mtp.pre_fc_norm_hidden.": "nextn.hnorm.",
    "mtp.norm.": "nextn.shared_head_norm.",
}
_IN_LAYER = re.compile(r"model\.layers\.(\d+)\.(.+)")
_IN_EXPERT = re.compile(r"(?:mlp\.)?experts\.(?:mlps\.)?(\d+)\.(gate|up|down)_proj\.(weight|bias)")


@dataclass(frozen=True)
class Place:
    tensor: str
    expert: int | None = None  # one tensor holds a matrix of all of a layer's experts
    half: int | None = None  # of an expert's rows, where its gate and up matrices are stored as one


class TensorNames:
    def __init__(self, file: GgufFile) -> None:
        from gguf import MODEL_ARCH_NAMES, get_tensor_name_map

        self._tensors, blocks = file.tensors, file.size(".block_count")
        self._mtp_block = blocks - (file.get(".nextn_predict_layers", int) or 0)
        architecture = next(each for each, name in MODEL_ARCH_NAMES.items() if name == file.architecture)
        self._map = get_tensor_name_map(architecture, min(blocks, self._mtp_block + 1))

    def place(self, name: str) -> Place:
        """The file need not have the tensor. An expert's are named as in `...experts.3.up_proj.weight`."""
        for prefix, stored in _MTP.items():
            if name.startswith(prefix):
                return Place(f"blk.{self._mtp_block}.{stored}{name.removeprefix(prefix)}")
        name = name.replace("mtp.layers.0.", f"model.layers.{self._mtp_block}.")
        if name == "lm_head.weight" and "output.weight" not in self._tensors:
            return Place("token_embd.weight")
        if layer := _IN_LAYER.fullmatch(name):
            block = f"blk.{layer[1]}"
            if layer[2] in _RENAMED:
                return Place(f"{block}.{_RENAMED[layer[2]]}")
            if expert := _IN_EXPERT.fullmatch(layer[2]):
                index, part, leaf = expert.groups()
                if part != "down" and (joined := f"{block}.ffn_gate_up_exps.{leaf}") in self._tensors:
                    return Place(joined, int(index), ("gate", "up").index(part))
                return Place(f"{block}.ffn_{part}_exps.{leaf}", int(index))
        if not (found := self._map.get_name(name, try_suffixes=(".weight", ".bias"))):
            raise ModelError(f"its config calls for {name}, which it does not have")
        return Place(found)
