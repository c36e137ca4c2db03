"""The forward pass for Llama-shaped models: every layer is two native blocks."""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers.utils.logging import tqdm

from paceline_engine.backends.cpu.packing import Packer
from paceline_engine.batch import Batch
from paceline_engine.cache.pool import KVPool, KVShape
from paceline_engine.kernels import native
from paceline_engine.models.projections import Projection
from paceline_engine.parallel.group import Group
from paceline_engine.parallel.sharding import Beyond, MissingLayer
from paceline_engine.quant.weight import stacked

# By exact class: other families have modules of the same names that compute something else.
_LLAMA_SHAPED = {
    f"transformers.models.{family.lower()}.modeling_{family.lower()}.{family}ForCausalLM"
    for family in ("Llama", "Mistral", "Qwen2", "Qwen3", "SmolLM3")
}


def can_fuse(model: Any) -> bool:
    if f"{type(model).__module__}.{type(model).__name__}" not in _LLAMA_SHAPED:
        return False
    head_size = _own_layers(model)[0].self_attn.head_dim
    return bool(
        model.config.hidden_act in ("silu", "swish")
        and head_size % 16 == 0
        and len(model.model.rotary_emb.inv_freq) * 2 == head_size
    )


@dataclass(frozen=True)
class _Layer:
    """A packed layer whose attention still lacks its pages."""

    norm: NDArray[np.float32]
    qkv: "native.Matrix"
    attention: dict[str, Any]
    out: "native.Matrix"
    mlp: "native.Block"


class FusedForward:
    """A token's logits have the same bits in any batch, tree, prefill chunking or number of threads."""

    activations = torch.float32

    def __init__(self, model: Any, packer: Packer, group: Group) -> None:
        """Raises Unstackable. Leaves the model as it was."""
        decoder, config, layers = model.model, model.config, _own_layers(model)
        self._group = group
        self._whole = group.parallel.tp_size == 1  # so blocks can add their residual themselves
        self._epsilon = config.rms_norm_eps
        frequencies = _floats(decoder.rotary_emb.inv_freq)
        self._layers = [
            self._pack(layer, packer, frequencies, decoder.rotary_emb.attention_scaling)
            for layer in tqdm(layers, desc="Packing weights", leave=False)
        ]
        self._norm, table, head = _floats(decoder.norm.weight), decoder.embed_tokens, model.lm_head
        if group.parallel.last_stage:
            self._head, look_up = packer.pack_tied(head.read(), head.bias, table.rows)
            self._logit_count = head.outputs
        else:
            look_up = packer.keep_table(table.rows)
        self._blocks: tuple[native.Block, ...] = ()
        head_size = layers[0].self_attn.head_dim
        self.kv_shape = KVShape(len(layers), config.num_key_value_heads, head_size, head_size)
        self.weight_bytes, self.width = packer.packed_bytes, config.hidden_size
        self._table = copy.copy(table)
        self._table.fill(look_up, group, self.activations)

    def _pack(
        self, layer: Any, packer: Packer, frequencies: NDArray[np.float32], rotary_scale: float
    ) -> _Layer:
        attention, mlp = layer.self_attn, layer.mlp
        is_mistral = attention.config.model_type == "mistral"
        window = getattr(attention.config if is_mistral else attention, "sliding_window", None)
        options = {
            "heads": attention.config.num_attention_heads,
            "scale": attention.scaling,
            "window": window or 0,
            "frequencies": frequencies if getattr(attention, "use_rope", True) else None,
            "rotary_scale": rotary_scale,
            "epsilon": self._epsilon,
        }
        if hasattr(attention, "q_norm"):
            options |= {
                "query_norm": _floats(attention.q_norm.weight),
                "key_norm": _floats(attention.k_norm.weight),
            }
        # Packed in the order of use, so that a step reads the weights front to back.
        qkv = _pack(packer, attention.q_proj, attention.k_proj, attention.v_proj)
        out = _pack(packer, attention.o_proj)
        up = packer.pack_gated(mlp.gate_proj.read(), mlp.up_proj.read(), mlp.gate_proj.bias, mlp.up_proj.bias)
        norm = _floats(layer.post_attention_layernorm.weight)
        mlp_block = native.block(norm, self._epsilon, up, None, _pack(packer, mlp.down_proj), self._whole)
        return _Layer(_floats(layer.input_layernorm.weight), qkv, options, out, mlp_block)

    def attach(self, pool: KVPool) -> None:
        blocks = []
        for index, layer in enumerate(self._layers):
            attention = native.attention(*pool.arrays(index), **layer.attention)
            blocks += [
                native.block(layer.norm, self._epsilon, layer.qkv, attention, layer.out, self._whole),
                layer.mlp,
            ]
        self._blocks = tuple(blocks)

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
        if self._whole:
            native.run_blocks(blocks, rows, layout)
            return
        for block in blocks:
            native.run_blocks((block,), terms := rows.copy(), layout)
            rows += self._group.all_reduce_sum(torch.from_numpy(terms)).numpy()


def _own_layers(model: Any) -> list[Any]:
    return [layer for layer in model.model.layers if not isinstance(layer, MissingLayer | Beyond)]


def _pack(packer: Packer, *parts: Projection) -> "native.Matrix":
    biases = [part.bias for part in parts if part.bias is not None]
    return packer.pack(stacked([part.read() for part in parts]), torch.cat(biases) if biases else None)


def _floats(tensor: torch.Tensor) -> NDArray[np.float32]:
    return tensor.detach().to(torch.float32, copy=True).numpy()
