"""Paged tree attention, as a function that transformers' models call."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Protocol

import torch
from torch import nn
from transformers import AttentionInterface

from paceline_engine.backends.reference.attention import LayerInput, TorchAttention
from paceline_engine.batch import Batch
from paceline_engine.cache.pool import KVPool, KVShape
from paceline_engine.errors import ModelError
from paceline_engine.kernels import native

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
    """Attention for one forward pass: native where the kernels cover the layer, and otherwise in torch."""

    def __init__(self, pool: KVPool, batch: Batch, use_native: bool) -> None:
        self._pool = pool
        self._batch = batch
        self._layer = -1
        self._use_native = use_native
        self._torch = None if use_native else TorchAttention(batch, pool.keys.device)

    def attend(self, layer: LayerInput) -> torch.Tensor:
        self._layer += 1
        pool, (heads, size) = self._pool, layer.query.shape[1:]
        if not self._use_native or layer.softcap or size % 16 or size != layer.value.shape[2]:
            self._torch = self._torch or TorchAttention(self._batch, pool.keys.device)
            return self._torch.attend(layer, pool.keys[self._layer], pool.values[self._layer])
        out = torch.empty(layer.query.shape)
        qkv = torch.cat([layer.query, layer.key, layer.value], dim=1).contiguous()
        paged = native.attention(*pool.arrays(self._layer), heads, layer.scale, layer.window or 0)
        native.attend(paged, self._batch.native_layout, qkv.numpy(), out.numpy())
        return out
