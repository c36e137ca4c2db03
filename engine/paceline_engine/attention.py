"""Paged tree attention, as a function that transformers' models call."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import torch
from torch import nn
from transformers import AttentionInterface

from paceline_engine.errors import ModelError
from paceline_engine.kernels import native
from paceline_engine.kv import KVPool, KVShape
from paceline_engine.pages import PAGE_SIZE, pages_for
from paceline_engine.step import Span, native_batch
from paceline_engine.tree import ROOT

IMPLEMENTATION = "paceline"

# Arguments that models pass down to attention and that do not change its result.
_IRRELEVANT = {
    "cache_position",
    "dropout",
    "logits_to_keep",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
    "position_ids",
    "return_dict",
    "use_cache",
}


@dataclass(frozen=True)
class LayerInput:
    """One layer's call. The tensors are [rows, heads, size]."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    scale: float
    window: int | None
    softcap: float | None


class Attender(Protocol):
    def attend(self, layer: LayerInput) -> torch.Tensor: ...


# Not a keyword argument of the model, because some models drop those that they do not know.
_attender: ContextVar[Attender] = ContextVar("attender")


@contextmanager
def attending(attender: Attender) -> Iterator[None]:
    token = _attender.set(attender)
    try:
        yield
    finally:
        _attender.reset(token)


def _attention(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    others["attention_mask"] = attention_mask
    if unknown := [name for name, given in others.items() if given is not None and name not in _IRRELEVANT]:
        raise ModelError(
            f"its attention takes {', '.join(unknown)}, which paged attention does not implement"
        )
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    layer = LayerInput(query, key, value, scale, sliding_window or _configured_window(module), softcap)
    return _attender.get().attend(layer)[None], None


AttentionInterface.register(IMPLEMENTATION, _attention)


def _configured_window(module: Any) -> int | None:
    """Some models, such as Qwen2-MoE, leave their window to the mask and do not pass it."""
    config = getattr(module, "config", None)
    # A config keeps any key that its file has, but the model reads only those that its class declares.
    if not hasattr(type(config), "sliding_window"):
        return None
    kinds = getattr(config, "layer_types", None)
    sliding = not kinds or kinds[module.layer_idx] == "sliding_attention"
    return getattr(config, "sliding_window", None) if sliding else None


class ShapeProbe:
    """Learns the shape of the KV cache from a forward pass; configs name it in too many ways."""

    def __init__(self) -> None:
        self._layers: list[tuple[int, int, int]] = []

    def attend(self, layer: LayerInput) -> torch.Tensor:
        self._layers.append((layer.key.shape[1], layer.key.shape[2], layer.value.shape[2]))
        return layer.query.new_zeros(*layer.query.shape[:2], layer.value.shape[2])

    def shape(self) -> KVShape:
        if not self._layers:
            raise ModelError("it has no attention that transformers lets a server replace")
        if len(set(self._layers)) > 1:
            raise ModelError("its layers differ in the number or size of their KV heads")
        return KVShape(len(self._layers), *self._layers[0])


class PagedStep:
    """Attention for one forward pass. The torch form is the oracle for the native one."""

    def __init__(self, pool: KVPool, spans: Sequence[Span], use_native: bool) -> None:
        self._layers = zip(pool.keys, pool.values, strict=True)
        self._spans = spans
        self._device = pool.keys.device
        self._batch = native_batch(spans) if use_native else None

    def attend(self, layer: LayerInput) -> torch.Tensor:
        keys, values = next(self._layers)
        heads, size = layer.query.shape[1:]
        if self._batch is None or layer.softcap or size % 16 or size != layer.value.shape[2]:
            return self._attend_in_torch(layer, keys, values)
        out = torch.empty(layer.query.shape)
        qkv = torch.cat([layer.query, layer.key, layer.value], dim=1).contiguous()
        paged = native.attention(keys.numpy(), values.numpy(), heads, layer.scale, layer.window or 0)
        native.attend(paged, self._batch, qkv.numpy(), out.numpy())
        return out

    @cached_property
    def _views(self) -> list["_SpanView"]:
        return [_SpanView(span, self._device) for span in self._spans]

    def _attend_in_torch(self, layer: LayerInput, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        sizes = [len(span.tokens) for span in self._spans]
        parts = zip(*(part.split(sizes) for part in (layer.query, layer.key, layer.value)), strict=True)
        keys, limit = keys.transpose(2, 3), torch.finfo(keys.dtype).max
        results = []
        for view, (query, key, value) in zip(self._views, parts, strict=True):
            seen = []
            for cache, new in ((keys, key), (values, value)):
                cache[:, view.new_pages, view.new_slots] = (
                    new.clamp(-limit, limit).transpose(0, 1).to(cache.dtype)
                )
                seen.append(cache[:, view.pages].flatten(1, 2)[:, : view.end].float())
            grouped = query.float().unflatten(1, (len(keys), -1))
            scores = torch.einsum("rhgd,hsd->hgrs", grouped, seen[0]) * layer.scale
            if layer.softcap:
                scores = torch.tanh(scores / layer.softcap) * layer.softcap
            visible = view.visible & (view.distance < layer.window) if layer.window else view.visible
            weights = scores.masked_fill(~visible, -torch.inf).softmax(dim=-1)
            results.append(torch.einsum("hgrs,hsd->rhgd", weights, seen[1]).flatten(1, 2))
        return torch.cat(results).to(layer.query.dtype)


class _SpanView:
    """A span as index tensors, shared by the layers of a step."""

    def __init__(self, span: Span, device: torch.device) -> None:
        self.end = span.end
        self.pages = torch.tensor(span.pages[: pages_for(span.end)], device=device)
        slots = torch.arange(span.start, span.end, device=device)
        self.new_pages, self.new_slots = self.pages[slots // PAGE_SIZE], slots % PAGE_SIZE
        positions = torch.tensor(span.positions(), device=device)
        self.distance = positions[span.start :, None] - positions  # [rows, slots]

        ancestry = torch.eye(len(span.parents), dtype=torch.bool)
        for node, parent in enumerate(span.parents):
            if parent != ROOT:
                ancestry[node] |= ancestry[parent]
        new_nodes = min(len(span.parents), len(span.tokens))
        self.visible = self.distance >= 0
        if new_nodes:
            self.visible[-new_nodes:, span.trunk :] = ancestry[-new_nodes:].to(device)
