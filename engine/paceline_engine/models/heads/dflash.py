"""DFlash, in its authors' layout or in speculators'. One pass over masks guesses a whole block of tokens."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from transformers.models.qwen3.modeling_qwen3 import Qwen3RotaryEmbedding

from paceline_engine.errors import ModelError
from paceline_engine.models.heads.base import (
    Fields,
    Head,
    check_equal,
    checked_taps,
    final_tap,
    layer_count,
    rotary_embedding,
)
from paceline_engine.models.heads.layers import Layer, layer_config, rms_norm

_LARGEST_BLOCK = 64
# Options of DFlash's successors, and of variants that only vLLM runs.
_UNSUPPORTED = (
    "conv_kernel_size",
    "selector_rank",
    "markov_rank",
    "sample_from_anchor",
    "projector_type",
    "shift_label",
    "use_swa",
    "attention_value_scale",
    "attention_sink_bias",
    "add_swa_attention_sink_bias",
)


class DFlash(Head):
    """A block's rows see each other, but the kernels' attention is causal. So a block of n takes 2n - 1 rows.

    The first n - 1 are a chain, which stores the keys and values of all but the block's last row. The other n
    are siblings under that chain. Each has one row's query, and the last row's key and value.
    """

    style = "block"

    def __init__(self, fields: Fields, target: Any) -> None:
        super().__init__()
        flat, layers = not fields.get("transformer_layer_config"), layer_count(target)
        # speculators goes by `layer_types` alone, but Qwen3's config drops the window without this option.
        own_fields = fields if flat else {"use_sliding_window": True, **fields["transformer_layer_config"]}
        config = layer_config(own_fields, "qwen3")
        options = {**fields, **(fields.get("dflash_config") or {})}
        if unsupported := next((name for name in _UNSUPPORTED if options.get(name)), None):
            raise ModelError(f"it sets {unsupported}, which is not supported")
        self.embedding_size = self.state_size = self.logit_inputs = width = config.hidden_size
        check_equal("a hidden size", width, target.config.hidden_size)
        check_equal("a vocabulary", config.vocab_size, target.config.vocab_size)
        check_equal("a layer count", fields.get("num_target_layers", layers), layers)
        taps = checked_taps(_taps(options, config.num_hidden_layers, layers), target)
        # Its authors read transformers' `hidden_states`, the last of which has passed the final norm.
        self.taps = [final_tap(target) if flat and tap == layers else tap for tap in taps]
        self.block_size = options.get("block_size", 16 if flat else 8)
        self.mask_token = options["mask_token_id"]
        if type(self.block_size) is not int or not 2 <= self.block_size <= _LARGEST_BLOCK:
            raise ModelError(f"its block_size of {self.block_size!r} is not from 2 to {_LARGEST_BLOCK}")
        if type(self.mask_token) is not int or not 0 <= self.mask_token < config.vocab_size:
            raise ModelError(f"its mask_token_id of {self.mask_token!r} is not in the target's vocabulary")
        if (vocabulary := fields.get("draft_vocab_size") or config.vocab_size) < config.vocab_size:
            self.output_name, self.draft_vocabulary = "lm_head", vocabulary
        self.logit_scale = options.get("output_multiplier") or 1.0
        self.logit_softcap = options.get("final_logit_softcapping") or 0.0
        self._embedding_scale = options.get("input_embedding_scale") or 1.0

        self.fc = nn.Linear(width * len(self.taps), width, bias=False)
        self.hidden_norm, self.norm = rms_norm(config), rms_norm(config)
        self.caches = range(config.num_hidden_layers)
        own = [Layer(config, index, width) for index in self.caches]
        self.layers: Any = nn.ModuleList(own)
        self._causal = [_is_causal(options, layer.self_attn.slides) for layer in own]
        self.rotary = rotary_embedding(Qwen3RotaryEmbedding, config)

    def read(self, taps: Sequence[torch.Tensor], positions: torch.Tensor) -> torch.Tensor:
        states: torch.Tensor = self.hidden_norm(self.fc(torch.cat(list(taps), 1)))
        return states

    def store(self, embeddings: torch.Tensor, states: torch.Tensor, positions: torch.Tensor) -> None:
        angles = self.rotary(states, positions[None])
        for layer in self.layers:
            layer.self_attn.store(states, angles)

    def forward(
        self, embeddings: torch.Tensor, states: torch.Tensor, positions: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Each 2n - 1 rows start with a block's inputs, and end with its outputs. Other rows are padding."""
        size, rows = self.block_size, len(embeddings)
        if not (blocks := rows // (2 * size - 1)):
            return states, states

        def take(x: torch.Tensor, part: slice) -> torch.Tensor:
            return torch.unflatten(x[: blocks * (2 * size - 1)], 0, (blocks, -1))[:, part].flatten(0, 1)

        def spread(x: torch.Tensor, *, last_only: bool = False) -> torch.Tensor:
            x = x.unflatten(0, (blocks, size))
            x = torch.cat([x[:, :-1], x[:, -1:].expand_as(x) if last_only else x], 1).flatten(0, 1)
            return F.pad(x, (0, 0) * (x.ndim - 1) + (0, rows - len(x)))

        x = take(embeddings, slice(size)) * self._embedding_scale
        angles = self.rotary(x, take(positions, slice(size))[None])
        for layer, causal in zip(self.layers, self._causal, strict=True):
            attention, normalised = layer.self_attn, layer.input_layernorm(x)
            keys, values = (
                spread(each, last_only=True) for each in attention.keys_and_values(normalised, angles)
            )
            queries = spread(attention.queries(normalised, angles), last_only=causal)
            attended = attention.attend(queries, keys, values)
            x = layer.finish(x, take(attended, slice(size) if causal else slice(-size, None)))
        return states, spread(self.norm(x))


def _taps(options: Fields, own_layers: int, layers: int) -> Sequence[int]:
    """DFlash's authors number a layer's output, and speculators a layer's input."""
    if options.get("transformer_layer_config"):
        return list(options["aux_hidden_state_layer_ids"])
    spread = [round(1 + index * (layers - 4) / max(1, own_layers - 1)) for index in range(own_layers)]
    outputs = options.get("target_layer_ids") or (spread if own_layers > 1 else [layers // 2])
    return [layer + 1 for layer in outputs]


def _is_causal(options: Fields, slides: bool) -> bool:
    stated = (options.get(name) for name in ("is_causal", "causal"))
    usual = slides and not options.get("sliding_window_non_causal")
    return next((bool(each) for each in stated if each is not None), usual)
