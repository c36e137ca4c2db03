"""Gemma 4's assistant. It attends to the keys and values of two of the target's layers, and adds none."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.gemma4.modeling_gemma4 import apply_rotary_pos_emb

from paceline_engine.errors import ModelError
from paceline_engine.models.heads.base import Fields, Head, check_equal, final_tap, rotary_embedding


class Assistant(Head):
    """It computes those keys and values again from the two layers' inputs, into a cache of its own.

    So it does not matter which ranks have the target's, and nothing that it does can reach them. A state is
    the hidden state, and then the last token's keys and values: the kernels always store a row's own, so each
    draft row stands in for the last token.
    """

    style = "fixed_position"
    borrowed = ("sources.",)

    def __init__(self, fields: Fields, target: Any) -> None:
        super().__init__()
        if not target.config.model_type.startswith("gemma4"):
            raise ModelError(
                f"it is an assistant for Gemma 4, and the target is a {target.config.model_type}"
            )
        whole = AutoConfig.for_model(**fields)
        config, decoder = whole.get_text_config(), target.get_decoder()
        check_equal("a hidden size", whole.backbone_hidden_size, target.config.hidden_size)
        check_equal("a vocabulary", config.vocab_size, target.config.vocab_size)
        self.embedding_size, self.logit_inputs = whole.backbone_hidden_size, config.hidden_size
        self._embedding_scale = decoder.embed_tokens.scalar_embed_scale
        self.output_name = "model.embed_tokens" if whole.tie_word_embeddings else "lm_head"
        self.draft_vocabulary = config.vocab_size
        if whole.use_ordered_embeddings:
            self.clusters = whole.num_centroids, whole.centroid_intermediate_top_k

        stores = {
            layer.self_attn.layer_type: layer
            for layer in decoder.layers
            if layer.self_attn.store_full_length_kv
        }
        if missing := set(config.layer_types) - set(stores):
            raise ModelError(f"it reads the keys of a {missing.pop()} layer, and the target has none")
        self._kinds = sorted(set(config.layer_types))
        self.caches = [self._kinds.index(kind) for kind in config.layer_types]
        self.taps = [final_tap(target), *(stores[kind].layer_idx for kind in self._kinds)]
        sources = [_KeysAndValues(stores[kind]) for kind in self._kinds]
        self.sources: Any = nn.ModuleList(sources)
        self.target_rotary = copy.deepcopy(decoder.rotary_emb)
        for index, cache in enumerate(self.caches):
            own, source = config.per_layer_config[index], sources[cache]
            check_equal("KV heads and sizes", (own.num_key_value_heads, own.head_dim), source.shape)
        self._sizes = [self.embedding_size, *(2 * source.k_proj.outputs for source in sources)]
        self.state_size = sum(self._sizes)

        self.pre_projection = nn.Linear(2 * self.embedding_size, config.hidden_size, bias=False)
        self.post_projection = nn.Linear(config.hidden_size, self.embedding_size, bias=False)
        layers = [type(decoder.layers[0])(config, index) for index in range(config.num_hidden_layers)]
        self.layers = nn.ModuleList(layers)
        for layer in layers:
            if layer.self_attn.sliding_window:  # in transformers, its window includes both ends
                layer.self_attn.sliding_window += 1
        self.norm = type(decoder.norm)(config.hidden_size, eps=config.rms_norm_eps)
        self.rotary = rotary_embedding(type(decoder.rotary_emb), config)

    def read(self, taps: Sequence[torch.Tensor], positions: torch.Tensor) -> torch.Tensor:
        parts = [
            source(tap, self.target_rotary(tap, positions[None], kind))
            for source, tap, kind in zip(self.sources, taps[1:], self._kinds, strict=True)
        ]
        return torch.cat([taps[0], *parts], 1)

    def store(self, embeddings: torch.Tensor, states: torch.Tensor, positions: torch.Tensor) -> None:
        attention: Any = self.layers[0].self_attn
        attend = ALL_ATTENTION_FUNCTIONS[attention.config._attn_implementation]
        for keys, values in self._shared(states).values():
            attend(attention, keys, keys, values, None)  # nothing reads the queries

    def forward(
        self, embeddings: torch.Tensor, states: torch.Tensor, positions: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        hidden, shared = states[:, : self.embedding_size], self._shared(states)
        x = self.pre_projection(torch.cat([embeddings * self._embedding_scale, hidden], 1))[None]
        angles = [self.rotary(x, positions[None] + 1, kind) for kind in self._kinds]
        for layer, cache in zip(self.layers, self.caches, strict=True):
            x = layer(x, shared_kv_states=shared, position_embeddings=angles[cache])
        out = self.norm(x)[0]
        return torch.cat([self.post_projection(out), states[:, self.embedding_size :]], 1), out

    def stored_name(self, name: str) -> str:
        return f"model.{name}" if name.startswith(("layers.", "norm.")) else name

    def _shared(self, states: torch.Tensor) -> dict[str, tuple[torch.Tensor, ...]]:
        """By type of layer, the keys and the values, each [1, heads, rows, size]."""
        parts = zip(self._kinds, self.sources, states.split(self._sizes, 1)[1:], strict=True)
        return {
            kind: part.unflatten(1, (2, *source.shape)).permute(1, 2, 0, 3).split(1)
            for kind, source, part in parts
        }


class _KeysAndValues(nn.Module):
    """A copy of what one of the target's layers needs for them."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        attention = layer.self_attn
        self.shape = attention.k_proj.outputs // attention.head_dim, attention.head_dim
        self.k_proj, self.v_proj = copy.copy(attention.k_proj), copy.copy(attention.v_proj)
        self.norm, self.k_norm, self.v_norm = map(
            copy.deepcopy, (layer.input_layernorm, attention.k_norm, attention.v_norm)
        )

    def forward(self, x: torch.Tensor, angles: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
        x = self.norm(x)
        keys = self.k_proj(x).unflatten(1, self.shape)
        values = keys if self.v_proj is None else self.v_proj(x).unflatten(1, self.shape)
        keys = apply_rotary_pos_emb(self.k_norm(keys)[None], *angles, unsqueeze_dim=2)[0]
        return torch.cat([keys.flatten(1), self.v_norm(values).flatten(1)], 1)
