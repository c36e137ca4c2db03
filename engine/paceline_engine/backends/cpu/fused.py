"""The forward pass for a model that its family describes as blocks: one native kernel for each block."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers.utils.logging import tqdm

from paceline_engine.backends.cpu.modules import native_arrays, supports
from paceline_engine.backends.cpu.packing import Packer
from paceline_engine.batch import Batch
from paceline_engine.cache.pool import KVPool, LayerCache
from paceline_engine.cache.specs import CacheSpec
from paceline_engine.kernels import native
from paceline_engine.models.blocks import AttentionBlock, Decoder, MlpBlock, MoeBlock
from paceline_engine.models.projections import Projection
from paceline_engine.parallel.group import Group
from paceline_engine.quant.weight import stacked


def can_fuse(decoder: Decoder) -> bool:
    return all(supports(attention.cache) and isinstance(mlp, MlpBlock) for attention, mlp in decoder.layers)


class FusedForward:
    """A token's logits have the same bits in any batch, tree, prefill chunking or number of threads."""

    activations = torch.float32

    def __init__(self, model: Any, decoder: Decoder, group: Group) -> None:
        """Raises Unstackable. Leaves the model as it was."""
        self._group = group
        self._unsharded = group.parallel.tp_size == 1  # so blocks can add their residual themselves
        self._epsilon, self._norm = decoder.epsilon, _floats(decoder.final_norm)
        packer = Packer()  # in the order of use, so that a step reads the weights front to back
        self._layers = [
            (self._pack_attention(attention, packer), self._pack_mlp(mlp, packer))
            for attention, mlp in tqdm(decoder.layers, desc="Packing weights", leave=False)
        ]
        table, head = model.get_input_embeddings(), model.get_output_embeddings()
        if group.parallel.last_stage:
            self._head, embedding = packer.pack_tied(head.read(), head.bias, table.rows)
            self._logit_count = head.outputs
        else:
            embedding = packer.keep_table(table.rows)
        self._table = copy.copy(table)
        self._table.fill(embedding, group, self.activations)
        self._blocks: tuple[native.Block, ...] = ()
        self.cache_specs: list[CacheSpec] = [attention.cache for attention, _ in decoder.layers]
        self.weight_bytes, self.hidden_size = packer.packed_bytes, model.config.hidden_size

    def _pack_attention(self, block: AttentionBlock, packer: Packer) -> Callable[[LayerCache], Any]:
        """The native block needs the layer's cache, which is sized only after the weights are loaded."""
        norm, qkv, out = _floats(block.norm), _pack(packer, *block.qkv), _pack(packer, block.out)
        options: dict[str, Any] = {
            "heads": block.qkv[0].outputs // block.cache.key_size,
            "scale": block.scale,
            "window": block.cache.window or 0,
            "frequencies": _floats(block.frequencies),
            "rotary_scale": block.rotary_scale,
            "query_norm": _floats(block.query_norm),
            "key_norm": _floats(block.key_norm),
            "epsilon": self._epsilon,
        }
        return lambda cache: native.block(
            norm, self._epsilon, qkv, native.attention(*native_arrays(cache), **options), out, self._unsharded
        )

    def _pack_mlp(self, block: MlpBlock | MoeBlock, packer: Packer) -> "native.Block":
        assert isinstance(block, MlpBlock)
        up = packer.pack_gated(block.gate.read(), block.up.read(), block.gate.bias, block.up.bias)
        down = _pack(packer, block.down)
        return native.block(_floats(block.norm), self._epsilon, up, None, down, self._unsharded)

    def attach(self, pool: KVPool) -> None:
        layers = zip(self._layers, pool.layers, strict=True)
        self._blocks = tuple(block for (attention, mlp), cache in layers for block in (attention(cache), mlp))

    def __call__(self, batch: Batch, hidden: torch.Tensor | None = None) -> torch.Tensor:
        if hidden is None:
            hidden = self._table.forward(torch.from_numpy(batch.tokens))
        rows, layout = hidden.numpy(), batch.native_layout
        if not self._group.parallel.last_stage:
            self._run(self._blocks, rows, layout)
            return hidden
        self._run(self._blocks[:-1], rows, layout)
        # Nothing reads the last MLP's result for a row that needs no logits.
        rows = rows[batch.output_rows]
        logits = np.empty((len(rows), self._logit_count), dtype=np.float32)
        if len(rows):
            self._run(self._blocks[-1:], rows, None)
            native.linear(self._head, rows, logits, self._norm, self._epsilon)
        return torch.from_numpy(logits)

    def _run(
        self, blocks: tuple["native.Block", ...], rows: NDArray[np.float32], layout: NDArray[np.int32] | None
    ) -> None:
        if self._unsharded:
            native.run_blocks(blocks, rows, layout)
            return
        for block in blocks:
            native.run_blocks((block,), terms := rows.copy(), layout)
            rows += self._group.all_reduce_sum(torch.from_numpy(terms)).numpy()


def _pack(packer: Packer, *parts: Projection) -> "native.Matrix":
    biases = [part.bias for part in parts if part.bias is not None]
    return packer.pack(stacked([part.read() for part in parts]), torch.cat(biases) if biases else None)


def _floats(tensor: torch.Tensor | None) -> NDArray[np.float32] | None:
    return None if tensor is None else tensor.detach().to(torch.float32, copy=True).numpy()
