"""The Llama or Qwen3 layer of which EAGLE-3 and DFlash heads are made."""

from typing import Any

import torch
from torch import nn
from transformers import AutoConfig
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm, rotate_half

from paceline_engine.errors import ModelError
from paceline_engine.models.heads.base import Fields

Angles = tuple[torch.Tensor, torch.Tensor]  # rotary cosines and sines, each [1, rows, head size]


def layer_config(fields: Fields, model_type: str) -> Any:
    if model_type not in ("llama", "qwen3"):
        raise ModelError(f"its layers are of type {model_type}, and only llama and qwen3 are supported")
    own = {name: value for name, value in fields.items() if name not in ("model_type", "auto_map")}
    return AutoConfig.for_model(model_type, **own)


def rms_norm(config: Any, size: int = 0) -> nn.Module:
    return LlamaRMSNorm(size or config.hidden_size, config.rms_norm_eps)


class Attention(nn.Module):
    """In parts, because a head's keys and values need not come from the rows that its queries do."""

    def __init__(self, config: Any, index: int, inputs: int) -> None:
        super().__init__()
        self.config, self.layer_idx, self._size = config, index, config.head_dim
        kinds = getattr(config, "layer_types", None)
        self.slides = bool(kinds and kinds[index] == "sliding_attention")
        self._window = getattr(config, "sliding_window", None) if self.slides else None
        queries, keys = config.num_attention_heads * self._size, config.num_key_value_heads * self._size
        self.q_proj, self.k_proj, self.v_proj = (
            nn.Linear(inputs, outputs, config.attention_bias) for outputs in (queries, keys, keys)
        )
        self.o_proj = nn.Linear(queries, config.hidden_size, config.attention_bias)
        self.q_norm, self.k_norm = (
            rms_norm(config, self._size) if config.model_type == "qwen3" else nn.Identity() for _ in range(2)
        )

    def queries(self, x: torch.Tensor, angles: Angles) -> torch.Tensor:
        """[rows, heads, size]"""
        return _rotated(self.q_norm(self.q_proj(x).unflatten(1, (-1, self._size))), angles)

    def keys_and_values(self, x: torch.Tensor, angles: Angles) -> tuple[torch.Tensor, torch.Tensor]:
        keys, values = (each(x).unflatten(1, (-1, self._size)) for each in (self.k_proj, self.v_proj))
        return _rotated(self.k_norm(keys), angles), values

    def attend(self, *queries_keys_and_values: torch.Tensor) -> torch.Tensor:
        """[rows, heads * size], before `o_proj`."""
        arguments = (each.transpose(0, 1)[None] for each in queries_keys_and_values)
        attend = ALL_ATTENTION_FUNCTIONS[self.config._attn_implementation]
        attended: torch.Tensor = attend(self, *arguments, None, sliding_window=self._window)[0]
        return attended[0].flatten(1)

    def store(self, x: torch.Tensor, angles: Angles) -> None:
        keys, values = self.keys_and_values(x, angles)
        self.attend(keys, keys, values)  # nothing reads the queries


class Layer(nn.Module):
    def __init__(self, config: Any, index: int, attention_inputs: int) -> None:
        super().__init__()
        self.input_layernorm, self.post_attention_layernorm = rms_norm(config), rms_norm(config)
        self.self_attn = Attention(config, index, attention_inputs)
        config.mlp_bias = getattr(config, "mlp_bias", False)
        self.mlp = LlamaMLP(config)  # type: ignore[no-untyped-call]

    def finish(self, residual: torch.Tensor, attended: torch.Tensor) -> torch.Tensor:
        """The layer's output, from the result of `Attention.attend`."""
        x: torch.Tensor = residual + self.self_attn.o_proj(attended)
        x += self.mlp(self.post_attention_layernorm(x))
        return x


def _rotated(x: torch.Tensor, angles: Angles) -> torch.Tensor:
    cos, sin = (each[0, :, None] for each in angles)
    rotated: torch.Tensor = x * cos + rotate_half(x) * sin  # type: ignore[no-untyped-call]
    return rotated
