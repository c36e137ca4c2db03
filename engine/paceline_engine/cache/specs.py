"""What each layer keeps in the KV cache. A spec gives shapes; the backend chooses their order in memory."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeAlias

import torch

from paceline_engine.cache.pages import PAGE_SIZE

LAYER_TYPES = {"full_attention", "sliding_attention"}  # those of a config's `layer_types` that have a spec


@dataclass(frozen=True)
class AttentionSpec:
    kv_heads: int
    key_size: int
    value_size: int
    window: int | None  # how many positions a sliding layer sees; None for full attention

    def token_shapes(self) -> dict[str, tuple[int, int]]:
        """The (heads, size) of each tensor that the layer stores for one token, by name."""
        return {"keys": (self.kv_heads, self.key_size), "values": (self.kv_heads, self.value_size)}


CacheSpec: TypeAlias = AttentionSpec  # the union of all kinds; the pool needs only their `token_shapes`


def page_bytes(specs: Iterable[CacheSpec], dtype: torch.dtype) -> int:
    """Of one page in all the layers."""
    values = sum(math.prod(shape) for spec in specs for shape in spec.token_shapes().values())
    return values * PAGE_SIZE * dtype.itemsize
