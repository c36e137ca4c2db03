"""Multi-token prediction: one more layer of the target's own kind, which is stored in the target's files."""

import copy
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from paceline_engine.models.blocks import Decoder
from paceline_engine.models.families import family_of
from paceline_engine.models.family import MtpLayout
from paceline_engine.models.heads.base import Head, final_tap, layer_count


class Mtp(Head):
    """Deeper guesses run the same layer again, so a checkpoint's further MTP layers are not used."""

    def __init__(self, layout: MtpLayout, target: Any) -> None:
        super().__init__()
        config, decoder, layers = copy.deepcopy(target.config), target.get_decoder(), layer_count(target)
        self._names = {name: stored.format(layers=layers) for name, stored in layout.names.items()}
        self.taps = [final_tap(target)]
        self.embedding_size = self.state_size = self.logit_inputs = width = config.hidden_size
        self.embedding_norm, self.hidden_norm, self.norm = (
            type(decoder.norm)(width, config.rms_norm_eps) for _ in range(3)
        )
        self.projection = nn.Linear(2 * width, width, bias=False)
        if kinds := getattr(config, "layer_types", None):
            config.layer_types = [*kinds, "full_attention"]
        self.layer: Any = type(decoder.layers[0])(config, layers)
        self.rotary = copy.deepcopy(decoder.rotary_emb)
        self._family, self._config = family_of(target), config
        self._mixer = self._family.mixers.get(type(self.layer.self_attn).__name__)

    def adapt(self) -> None:
        if self._mixer:
            self.layer.self_attn = self._mixer(self.layer.self_attn, 0, 1)

    def as_decoder(self, final_norm: nn.Module) -> Decoder | None:
        """Its layer and one of its norms, as the target's family describes such a model."""
        parts = SimpleNamespace(layers=[self.layer], norm=final_norm, rotary_emb=self.rotary)
        return self._family.decoder(SimpleNamespace(model=parts, config=self._config))

    def read(self, taps: Sequence[torch.Tensor], positions: torch.Tensor) -> torch.Tensor:
        return taps[0]

    def store(self, embeddings: torch.Tensor, states: torch.Tensor, positions: torch.Tensor) -> None:
        x, options = self._inputs(embeddings, states, positions)
        self.layer.self_attn(self.layer.input_layernorm(x), **options)

    def forward(
        self, embeddings: torch.Tensor, states: torch.Tensor, positions: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        x, options = self._inputs(embeddings, states, positions)
        out = self.norm(self.layer(x, **options))[0]
        return out, out

    def stored_name(self, name: str) -> str:
        module, dot, rest = name.partition(".")
        return self._names[module] + dot + rest

    def _inputs(
        self, embeddings: torch.Tensor, states: torch.Tensor, positions: torch.Tensor
    ) -> tuple[torch.Tensor, dict[str, Any]]:
        x = self.projection(torch.cat([self.embedding_norm(embeddings), self.hidden_norm(states)], 1))[None]
        return x, {"position_embeddings": self.rotary(x, positions[None]), "attention_mask": None}
