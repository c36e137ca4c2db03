"""The forward pass for a model that its family describes as blocks: one native kernel for each block."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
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

    def __init__(self, model: Any, decoder: Decoder, group: Group) -> None:
        """Raises Unstackable. Leaves the model as it was."""
        self._group, parallel = group, group.parallel
        self._epsilon, self._norm = decoder.epsilon, floats(decoder.final_norm)
        self._softcap = decoder.logit_softcap or 0
        packer = Packer()  # in the order of use, so that a step reads the weights front to back
        inputs, pack = decoder.layer_inputs, BlockPacker(packer, decoder.epsilon).pack
        self._layer_inputs = inputs and PackedLayerInputs(inputs, decoder.epsilon, packer, group)
        self._blocks = [pack(block) for block in tqdm(decoder.blocks, desc="Packing weights", leave=False)]
        table, head = model.get_input_embeddings(), model.get_output_embeddings()
        if parallel.last_stage:
            self._head, embedding = packer.pack_tied(head.read(), head.bias, table.rows)
            self._logit_count = head.outputs
        else:
            embedding = packer.keep_table(table.rows)
        self._table = copy.copy(table)
        self._table.fill(embedding, group, self.activations)

        # The tail is the model's last blocks that store nothing. Only rows that need logits go through it.
        self._tail_start = len(decoder.blocks)
        while (
            parallel.last_stage and self._tail_start and not decoder.blocks[self._tail_start - 1].own_caches
        ):
            self._tail_start -= 1
        tail = decoder.blocks[self._tail_start :]
        self._tail_needs_spans = not all(isinstance(block, MlpBlock | MoeBlock) for block in tail)
        self.cache_specs, self.weight_bytes = decoder.cache_specs, packer.packed_bytes
        self.hidden_size = model.config.hidden_size

    def attach(self, pool: KVPool) -> None:
        self._side = pool.side
        for block in self._blocks:
            block.attach(pool)
        self._body = _calls_of(self._blocks[: self._tail_start])
        self._tail = _calls_of(self._blocks[self._tail_start :])

    def __call__(self, batch: Batch, hidden: torch.Tensor | None = None) -> torch.Tensor:
        tokens = torch.from_numpy(batch.tokens)
        embeddings = self._table.forward(tokens).numpy()  # every stage has the table if it has layer inputs
        inputs = self._layer_inputs(tokens, embeddings) if self._layer_inputs else None
        rows = embeddings if hidden is None else hidden.numpy()
        self._run(self._body, rows, batch, inputs)
        if not self._group.parallel.last_stage:
            return torch.from_numpy(rows)
        rows, inputs = rows[batch.output_rows], None if inputs is None else inputs[batch.output_rows]
        logits = np.empty((len(rows), self._logit_count), dtype=np.float32)
        if len(rows):
            self._run(self._tail, rows, _outputs_only(batch) if self._tail_needs_spans else batch, inputs)
            native.linear(self._head, rows, logits, self._norm, self._epsilon, self._softcap)
        return torch.from_numpy(logits)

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
