"""A draft head's forward pass: its torch modules, with a backend's products and attention."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from paceline_engine.backends.attention import IMPLEMENTATION, Attention, LayerInput, attending
from paceline_engine.backends.base import Backend
from paceline_engine.backends.module_loading import CacheProbe, load_weights
from paceline_engine.backends.reference.attention import write_cache
from paceline_engine.batch import Batch
from paceline_engine.cache.pages import PAGE_SIZE
from paceline_engine.cache.pool import KVPool
from paceline_engine.cache.specs import AttentionSpec, CacheSpec
from paceline_engine.models.heads.base import Head
from paceline_engine.models.mixers import Recurrence


class HeadForward:
    """A row's input is an embedding and then a state. Its output is a state and then the logits' input."""

    def __init__(self, head: Head, output: nn.Module, backend: Backend, activations: torch.dtype) -> None:
        self.head, self.output, self._backend, self.activations = head, output, backend, activations
        self.hidden_size = head.embedding_size + head.state_size
        self.weight_bytes, self.tap_count, self.tapped = 0, 0, list[torch.Tensor]()
        modules = nn.ModuleList([head, output])
        load_weights(modules, backend, activations)
        for parameter in modules.parameters():
            parameter.data = parameter.data.to(activations)
        for module in modules.modules():
            if config := getattr(module, "config", None):
                config._attn_implementation = IMPLEMENTATION

        probe, rows = CacheProbe(), 2 * head.block_size - 1
        inputs = torch.zeros(rows, self.hidden_size, dtype=activations, device=backend.device)
        self.layers(inputs, torch.arange(rows, device=backend.device), probe)
        first_calls = [head.caches.index(cache) for cache in range(max(head.caches) + 1)]
        self.cache_specs: list[CacheSpec] = [probe.specs[call] for call in first_calls]
        self.query_heads = [probe.query_heads[call] for call in first_calls]

    @property
    def page_specs(self) -> list[CacheSpec]:
        """As they count in the memory budget: a head's sliding layers keep all their pages."""
        return [replace(spec, window=None) for spec in self.cache_specs if isinstance(spec, AttentionSpec)]

    def attach(self, pool: KVPool) -> None:
        self._pool = pool

    def __call__(self, batch: Batch, hidden: torch.Tensor | None = None) -> torch.Tensor:
        assert hidden is not None
        positions = torch.from_numpy(batch.positions).to(hidden.device)
        outputs = self.layers(hidden, positions, self._backend.attention(self._pool, batch))
        return outputs[torch.from_numpy(batch.output_rows)]

    @torch.inference_mode()
    def layers(self, inputs: torch.Tensor, positions: torch.Tensor, attention: Attention) -> torch.Tensor:
        size = self.head.embedding_size
        with attending(attention, self.head.caches):
            return torch.cat(self.head(inputs[:, :size], inputs[:, size:], positions), 1)

    @torch.inference_mode()
    def read(self, batch: Batch, taps: Sequence[torch.Tensor]) -> torch.Tensor:
        with self._backend.using_kernels():
            return self.head.read(taps, self._backend.upload(batch.positions))

    @torch.inference_mode()
    def store(self, batch: Batch, embeddings: torch.Tensor, states: torch.Tensor) -> None:
        """Fills the batch's slots, and computes nothing else."""
        indices = np.stack([batch.positions, *np.divmod(batch.slots, PAGE_SIZE)])
        positions, pages, slots = self._backend.upload(indices)
        with self._backend.using_kernels(), attending(_Storing(self._pool, pages, slots)):
            self.head.store(embeddings, states, positions)


class _Storing:
    """Attention that only stores the keys and values."""

    def __init__(self, pool: KVPool, pages: torch.Tensor, slots: torch.Tensor) -> None:
        self._pool, self._places = pool, (pages, slots)

    def attend(self, layer: LayerInput) -> torch.Tensor:
        write_cache(self._pool.layers[layer.index], self._places, layer)
        return layer.query.new_zeros(*layer.query.shape[:2], layer.value.shape[2])

    def recur(self, index: int, layer: Recurrence, inputs: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError("no head has a recurrent layer")
