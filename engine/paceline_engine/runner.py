"""A loaded model: spans in, logits out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from paceline_engine.batch import Span
from paceline_engine.cache.pool import KVPool, KVShape
from paceline_engine.vocabulary import Vocabulary


class Forward(Protocol):
    """A model, or one rank's share of it."""

    kv_shape: KVShape
    weight_bytes: int
    width: int  # of the hidden state
    activations: torch.dtype

    def attach(self, pool: KVPool) -> None: ...

    def __call__(self, spans: Sequence[Span], hidden: torch.Tensor | None = None) -> torch.Tensor:
        """The logits. Between pipeline stages, every row's hidden state goes in or comes out."""


@dataclass(frozen=True)
class Backend:
    description: str  # for people
    threads: int
    gpu: str = ""  # its UUID, if the model runs on one
    in_experts: float = 0.0  # the part of the weights
    experts_used: float = 1.0  # the part of those that one token reads
    tile_rows: int = 1  # how many rows its products take together


class Runner:
    def __init__(
        self,
        forward: Forward,
        pool: KVPool,
        vocabulary: Vocabulary,
        embedding_rows: int,
        max_model_len: int,
        backend: Backend,
    ) -> None:
        forward.attach(pool)
        self._forward = forward
        self.pool = pool
        self.max_model_len = max_model_len
        self.backend = backend
        self.weight_bytes = forward.weight_bytes
        # Ids from here on are padding rows without a token, or tokens without a row.
        self.vocabulary_size = min(len(vocabulary.tokens), embedding_rows)
        self._gaps = [
            index for index, token in enumerate(vocabulary.tokens[: self.vocabulary_size]) if not token
        ]

    def run(self, spans: Sequence[Span]) -> list[NDArray[np.float32]]:
        """Fills the spans' KV slots. Returns each span's logits, [outputs, vocabulary_size]."""
        logits = self._forward(spans).float().cpu().numpy()[:, : self.vocabulary_size]
        if self._gaps:
            logits[:, self._gaps] = -np.inf
        parts, row = [], 0
        for span in spans:
            parts.append(logits[row : row + span.outputs])
            row += span.outputs
        return parts
