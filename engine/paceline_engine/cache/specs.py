"""What each layer keeps between steps. A spec gives shapes; the backend chooses their order in memory."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar, TypeAlias

import torch

from paceline_engine.cache.pages import PAGE_SIZE

LAYER_TYPES = {"full_attention", "sliding_attention"}  # those of a config's `layer_types` that need no mixer
STATE_NODES = 32  # the most nodes of a tree on a model with recurrent layers


@dataclass(frozen=True)
class AttentionSpec:
    kv_heads: int
    key_size: int
    value_size: int
    window: int | None  # how many positions a sliding layer sees; None for full attention
    latent: bool = False  # a value is the start of its key, and is not stored again

    def token_shapes(self) -> dict[str, tuple[int, int]]:
        """The (heads, size) of each tensor that the layer stores for one token, by name."""
        values = {} if self.latent else {"values": (self.kv_heads, self.value_size)}
        return {"keys": (self.kv_heads, self.key_size)} | values

    def state_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each fp32 tensor that the layer stores for one sequence, by name."""
        return {}


@dataclass(frozen=True)
class RecurrentSpec:
    """A causal convolution of each channel and then, if it has heads, a linear recurrence.

    With heads, the channels are queries, keys and values, in that order. A token's input is its channels,
    each head's time step and, under the delta rule, each head's strength. models/mixers.py has the formulas.
    """

    channels: int
    taps: int
    heads: int = 0
    key_heads: int = 0  # each serves an equal number of consecutive heads
    key_size: int = 0
    value_size: int = 0
    delta: bool = False
    window: ClassVar[None] = None

    @property
    def input_size(self) -> int:
        return self.channels + self.heads * (1 + self.delta)

    @property
    def output_size(self) -> int:
        return self.heads * self.value_size or self.channels

    def token_shapes(self) -> dict[str, tuple[int, int]]:
        return {}

    def state_shapes(self) -> dict[str, tuple[int, ...]]:
        return {
            "history": (self.taps - 1, self.channels),  # of the last tokens, before the convolution
            "matrices": (self.heads, self.key_size, self.value_size),
            "inputs": (STATE_NODES, self.input_size),  # of the last step's tree
        }


CacheSpec: TypeAlias = AttentionSpec | RecurrentSpec


def page_bytes(specs: Iterable[CacheSpec], dtype: torch.dtype) -> int:
    """Of one page in all the layers."""
    values = sum(math.prod(shape) for spec in specs for shape in spec.token_shapes().values())
    return values * PAGE_SIZE * dtype.itemsize


def state_bytes(specs: Iterable[CacheSpec]) -> int:
    """Of one state in all the layers."""
    return 4 * sum(math.prod(shape) for spec in specs for shape in spec.state_shapes().values())
