"""Multi-head latent attention, with a cache of the latents in place of every head's keys and values."""

from typing import Any

import torch
from torch import nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from paceline_engine.models.projections import Projection
from paceline_engine.quant.weight import dequantized


class Expansion(nn.Module):
    """A placeholder for the matrix that expands a latent into each head's key and value."""

    def __init__(self, projection: Projection, heads: int, key_size: int) -> None:
        super().__init__()
        self.projection, self._heads, self._key_size = projection, heads, key_size

    def load(self, device: torch.device, dtype: torch.dtype) -> None:
        """Keeps it unquantised, because queries are multiplied by its transpose."""
        dense = dequantized(self.projection.read(), dtype)
        heads = dense.to(device, dtype).unflatten(0, (self._heads, -1))
        self.register_buffer("keys", heads[:, : self._key_size].clone())
        self.register_buffer("values", heads[:, self._key_size :].clone())
        del self.projection


class LatentAttention(nn.Module):
    """DeepSeek's. The expansion is applied to the queries and to the results, and never to the context.

    All heads then attend to one key, the latent with a rotary part after it, whose latent is also the value.
    """

    def __init__(self, original: Any, rank: int, ranks: int) -> None:
        super().__init__()
        self.config, self._scale, self._heads = original.config, original.scaling, original.num_heads // ranks
        self._plain_size, self._latent_size = original.qk_nope_head_dim, original.kv_lora_rank
        for name in (
            "q_proj",
            "q_a_proj",
            "q_a_layernorm",
            "q_b_proj",
            "kv_a_proj_with_mqa",
            "kv_a_layernorm",
        ):
            setattr(self, name, getattr(original, name))
        self.o_proj = original.o_proj
        if ranks > 1:
            for projection in (original.q_proj or original.q_b_proj, original.kv_b_proj):
                projection.take_rows(_share(projection.outputs, rank, ranks))
            self.o_proj.take_columns(_share(self.o_proj.inputs, rank, ranks), with_bias=not rank)
        self.expansion = Expansion(original.kv_b_proj, self._heads, self._plain_size)

    def forward(
        self: Any,
        hidden_states: torch.Tensor,
        position_embeddings: tuple[torch.Tensor, ...],
        **options: object,
    ) -> tuple[torch.Tensor, None]:
        x = hidden_states[0]
        queries = self.q_proj(x) if self.q_proj else self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x)))
        queries = queries.unflatten(1, (self._heads, -1)).transpose(0, 1)
        absorbed = queries[..., : self._plain_size] @ self.expansion.keys
        queries = torch.cat(
            [absorbed, self._rotate(queries[..., self._plain_size :], *position_embeddings)], -1
        )
        compressed = self.kv_a_proj_with_mqa(x)[None]
        latents = self.kv_a_layernorm(compressed[..., : self._latent_size]).to(x.dtype)
        keys = torch.cat(
            [latents, self._rotate(compressed[..., self._latent_size :], *position_embeddings)], -1
        )
        attend = ALL_ATTENTION_FUNCTIONS[self.config._attn_implementation]
        values = keys[None, ..., : self._latent_size]
        attended, _ = attend(self, queries[None], keys[None], values, None, scaling=self._scale)
        results = attended[0].transpose(0, 1) @ self.expansion.values.mT
        return self.o_proj(results.transpose(0, 1).flatten(1))[None], None

    def _rotate(self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        half = x.shape[-1] // 2
        first, second = (x[..., ::2], x[..., 1::2]) if self.config.rope_interleave else x.split(half, dim=-1)
        cos, sin = cos[..., :half], sin[..., :half]
        return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def _share(size: int, rank: int, ranks: int) -> slice:
    return slice(size // ranks * rank, size // ranks * (rank + 1))
