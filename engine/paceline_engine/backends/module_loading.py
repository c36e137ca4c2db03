"""Makes torch modules ready to run on a backend: gives them its products, and finds their caches."""

from typing import Any

import torch
from torch import nn
from transformers.utils.logging import tqdm

from paceline_engine.backends.attention import LayerInput, RecurrentLayer
from paceline_engine.backends.base import Backend
from paceline_engine.cache.specs import AttentionSpec, CacheSpec
from paceline_engine.models.family import configured_window
from paceline_engine.models.latent import Expansion, LatentAttention
from paceline_engine.models.mixers import RankSum, Recurrence
from paceline_engine.models.projections import Experts, Projection, modules_of
from paceline_engine.parallel.sharding import VocabParallelEmbedding


class CacheProbe:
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


def load_weights(
    model: Any, backend: Backend, dtype: torch.dtype, head: Any = None, table: nn.Module | None = None
) -> None:
    """Replaces the placeholders with the backend's modules. All is copied, so that the files can close.

    `head` and `table` are the model's output and input embeddings, which may share their weights.
    """

    def all_reduce(module: nn.Module, inputs: object, output: torch.Tensor) -> torch.Tensor:
        return backend.group.all_reduce_sum(output)

    _move(model, backend.device, dtype)
    for _, expansion in modules_of(model, Expansion):
        expansion.load(backend.device, dtype)
    experts = [name for name, _ in modules_of(model, Experts)]
    in_experts = tuple(f"{name}." for name in experts)
    linears = [name for name, _ in modules_of(model, Projection) if not name.startswith(in_experts)]
    embedding = None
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
