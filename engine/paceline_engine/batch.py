"""The input of a forward pass. Prefill, plain decoding and verification are all spans."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from paceline_engine.cache.pages import pages_for
from paceline_engine.tree import depths


@dataclass(frozen=True, slots=True)
class Span:
    """One sequence's part of a step: `tokens` go into its KV slots from `start` on.

    The last len(parents) slots, new or already cached, form a tree under the slot before them. The slots
    before the tree are the trunk, in which slot and position are the same.
    """

    tokens: Sequence[int]
    start: int
    pages: Sequence[int]
    parents: Sequence[int] = ()
    outputs: int = 1  # how many of the last tokens need logits

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def trunk(self) -> int:
        return self.end - len(self.parents)

    def positions(self, first: int = 0) -> list[int]:
        """The position of every slot from `first` to the end."""
        nodes = depths(self.parents)[max(0, first - self.trunk) :]
        return [*range(first, self.trunk), *(self.trunk - 1 + depth for depth in nodes)]


def token_ids(spans: Sequence[Span]) -> list[int]:
    return [token for span in spans for token in span.tokens]


def output_rows(spans: Sequence[Span]) -> list[int]:
    rows: list[int] = []
    end = 0
    for span in spans:
        end += len(span.tokens)
        rows += range(end - span.outputs, end)
    return rows


def native_batch(spans: Sequence[Span]) -> NDArray[np.int32]:
    """The spans as the native kernels read them."""
    flat: list[int] = []
    for span in spans:
        flat += (len(span.tokens), span.start, len(span.parents))
        flat += span.pages[: pages_for(span.end)]
        flat += span.parents
    return np.array(flat, dtype=np.int32)
