"""The forward pass for Llama-shaped models: every layer is two native blocks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import PreTrainedModel
from transformers.utils.logging import tqdm

from paceline_engine.kernels import native
from paceline_engine.kv import KVPool, KVShape
from paceline_engine.packing import Packer
from paceline_engine.step import Span, native_batch, output_rows, token_ids

# By exact class: other families have modules of the same names that compute something else.
_LLAMA_SHAPED = {
    f"transformers.models.{family.lower()}.modeling_{family.lower()}.{family}ForCausalLM"
    for family in ("Llama", "Mistral", "Qwen2", "Qwen3", "SmolLM3")
}


def can_fuse(model: Any) -> bool:
    if f"{type(model).__module__}.{type(model).__name__}" not in _LLAMA_SHAPED:
        return False
    head_size = model.model.layers[0].self_attn.head_dim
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

    def __init__(self, model: PreTrainedModel, packer: Packer) -> None:
        decoder: Any = model.model
        config = model.config
        self._epsilon = config.rms_norm_eps
        frequencies = _floats(decoder.rotary_emb.inv_freq)
        self._layers = [
            self._pack(layer, packer, frequencies, decoder.rotary_emb.attention_scaling)
            for layer in tqdm(decoder.layers, desc="Packing weights", leave=False)
        ]
        self._norm = _floats(decoder.norm.weight)
        head: Any = model.lm_head
        self._head, self._embed = packer.pack_tied(head, decoder.embed_tokens)
        self._logit_count = head.out_features
        self._blocks: tuple[native.Block, ...] = ()
        head_size = decoder.layers[0].self_attn.head_dim
        self.kv_shape = KVShape(len(self._layers), config.num_key_value_heads, head_size, head_size)
        self.weight_bytes = packer.packed_bytes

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
        qkv = packer.pack_stacked(attention.q_proj, attention.k_proj, attention.v_proj)
        out = packer.pack_stacked(attention.o_proj)
        up, down = packer.pack_gated(mlp.gate_proj, mlp.up_proj), packer.pack_stacked(mlp.down_proj)
        mlp_block = native.block(
            _floats(layer.post_attention_layernorm.weight), self._epsilon, up, None, down, True
        )
        return _Layer(_floats(layer.input_layernorm.weight), qkv, options, out, mlp_block)

    def attach(self, pool: KVPool) -> None:
        blocks = []
        for layer, keys, values in zip(self._layers, pool.keys, pool.values, strict=True):
            attention = native.attention(keys.numpy(), values.numpy(), **layer.attention)
            blocks += [
                native.block(layer.norm, self._epsilon, layer.qkv, attention, layer.out, True),
                layer.mlp,
            ]
        self._blocks = tuple(blocks)

    def __call__(self, spans: Sequence[Span]) -> NDArray[np.float32]:
        hidden = self._embed(torch.tensor(token_ids(spans))).numpy()
        native.run_blocks(self._blocks[:-1], hidden, native_batch(spans))
        # Nothing reads the last MLP's result for a row that needs no logits.
        hidden = hidden[output_rows(spans)]
        native.run_blocks(self._blocks[-1:], hidden)
        logits = np.empty((len(hidden), self._logit_count), dtype=np.float32)
        native.linear(self._head, hidden, logits, self._norm, self._epsilon)
        return logits


def _floats(tensor: torch.Tensor) -> NDArray[np.float32]:
    return tensor.detach().to(torch.float32, copy=True).numpy()
