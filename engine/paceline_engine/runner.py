"""A loaded model: spans in, logits out."""

from collections.abc import Sequence

import torch

from paceline_engine.backends.base import Backend
from paceline_engine.batch import Batch, Forward, Span, StepOutput, logit_rows
from paceline_engine.cache.pages import Moves
from paceline_engine.cache.pool import KVPool
from paceline_engine.devices import exiting_if_lost
from paceline_engine.head_runner import HeadRunner
from paceline_engine.sampling.samples import SampleRequest, Samples
from paceline_engine.vocabulary import Vocabulary


class Runner:
    def __init__(
        self,
        forward: Forward,
        pool: KVPool,
        vocabulary: Vocabulary,
        embedding_rows: int,
        max_model_len: int,
        backend: Backend,
        head: HeadRunner | None = None,
    ) -> None:
        forward.attach(pool)
        self._forward = forward
        self.pool = pool
        self.max_model_len = max_model_len
        self.backend = backend
        self.head = head
        self.weight_bytes, self.hidden_size = forward.weight_bytes, forward.hidden_size
        self.vocabulary_size = vocabulary.usable_size(embedding_rows)
        gaps = [index for index, token in enumerate(vocabulary.tokens[: self.vocabulary_size]) if not token]
        self._gaps = torch.tensor(gaps, device=pool.device) if gaps else None

    def run(self, spans: Sequence[Span], moves: Moves | None = None) -> StepOutput:
        """Applies the page allocator's queued `moves`, then computes the spans and fills their KV slots.

        It empties the queue as soon as the moves are applied, so a step that raises can be run again.
        """
        batch = Batch(spans, list(moves.items()) if moves else ())
        if moves:
            self.pool.move(batch.moves)
            moves.clear()
        logits = self._forward(batch).float()
        if logits.shape[1] > self.vocabulary_size:
            logits = logits[:, : self.vocabulary_size]
        if self._gaps is not None:
            with torch.inference_mode():
                logits.index_fill_(1, self._gaps, -torch.inf)
        return StepOutput(logits, logit_rows(spans))

    def tapped(self) -> torch.Tensor:
        """For each row of the latest step, the hidden states of the backend's `taps`, side by side."""
        return torch.cat(self._forward.tapped, dim=1)

    def step(self, spans: Sequence[Span], requests: Sequence[SampleRequest], moves: Moves) -> list[Samples]:
        """`run`, with each span's logits handed to the backend's sampler under that span's request."""
        with exiting_if_lost(self.pool.device):
            sample = self.backend.sampler(requests, logit_rows(spans))  # first, so that it shares the upload
            return sample(self.run(spans, moves))
