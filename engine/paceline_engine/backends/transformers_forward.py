"""The forward pass for any architecture: transformers' modules, with a backend's products and attention."""

from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.utils.logging import tqdm

from paceline_engine.backends.attention import (
    IMPLEMENTATION,
    Attention,
    LayerInput,
    RecurrentLayer,
    attending,
)
from paceline_engine.backends.base import Backend
from paceline_engine.batch import Batch, Span
from paceline_engine.cache.pool import KVPool
from paceline_engine.cache.specs import AttentionSpec, CacheSpec
from paceline_engine.errors import ModelError
from paceline_engine.models.families import family_of
from paceline_engine.models.family import configured_window
from paceline_engine.models.latent import Expansion, LatentAttention
from paceline_engine.models.mixers import RankSum, Recurrence
from paceline_engine.models.projections import Experts, Projection, modules_of
from paceline_engine.parallel.sharding import PreviousStage, VocabParallelEmbedding
from paceline_engine.tree import ROOT


class TransformersForward:
    def __init__(self, model: PreTrainedModel, backend: Backend, activations: torch.dtype) -> None:
        self._model: Any = model
        self._backend, self._device = backend, backend.device
        self.activations = activations
        self.hidden_size = model.config.get_text_config().hidden_size
        self._previous_stages = [module for _, module in modules_of(model, PreviousStage)]
        _load_weights(model, backend, self.activations)
        tensors = {tensor.data_ptr(): tensor.nbytes for tensor in (*model.parameters(), *model.buffers())}
        self.weight_bytes = sum(tensors.values())
        probe = _CacheProbe()
        hidden = torch.zeros(2, self.hidden_size, dtype=self.activations, device=self._device)
        self._call(Batch([Span([0, 0], 0, [])]), probe, hidden)
        if not probe.specs and not family_of(model).mixers:
            raise ModelError("it has no attention that transformers lets a server replace")
        self.cache_specs, self.query_heads = probe.specs, probe.query_heads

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


class _CacheProbe:
    """Learns each layer's cache from a forward pass, because configs name the shapes in too many ways.

    Each call of attention gets a cache, so a layer that reuses another layer's keys stores them again.
    """

    def __init__(self) -> None:
        self.specs: list[CacheSpec] = []
        self.query_heads: list[int] = []

    def attend(self, layer: LayerInput) -> torch.Tensor:
        kv_heads, sizes = layer.key.shape[1], (layer.key.shape[2], layer.value.shape[2])
        window = layer.stated_window or configured_window(layer.module)
        self.specs.append(AttentionSpec(kv_heads, *sizes, window, isinstance(layer.module, LatentAttention)))
        self.query_heads.append(layer.query.shape[1])
        return layer.query.new_zeros(*layer.query.shape[:2], sizes[1])

    def recur(self, index: int, layer: Recurrence, inputs: torch.Tensor) -> torch.Tensor:
        self.specs.append(layer.spec)
        self.query_heads.append(0)
        return inputs.new_zeros(len(inputs), layer.spec.output_size)


def _load_weights(model: Any, backend: Backend, dtype: torch.dtype) -> None:
    """Replaces the placeholders with the backend's modules. All is copied, so that the files can close."""

    def all_reduce(module: nn.Module, inputs: object, output: torch.Tensor) -> torch.Tensor:
        return backend.group.all_reduce_sum(output)

    _move(model, backend.device, dtype)
    for _, expansion in modules_of(model, Expansion):
        expansion.load(backend.device, dtype)
    experts = [name for name, _ in modules_of(model, Experts)]
    in_experts = tuple(f"{name}." for name in experts)
    linears = [name for name, _ in modules_of(model, Projection) if not name.startswith(in_experts)]
    head, table, embedding = model.get_output_embeddings(), model.get_input_embeddings(), None
    for name in tqdm(linears + experts, desc="Packing weights", leave=False):
        placeholder = model.get_submodule(name)
        if isinstance(placeholder, Experts):
            module = backend.experts(placeholder)
        elif placeholder is head and isinstance(table, VocabParallelEmbedding):
            module, embedding = backend.head_and_embedding(head, table.rows)
        else:
            module = (backend.head if placeholder is head else backend.linear)(placeholder)
        if any(projection.row_parallel for _, projection in modules_of(placeholder, Projection)):
            module.register_forward_hook(all_reduce)
        model.set_submodule(name, module)
    for name, recurrence in modules_of(model, Recurrence):
        model.set_submodule(name, RecurrentLayer(recurrence))
    for _, total in modules_of(model, RankSum):
        total.register_forward_hook(all_reduce)
    for _, each in modules_of(model, VocabParallelEmbedding):
        each.fill((each is table and embedding) or backend.embedding(each.rows), backend.group, dtype)


def _move(model: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """Copies the remaining tensors to the device. None is narrowed, so rotary frequencies stay in fp32."""

    def moved(tensor: torch.Tensor) -> torch.Tensor:
        widened = dtype == torch.float32 and tensor.is_floating_point()
        return tensor.to(device, dtype if widened else None, copy=True)

    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            setattr(module, name, nn.Parameter(moved(parameter), requires_grad=False))
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, moved(buffer))
