"""The forward pass for a model that its family describes as blocks: one native kernel for each block."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby, pairwise
from typing import Any

import numpy as np
import torch
from transformers.utils.logging import tqdm

from paceline_engine.backends.cpu.layer_inputs import PackedLayerInputs
from paceline_engine.backends.cpu.packed_blocks import BlockPacker, PackedBlock, can_pack
from paceline_engine.backends.cpu.packing import Floats, Packer, floats
from paceline_engine.batch import Batch
from paceline_engine.cache.pool import KVPool
from paceline_engine.kernels import native
from paceline_engine.models.blocks import Decoder, MlpBlock, MoeBlock
from paceline_engine.parallel.group import Group

_Calls = list[PackedBlock | tuple["native.Block", ...]]  # sharded blocks, and the runs of others between them


def can_fuse(decoder: Decoder) -> bool:
    return all(map(can_pack, decoder.blocks))


class FusedForward:
    """A token's logits have the same bits in any batch, tree, prefill chunking or number of threads."""

    activations = torch.float32

    def __init__(
        self, model: Any, decoder: Decoder, packer: Packer, group: Group, taps: Sequence[int] = ()
    ) -> None:
        """Raises Unstackable. Leaves the model as it was."""
        self._group, parallel = group, group.parallel
        self._epsilon, self._norm = decoder.epsilon, floats(decoder.final_norm)
        self._softcap = decoder.logit_softcap or 0
        # In the order of use, so that a step reads the weights front to back.
        inputs, pack = decoder.layer_inputs, BlockPacker(packer, decoder.epsilon).pack
        self._layer_inputs = inputs and PackedLayerInputs(inputs, decoder.epsilon, packer, group)
        self._blocks = [pack(block) for block in tqdm(decoder.blocks, desc="Packing weights", leave=False)]
        table, head = model.get_input_embeddings(), model.get_output_embeddings()
        if parallel.last_stage:
            self._head, embedding = packer.pack_tied(head.read(), head.bias, table.rows)
            self._logit_count = head.outputs
        else:
            embedding = packer.keep_table(table.rows)
        self.table = copy.copy(table)
        self.table.fill(embedding, group, self.activations)

        # The tail is the model's last blocks that store nothing. Only rows that need logits go through it.
        self._tail_start, self._taps = len(decoder.blocks), decoder.tapped_blocks(taps)
        self.tap_count = len(self._taps)
        earliest = max(self._taps, default=0) if parallel.last_stage else self._tail_start
        while self._tail_start > earliest and not decoder.blocks[self._tail_start - 1].own_caches:
            self._tail_start -= 1
        tail = decoder.blocks[self._tail_start :]
        self._tail_needs_spans = not all(isinstance(block, MlpBlock | MoeBlock) for block in tail)
        self.cache_specs, self.weight_bytes = decoder.cache_specs, packer.packed_bytes
        self.hidden_size = model.config.hidden_size

    def attach(self, pool: KVPool) -> None:
        self._side = pool.side
        for block in self._blocks:
            block.attach(pool)
        cuts = pairwise([0, *self._taps, self._tail_start])
        self._body = [_calls_of(self._blocks[start:stop]) for start, stop in cuts]  # a tap between each two
        self._tail = _calls_of(self._blocks[self._tail_start :])

    def __call__(self, batch: Batch, hidden: torch.Tensor | None = None) -> torch.Tensor:
        tokens = torch.from_numpy(batch.tokens)
        embeddings = self.table.forward(tokens).numpy()  # every stage has the table if it has layer inputs
        inputs = self._layer_inputs(tokens, embeddings) if self._layer_inputs else None
        rows = embeddings if hidden is None else hidden.numpy()
        self._run(self._body[0], rows, batch, inputs)
        self.tapped = []
        for block, calls in zip(self._taps, self._body[1:], strict=True):
            self.tapped.append(torch.from_numpy(self._tap(block, rows)))
            self._run(calls, rows, batch, inputs)
        if not self._group.parallel.last_stage:
            return torch.from_numpy(rows)
        rows, inputs = rows[batch.output_rows], None if inputs is None else inputs[batch.output_rows]
        logits = np.empty((len(rows), self._logit_count), dtype=np.float32)
        if len(rows):
            self._run(self._tail, rows, _outputs_only(batch) if self._tail_needs_spans else batch, inputs)
            native.linear(self._head, rows, logits, self._norm, self._epsilon, self._softcap)
        return torch.from_numpy(logits)

    def _tap(self, block: int, rows: Floats) -> Floats:
        if block <= len(self._blocks):
            return rows.copy()
        native.add_normalised(normalised := np.zeros_like(rows), rows, self._norm, self._epsilon, 1.0)
        return normalised

    def _run(self, calls: _Calls, rows: Floats, batch: Batch, inputs: Floats | None) -> None:
        sliding = batch.native_sliding_pages if self._side.sliding_pages else None
        states = batch.native_states if self._side.states else None

        def run(blocks: tuple["native.Block", ...], hidden: Floats) -> None:
            native.run_blocks(blocks, hidden, batch.native_layout, inputs, sliding, states)

        for call in calls:
            if isinstance(call, PackedBlock):
                call.add_shards(rows, rows, run, self._group)
            else:
                run(call, rows)


def _calls_of(blocks: Sequence[PackedBlock]) -> _Calls:
    calls: _Calls = []
    for sharded, group in groupby(blocks, lambda block: block.sharded):
        run = list(group)
        calls += run if sharded else [tuple(block.handle for block in run)]
    return calls


def _outputs_only(batch: Batch) -> Batch:
    """The rows that need logits, as if the others had been in an earlier step."""
    if len(batch.output_rows) == len(batch.tokens):
        return batch
    spans = (span for span in batch.spans if span.outputs)
    return Batch([replace(s, tokens=s.tokens[-s.outputs :], start=s.end - s.outputs) for s in spans])
