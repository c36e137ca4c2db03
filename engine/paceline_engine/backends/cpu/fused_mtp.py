"""An MTP head as native blocks. Its step is so short that torch's own operations would be a third of it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from paceline_engine.backends.base import Backend
from paceline_engine.backends.cpu.packed_blocks import BlockPacker
from paceline_engine.backends.cpu.packing import Floats, Packer, floats
from paceline_engine.backends.head_forward import HeadForward
from paceline_engine.backends.module_loading import load_weights
from paceline_engine.batch import Batch
from paceline_engine.cache.pool import KVPool
from paceline_engine.kernels import native
from paceline_engine.models.blocks import Decoder


class FusedMtp(HeadForward):
    def __init__(
        self, head: Any, decoder: Decoder, output: nn.Module, backend: Backend, packer: Packer
    ) -> None:
        """`head` is an Mtp. Raises Unstackable, and then leaves the head as it was."""
        input_norms = (head.as_decoder(each).final_norm for each in (head.embedding_norm, head.hidden_norm))
        self._epsilon = decoder.epsilon
        self._projection = packer.pack(head.projection.read())
        self._blocks = [*map(BlockPacker(packer, decoder.epsilon).pack, decoder.blocks)]
        self._input_norms = [floats(each) for each in input_norms]
        self._norm, self.cache_specs = floats(decoder.final_norm), decoder.cache_specs
        self.head, self.activations = head, torch.float32
        load_weights(output, backend, self.activations)
        head._modules.clear()  # their tensors keep the checkpoint's files open

    def attach(self, pool: KVPool) -> None:
        for block in self._blocks:
            block.attach(pool)
        self._handles = tuple(block.handle for block in self._blocks)
        bind = self._blocks[0].bind_storing
        assert bind
        self._storing = (bind(pool),)

    def __call__(self, batch: Batch, hidden: torch.Tensor | None = None) -> torch.Tensor:
        assert hidden is not None
        inputs, size = hidden.numpy(), self.head.embedding_size
        rows = self._run(self._handles, batch, inputs[:, :size], inputs[:, size:])
        out = self._normalised(rows[batch.output_rows], self._norm)
        return torch.from_numpy(np.concatenate([out, out], axis=1))

    def read(self, batch: Batch, taps: Sequence[torch.Tensor]) -> torch.Tensor:
        return taps[0]

    def store(self, batch: Batch, embeddings: torch.Tensor, states: torch.Tensor) -> None:
        self._run(self._storing, batch, embeddings.numpy(), states.numpy())

    def _run(self, blocks: tuple["native.Block", ...], batch: Batch, *inputs: Floats) -> Floats:
        joined = np.concatenate([*map(self._normalised, inputs, self._input_norms)], axis=1)
        native.linear(self._projection, joined, rows := np.empty(inputs[0].shape, np.float32))
        native.run_blocks(blocks, rows, batch.native_layout)
        return rows

    def _normalised(self, rows: Floats, norm: Floats | None) -> Floats:
        out = np.zeros(rows.shape, np.float32)
        native.add_normalised(out, np.ascontiguousarray(rows), norm, self._epsilon, 1.0)
        return out
