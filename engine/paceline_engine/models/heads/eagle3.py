"""EAGLE-3, in speculators' layout, or in the flat one that SpecForge and SafeAILab's code write."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import nn
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from paceline_engine.errors import ModelError
from paceline_engine.models.heads.base import (
    Fields,
    Head,
    check_equal,
    checked_taps,
    layer_count,
    rotary_embedding,
)
from paceline_engine.models.heads.layers import Layer, layer_config, rms_norm

_TAPS = "eagle_aux_hidden_state_layer_ids"


class Eagle3(Head):
    embedding_name, output_name = "embed_tokens.weight", "lm_head"

    def __init__(self, fields: Fields, target: Any) -> None:
        super().__init__()
        flat = not fields.get("transformer_layer_config")
        own = fields if flat else fields["transformer_layer_config"]
        config = layer_config(own, own.get("model_type", "llama"))
        options = {**(fields.get("eagle_config") or {}), **fields}
        if not flat and config.num_hidden_layers != 1:  # flat configs often keep the target's count
            raise ModelError(f"it has {config.num_hidden_layers} layers, and an EAGLE-3 head may have one")
        if not options.get("use_aux_hidden_state", True):
            raise ModelError("it has use_aux_hidden_state off, which is not supported")
        self.embedding_size = self.state_size = self.logit_inputs = width = config.hidden_size
        check_equal("a hidden size", fields.get("target_hidden_size") or width, target.config.hidden_size)
        check_equal("a vocabulary", config.vocab_size, target.config.vocab_size)
        self.taps = checked_taps(_taps(fields, layer_count(target)), target)
        self.draft_vocabulary = fields.get("draft_vocab_size") or config.vocab_size
        self._whole_vocabulary = self.draft_vocabulary == config.vocab_size
        self._layer_prefix = "layers.0."
        self.logit_scale = fields.get("logit_scale") or 1.0
        self._normalised_residual = options.get("norm_before_residual", False)
        self._normalised_state = options.get("norm_output", False)

        tapped = target.config.hidden_size
        self.fc_norm = nn.ModuleList(
            rms_norm(config, tapped) if options.get("fc_norm") else nn.Identity() for _ in self.taps
        )
        joined = tapped * len(self.taps)
        self.input_norm = rms_norm(config, joined) if options.get("norm_before_fc") else nn.Identity()
        self.fc = nn.Linear(joined, width, bias=False)
        self.layer: Any = Layer(config, 0, 2 * width)
        self.layer.hidden_norm, self.norm = rms_norm(config), rms_norm(config)
        self.rotary = rotary_embedding(LlamaRotaryEmbedding, config)

    def read(self, taps: Sequence[torch.Tensor], positions: torch.Tensor) -> torch.Tensor:
        joined = torch.cat([norm(tap) for norm, tap in zip(self.fc_norm, taps, strict=True)], 1)
        states: torch.Tensor = self.fc(self.input_norm(joined))
        return states

    def store(self, embeddings: torch.Tensor, states: torch.Tensor, positions: torch.Tensor) -> None:
        self.layer.self_attn.store(self._joined(embeddings, states), self.rotary(states, positions[None]))

    def forward(
        self, embeddings: torch.Tensor, states: torch.Tensor, positions: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        attention, x = self.layer.self_attn, self._joined(embeddings, states)
        angles = self.rotary(x, positions[None])
        attended = attention.attend(attention.queries(x, angles), *attention.keys_and_values(x, angles))
        out = self.layer.finish(x[:, self.state_size :] if self._normalised_residual else states, attended)
        normalised = self.norm(out)
        return normalised if self._normalised_state else out, normalised

    def find_layout(self, names: Collection[str]) -> None:
        if any(name.startswith("midlayer.") for name in names):
            self._layer_prefix = "midlayer."
        if self._whole_vocabulary and not any(name.startswith("lm_head.") for name in names):
            self.draft_vocabulary = None  # it was trained with the target's output matrix

    def stored_name(self, name: str) -> str:
        return self._layer_prefix + name.removeprefix("layer.") if name.startswith("layer.") else name

    def _joined(self, embeddings: torch.Tensor, states: torch.Tensor) -> torch.Tensor:
        return torch.cat([self.layer.input_layernorm(embeddings), self.layer.hidden_norm(states)], 1)


def _taps(fields: Fields, layers: int) -> Sequence[int]:
    """SpecForge numbers a layer's output, and speculators a layer's input."""
    if outputs := (fields.get("eagle_config") or {}).get(_TAPS):
        return [layer + 1 for layer in outputs]
    return fields.get(_TAPS) or (2, layers // 2, layers - 3)
