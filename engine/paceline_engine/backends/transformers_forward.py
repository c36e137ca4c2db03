"""The forward pass for any architecture: transformers' modules, with a backend's products and attention."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from paceline_engine.backends.attention import (
    IMPLEMENTATION,
    Attention,
    attending,
)
from paceline_engine.backends.base import Backend
from paceline_engine.backends.module_loading import CacheProbe, load_weights
from paceline_engine.batch import Batch, Span
from paceline_engine.cache.pool import KVPool
from paceline_engine.errors import ModelError
from paceline_engine.models.families import family_of
from paceline_engine.models.projections import MissingLayer, modules_of
from paceline_engine.parallel.sharding import PreviousStage
from paceline_engine.tree import ROOT


class TransformersForward:
    def __init__(self, model: Any, backend: Backend, activations: torch.dtype) -> None:
        self._model = model
        self._backend, self._device = backend, backend.device
        self.activations = activations
        self.hidden_size = model.config.get_text_config().hidden_size
        self._previous_stages = [module for _, module in modules_of(model, PreviousStage)]
        self.table = model.get_input_embeddings()
        load_weights(model, backend, self.activations, model.get_output_embeddings(), self.table)
        self._tapped = _hook_taps(model, backend.taps)
        tensors = {tensor.data_ptr(): tensor.nbytes for tensor in (*model.parameters(), *model.buffers())}
        self.weight_bytes = sum(tensors.values())
        probe = CacheProbe()
        hidden = torch.zeros(2, self.hidden_size, dtype=self.activations, device=self._device)
        self._call(Batch([Span([0, 0], 0, [])]), probe, hidden)
        self.tap_count = len(self._tapped)
        if not probe.specs and not family_of(model).mixers:
            raise ModelError("it has no attention that transformers lets a server replace")
        self.cache_specs, self.query_heads = probe.specs, probe.query_heads

    @property
    def tapped(self) -> list[torch.Tensor]:
        return list(self._tapped.values())

    def attach(self, pool: KVPool) -> None:
        self._pool = pool

    def __call__(self, batch: Batch, hidden: torch.Tensor | None = None) -> torch.Tensor:
        return self._call(batch, self._backend.attention(self._pool, batch), hidden)

    @torch.inference_mode()
    def self_check(self) -> None:
        """Raises ModelError unless a batch with a tree in it gives the logits of the model's own passes."""
        self.attach(self._backend.new_pool(self.cache_specs, 2, self.activations))
        paged = self(Batch([Span([3, 1, 2], 0, [0]), Span([2, 0, 1, 3, 2], 0, [1], (ROOT, ROOT, 1))]))
        self._model.config._attn_implementation = "eager"
        sequences = (torch.tensor([tokens], device=self._device) for tokens in ([3, 1, 2], [2, 0, 3, 2]))
        plain = torch.stack([self._model(ids, use_cache=False).logits[0, -1] for ids in sequences]).float()
        tolerance = (1e-3 if self.activations == torch.float32 else 5e-2) * (1 + plain.abs().max())
        if paged.shape != plain.shape or not (paged - plain).abs().max() <= tolerance:
            raise ModelError(
                "its output over paged attention differs from its own: it mixes tokens outside attention, "
                "or its weights give NaN"
            )

    @torch.inference_mode()
    def layers(
        self, tokens: torch.Tensor, positions: torch.Tensor, attention: Attention, hidden: torch.Tensor | None
    ) -> torch.Tensor:
        """Every row's hidden state; on the last stage, after the final norm."""
        with attending(attention):
            output = self._model.get_decoder()(**self._inputs(tokens, positions, hidden))
        self._output_type = type(output)
        last: torch.Tensor = output.last_hidden_state
        return last[0]

    @torch.inference_mode()
    def head(self, hidden: torch.Tensor) -> torch.Tensor:
        """The logits of what `layers` gave. Families scale and cap them in ways of their own.

        So this runs the whole model, with a decoder that returns `hidden` at once.
        """
        decoder = self._model.get_decoder()
        decoder.forward = lambda *arguments, **options: self._output_type(last_hidden_state=hidden[None])
        try:
            logits: torch.Tensor = self._model(inputs_embeds=hidden[None], use_cache=False).logits
        finally:
            del decoder.forward
        return logits[0]

    @torch.inference_mode()
    def _call(self, batch: Batch, attention: Attention, hidden: torch.Tensor | None) -> torch.Tensor:
        arrays = batch.tokens, batch.positions, batch.output_rows
        tokens, positions, output_rows = (torch.from_numpy(each).to(self._device) for each in arrays)
        if not self._backend.group.parallel.last_stage:
            return self.layers(tokens, positions, attention, hidden)
        if self._backend.taps:  # given `logits_to_keep`, Gemma 4's last layers would skip the other rows
            return self.head(self.layers(tokens, positions, attention, hidden)[output_rows])
        with attending(attention):
            output = self._model(**self._inputs(tokens, positions, hidden), logits_to_keep=output_rows)
        logits: torch.Tensor = output.logits
        return logits[0]

    def _inputs(
        self, tokens: torch.Tensor, positions: torch.Tensor, hidden: torch.Tensor | None
    ) -> dict[str, Any]:
        self._model.config._attn_implementation = IMPLEMENTATION
        for stage in self._previous_stages:
            stage.output = None if hidden is None else hidden[None]
        return {"input_ids": tokens[None], "position_ids": positions[None], "use_cache": False}


def _hook_taps(model: Any, taps: Sequence[int]) -> dict[int, torch.Tensor]:
    """Returns where each forward pass will leave the hidden states of this stage's taps."""
    tapped: dict[int, torch.Tensor] = {}

    def keep_input(tap: int, module: nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        tapped[tap] = inputs[0][0].clone()  # some layers add to it in place

    def keep_output(tap: int, module: nn.Module, inputs: object, output: torch.Tensor) -> None:
        tapped[tap] = output[0]

    for tap in taps:
        layers = model.get_submodule(family_of(model).layers)
        module = layers[tap] if tap < len(layers) else model.get_submodule(family_of(model).after_layers[0])
        if isinstance(module, MissingLayer):
            continue
        if tap <= len(layers):
            module.register_forward_pre_hook(partial(keep_input, tap))
        else:
            module.register_forward_hook(partial(keep_output, tap))
    return tapped
