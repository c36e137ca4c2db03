"""Paged tree attention and recurrent layers, as transformers' models call them."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import count
from typing import Any, Protocol

import torch
from torch import nn
from transformers import AttentionInterface

from paceline_engine.errors import ModelError
from paceline_engine.models.mixers import Recurrence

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

    index: int  # among this rank's layers
    module: nn.Module
    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    scale: float
    softcap: float | None
    stated_window: int | None  # not every model passes it, so backends use the cache spec's
    sinks: torch.Tensor | None = None  # for each head, a score that joins the softmax and has no value


class Attention(Protocol):
    """For one forward pass."""

    def attend(self, layer: LayerInput) -> torch.Tensor: ...

    def recur(self, index: int, layer: Recurrence, inputs: torch.Tensor) -> torch.Tensor:
        """Both kinds of layer share one count, so `index` is that of the pool's layer."""


# Not a keyword argument of the model, because some models drop those that they do not know.
_current: ContextVar[tuple[Attention, Iterator[int]]] = ContextVar("attention")


@contextmanager
def attending(attention: Attention, caches: Iterable[int] | None = None) -> Iterator[None]:
    """`caches` has the pool's layer for each call. By default each call has the next."""
    token = _current.set((attention, count() if caches is None else iter(caches)))
    try:
        yield
    finally:
        _current.reset(token)


class RecurrentLayer(nn.Module):
    def __init__(self, weights: Recurrence) -> None:
        super().__init__()
        self.weights = weights

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        attention, indices = _current.get()
        return attention.recur(next(indices), self.weights, inputs)


def _attention(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    others["attention_mask"] = attention_mask
    if unknown := [name for name, given in others.items() if given is not None and name not in _IRRELEVANT]:
        raise ModelError(
            f"its attention takes {', '.join(unknown)}, which paged attention does not implement"
        )
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    attention, indices = _current.get()
    layer = LayerInput(next(indices), module, query, key, value, scale, softcap, sliding_window, s_aux)
    return attention.attend(layer)[None], None


AttentionInterface.register(IMPLEMENTATION, _attention)
