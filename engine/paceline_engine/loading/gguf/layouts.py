"""Undoes what llama.cpp's converter does to a tensor. Names are the file's."""

import torch

from paceline_engine.loading.gguf.architectures import architecture_of, head_size
from paceline_engine.loading.gguf.file import GgufFile

# The delta net's tensors whose rows are, or end with, those of its value heads.
_ROW_FOR_A_HEAD = ("ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt")
_ROW_FOR_A_VALUE = ("attn_qkv", "attn_gate", "ssm_conv1d")


def row_order(file: GgufFile, name: str, rows: int) -> torch.Tensor | None:
    """For each of transformers' rows, the stored one. None if they are in order."""
    module = _module(name)
    if module in ("attn_q", "attn_k") and architecture_of(file).interleaved_rotary:
        return torch.arange(rows).view(-1, head_size(file) // 2, 2).mT.flatten()
    if module in _ROW_FOR_A_HEAD:
        return _value_order(file, rows)
    if module in _ROW_FOR_A_VALUE:
        values = file.size(".ssm.inner_size")
        if (order := _value_order(file, values)) is not None:
            return torch.cat([torch.arange(rows - values), rows - values + order])
    return None


def column_order(file: GgufFile, name: str, columns: int) -> torch.Tensor | None:
    return _value_order(file, columns) if _module(name) == "ssm_out" else None


def original_values(file: GgufFile, name: str, stored: torch.Tensor) -> torch.Tensor:
    if _module(name) == "ssm_a":  # -exp(A_log)
        return stored.float().neg().log()
    if name.endswith("norm.weight") and _module(name) != "ssm_norm" and architecture_of(file).norms_plus_one:
        return stored.float() - 1
    return stored


def _value_order(file: GgufFile, count: int) -> torch.Tensor | None:
    """transformers keeps the value heads of each key head together. A file cycles through the key heads."""
    key_heads, value_heads = file.size(".ssm.group_count"), file.size(".ssm.time_step_rank")
    if key_heads == value_heads:
        return None
    return torch.arange(count).view(value_heads // key_heads, key_heads, -1).transpose(0, 1).flatten()


def _module(name: str) -> str:
    return name.split(".")[2 if name.startswith("blk.") else 0]
