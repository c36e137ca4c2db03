"""The input and output of a forward pass. Prefill, plain decoding and verification are all spans."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, chain
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from paceline_engine.cache.pages import PAGE_SIZE, StateUse, pages_for
from paceline_engine.cache.pool import KVPool
from paceline_engine.cache.specs import CacheSpec
from paceline_engine.tree import depths

# A prompt's logprobs need logits for every token, so a step takes no more of such a prompt than this.
MOST_SCORED_ROWS = 512
_STATELESS = StateUse()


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
    state: StateUse = _STATELESS
    # Those of sliding layers, if the pool keeps them apart. Entries behind the window are not to be read.
    sliding_pages: Sequence[int] = ()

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

    def slots(self) -> NDArray[np.int64]:
        """Where each of its slots lies in the pool, as page * PAGE_SIZE + offset."""
        pages = np.array(self.pages[: pages_for(self.end)], np.int64)
        return (pages[:, None] * PAGE_SIZE + np.arange(PAGE_SIZE)).ravel()[: self.end]


def logit_rows(spans: Sequence[Span]) -> list[range]:
    """Each span's rows of a step's logits."""
    ends = accumulate(span.outputs for span in spans)
    return [range(end - span.outputs, end) for span, end in zip(spans, ends, strict=True)]


class Batch:
    """A step as flat arrays, with a row for each token. Those that not every backend reads are lazy."""

    def __init__(self, spans: Sequence[Span], moves: Sequence[tuple[int, int]] = ()) -> None:
        self.spans = spans
        self.moves = moves  # (destination, source) slots; each rank copies them before it calls Forward
        tokens: list[int] = []
        outputs: list[int] = []
        for span in spans:
            tokens += span.tokens
            outputs += range(len(tokens) - span.outputs, len(tokens))
        self.tokens = np.array(tokens, np.int64)
        self.output_rows = np.array(outputs, np.int64)  # the rows that need logits

    @cached_property
    def sliding(self) -> "Batch":
        """The same step with the pages of sliding layers. A span without any uses its `pages`."""
        return Batch([replace(span, pages=span.sliding_pages or span.pages) for span in self.spans])

    @cached_property
    def positions(self) -> NDArray[np.int64]:
        return np.array([at for span in self.spans for at in span.positions(span.start)], np.int64)

    @cached_property
    def slots(self) -> NDArray[np.int64]:
        """Where in the pool each row's keys and values go."""
        return np.concatenate([span.slots()[span.start :] for span in self.spans])

    @cached_property
    def native_layout(self) -> NDArray[np.int32]:
        """The spans as the native kernels read them."""
        flat: list[int] = []
        for span in self.spans:
            flat += (len(span.tokens), span.start, len(span.parents))
            flat += span.pages[: pages_for(span.end)]
            flat += span.parents
        return np.array(flat, np.int32)

    @cached_property
    def native_sliding_pages(self) -> NDArray[np.int32]:
        pages = (span.pages[: pages_for(span.end)] for span in self.sliding.spans)
        return np.fromiter(chain.from_iterable(pages), np.int32)

    @cached_property
    def native_states(self) -> NDArray[np.int32]:
        """The spans' uses of recurrent states, as the native kernels read them."""
        flat: list[int] = []
        for source, target, kept, saves in (span.state for span in self.spans):
            flat += (source, target, len(kept), len(saves), *kept, *chain.from_iterable(saves))
        return np.array(flat, np.int32)


class Forward(Protocol):
    """A model, or one rank's share of it."""

    cache_specs: list[CacheSpec]  # one for each of its layers
    weight_bytes: int
    hidden_size: int
    activations: torch.dtype
    tap_count: int  # how many of the backend's `taps` it has

    @property
    def tapped(self) -> list[torch.Tensor]:
        """After a call: [rows, hidden_size] for each of its taps, in order."""

    def attach(self, pool: KVPool) -> None: ...

    def __call__(self, batch: Batch, hidden: torch.Tensor | None = None) -> torch.Tensor:
        """The logits. Between pipeline stages, every row's hidden state goes in or comes out instead."""


@dataclass(frozen=True, slots=True)
class StepOutput:
    logits: torch.Tensor  # fp32 [outputs, vocabulary_size], on the model's device
    rows: list[range]  # each span's rows of `logits`

    def wait(self) -> None:
        """Until the device has computed the logits."""
        if self.logits.is_cuda:
            torch.cuda.current_stream(self.logits.device).synchronize()

    def host_logits(self) -> list[NDArray[np.float32]]:
        """Each span's logits. Waits for the device."""
        logits = self.logits.cpu().numpy()
        return [logits[rows.start : rows.stop] for rows in self.rows]
