"""A loaded draft head. It runs whole on rank 0, and its KV pages have the same numbers as the target's.

So the target's allocator serves both, and a cached prefix brings the head's keys and values with it. Draft
tokens never outlast a round. They use the rest of the context's last page, and then spare pages.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch

from paceline_engine.backends.base import Backend
from paceline_engine.backends.head_forward import HeadForward
from paceline_engine.batch import Batch, Forward, Span
from paceline_engine.cache.pages import pages_for
from paceline_engine.devices import make_current
from paceline_engine.models.heads.outputs import Output
from paceline_engine.models.projections import Embedding

MOST_LEAVES = 4  # of one sequence in one step; each has a row of logits
_MOST_BLOCK_ROWS = 256  # of logits at once


@dataclass(frozen=True)
class Context:
    """The end of one sequence's context, from the first slot that the head has yet to fill."""

    start: int
    hidden: torch.Tensor  # a row for each position from `start` on: the target's taps, side by side
    next_tokens: Sequence[int]  # for each row, the token after its own
    pages: Sequence[int]

    @property
    def end(self) -> int:
        return self.start + len(self.next_tokens)


class HeadRunner:
    def __init__(
        self,
        name: str,
        modules: HeadForward,
        output: Output,
        embedding: Embedding,
        backend: Backend,
        row_bytes: float,
    ) -> None:
        """`row_bytes` is the size of one token's row of the output matrix."""
        self.name, self.head, self.modules, self.backend = name, modules.head, modules, backend
        self.vocabulary_sizes, self.row_bytes = output.sizes, row_bytes
        self._output, self._embedding = output, embedding
        self._forward: Forward = backend.head_forward(modules)
        self.spare_pages = pages_for(2 * self.head.block_size - 1)  # for each sequence of a round

    def attach(self, pages: int, dtype: torch.dtype, most_sequences: int) -> None:
        """Makes a pool to go with the target's, which has this many pages."""
        self.most_sequences = min(most_sequences, _MOST_BLOCK_ROWS // self.head.block_size)
        self._first_spare = pages
        pages += self.most_sequences * self.spare_pages
        pool = self.backend.new_pool(self.modules.cache_specs, pages, dtype)
        self.page_bytes = pool.all_layers_page_bytes
        self.modules.attach(pool)
        self._forward.attach(pool)

    def pages(self, context: Context, index: int) -> list[int]:
        """For the sequence with this index in a round."""
        first = self._first_spare + index * self.spare_pages
        return [*context.pages[: pages_for(context.end)], *range(first, first + self.spare_pages)]

    def read(self, contexts: Sequence[Context]) -> torch.Tensor:
        """The head's states for all their rows."""
        make_current(self.backend.device)
        hidden = torch.cat([each.hidden for each in contexts]).to(self.modules.activations)
        taps = dict(zip(self.backend.taps, hidden.chunk(len(self.backend.taps), 1), strict=True))
        return self.modules.read(_batch(contexts), [taps[tap] for tap in self.head.taps])

    def store(self, contexts: Sequence[Context]) -> torch.Tensor:
        """Fills their slots, and returns what `read` does."""
        states = self.read(contexts)
        self.modules.store(_batch(contexts), self._embed([each.next_tokens for each in contexts]), states)
        return states

    def run(self, spans: Sequence[Span], states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Takes a state for each row. Gives each output row's next state, and the input for its `logits`."""
        inputs = torch.cat([self._embed([span.tokens for span in spans]), states], 1)
        outputs = self._forward(Batch(spans), inputs)
        return outputs[:, : self.head.state_size], outputs[:, self.head.state_size :]

    @torch.inference_mode()
    def logits(self, inputs: torch.Tensor, size: int) -> torch.Tensor:
        """For the ids below `size`, which is one of `vocabulary_sizes`."""
        with self.backend.using_kernels():
            logits: torch.Tensor = self._output(inputs.contiguous(), size)
        if (scale := self.head.logit_scale) != 1:
            logits *= scale
        if cap := self.head.logit_softcap:
            logits = logits.where(logits.isinf(), (logits / cap).tanh() * cap)
        return logits

    def _embed(self, tokens: Sequence[Sequence[int]]) -> torch.Tensor:
        ids = self.backend.upload(np.fromiter(chain.from_iterable(tokens), np.int64))
        return self._embedding(ids).to(self.modules.activations)


def _batch(contexts: Sequence[Context]) -> Batch:
    return Batch([Span(each.next_tokens, each.start, each.pages) for each in contexts])
