"""Cuts a transformers model down to one rank's share, from outside and before any large weight is read.

Within a layer this is Megatron's scheme: a shard has some heads and some of the MLP's width, so the products
that end a block give one term of a sum. The embedding and the head are cut by token.
"""

from typing import Any, NoReturn

import torch
from torch import nn

from paceline_engine.backends.cpu.packing import Embedding
from paceline_engine.errors import ModelError
from paceline_engine.models.projections import Projection, modules_of
from paceline_engine.parallel.config import ParallelConfig
from paceline_engine.parallel.group import Group

# Cutting goes by the modules' names, so it is allowed only where tests have shown what they mean.
FAMILIES = (
    "gemma2",
    "gemma3_text",
    "gpt2",
    "gpt_neox",
    "granitemoe",
    "llama",
    "mistral",
    "mixtral",
    "opt",
    "phi3",
    "qwen2",
    "qwen2_moe",
    "qwen3",
    "qwen3_moe",
    "smollm3",
)
# What the rows of a projection are, in order: query heads, KV heads, or the MLP's width.
_ROWS = {
    "q_proj": "q",
    "k_proj": "k",
    "v_proj": "k",
    "qkv_proj": "qkk",
    "c_attn": "qkk",
    "query_key_value": "q",  # each head's query, key and value lie together
    "gate_up_proj": "mm",
    **dict.fromkeys(("gate_proj", "up_proj", "fc1", "c_fc", "dense_h_to_4h"), "m"),
}
_BLOCK_ENDS = ("o_proj", "out_proj", "dense", "c_proj", "down_proj", "fc2", "dense_4h_to_h")


class MissingLayer(nn.Module):
    """A layer of an earlier stage. It gives what that stage has sent."""

    output: torch.Tensor | None = None

    def forward(self, *arguments: object, **options: object) -> torch.Tensor | None:
        return self.output


class StageEnd(Exception):
    def __init__(self, hidden: torch.Tensor) -> None:
        self.hidden = hidden


class Beyond(nn.Module):
    """A part of a later stage. Reaching it ends this stage's pass."""

    def forward(self, hidden: torch.Tensor, *arguments: object, **options: object) -> NoReturn:
        raise StageEnd(hidden)


class VocabParallelEmbedding(nn.Module):
    """This rank's rows of the embedding, in their stored type. Later stages have none."""

    def __init__(self, original: Any, rows: slice) -> None:
        super().__init__()
        self.rows: torch.Tensor = original.weight.detach()[rows]
        self._first, (self._count, self._width) = rows.start, self.rows.shape
        self._whole = self._count == len(original.weight)
        self._scale = getattr(original, "scalar_embed_scale", 1.0)

    def fill(self, look_up: Embedding, group: Group, dtype: torch.dtype) -> None:
        """`look_up` reads a copy of `rows`, which are then let go."""
        self._look_up, self._group, self._dtype = look_up, group, dtype
        del self.rows

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        if not self._count:
            return torch.zeros(*ids.shape, self._width, dtype=self._dtype, device=ids.device)
        if self._whole:
            found = self._look_up(ids).to(self._dtype)
        else:
            own = (ids - self._first).clamp(0, self._count - 1)
            found = self._group.all_reduce_sum(
                self._look_up(own).to(self._dtype) * (own == ids - self._first)[..., None]
            )
        return found if self._scale == 1 else found * torch.tensor(self._scale, dtype=self._dtype)


def is_tested(model: Any) -> bool:
    return model.config.model_type in FAMILIES and type(model).__module__.startswith("transformers.models.")


def cut(model: Any, parallel: ParallelConfig) -> None:
    """Raises ModelError if the model does not divide."""
    config = model.config
    if not is_tested(model):
        if parallel.ranks > 1:
            raise ModelError(f"-tp and -pp work with {', '.join(FAMILIES)}, and it is a {config.model_type}")
        return
    layers = next(
        found for _, found in modules_of(model, nn.ModuleList) if len(found) == config.num_hidden_layers
    )
    if len(layers) < parallel.pp_size:
        raise ModelError(f"its {len(layers)} layers are too few for -pp {parallel.pp_size}")
    if parallel.tp_size > 1:
        _shard_layers(layers, config, parallel)
    own = share_of(len(layers), parallel.pp_rank, parallel.pp_size)
    for index in (*range(own.start), *range(own.stop, len(layers))):
        layers[index] = MissingLayer() if index < own.start else Beyond()

    tokens = share_of(config.vocab_size, parallel.tp_rank, parallel.tp_size)
    model.set_input_embeddings(
        VocabParallelEmbedding(model.get_input_embeddings(), slice(0, 0) if parallel.pp_rank else tokens)
    )
    model.get_output_embeddings().take_rows(tokens)
    if not parallel.last_stage:
        model.set_output_embeddings(Beyond())


def share_of(count: int, index: int, parts: int) -> slice:
    """Shares differ by one at most."""
    return slice(count * index // parts, count * (index + 1) // parts)


def _shard_layers(layers: nn.ModuleList, config: Any, parallel: ParallelConfig) -> None:
    tp_size, heads = parallel.tp_size, config.num_attention_heads
    grouped = hasattr(type(config), "num_key_value_heads")
    kv_heads = config.num_key_value_heads if grouped else heads
    if heads % tp_size:
        raise ModelError(f"its {heads} attention heads do not divide by -tp {tp_size}")
    if kv_heads % tp_size and tp_size % kv_heads:
        raise ModelError(f"its {kv_heads} KV heads neither divide by -tp {tp_size} nor divide it")
    kv_shards = min(tp_size, kv_heads)  # with more ranks than that, neighbours hold the same head
    for name, projection in modules_of(layers, Projection):
        leaf = name.rpartition(".")[2]
        if leaf in _BLOCK_ENDS:
            if projection.inputs % tp_size:
                raise ModelError(f"its MLP width of {projection.inputs} does not divide by -tp {tp_size}")
            projection.take_columns(
                share_of(projection.inputs, parallel.tp_rank, tp_size), with_bias=not parallel.tp_rank
            )
        elif kinds := _ROWS.get(leaf):
            units = [{"q": heads, "k": kv_heads, "m": 1}[kind] for kind in kinds]
            start, rows = 0, []
            for kind, unit in zip(kinds, units, strict=True):
                size, parts = projection.outputs * unit // sum(units), kv_shards if kind == "k" else tp_size
                part = share_of(size, parallel.tp_rank * parts // tp_size, parts)
                rows.append(slice(start + part.start, start + part.stop))
                start += size
            projection.take_rows(*rows)

    # Most attention modules infer their heads from the tensors. These are what the others read.
    config.num_attention_heads = heads // tp_size
    if grouped:
        config.num_key_value_heads = kv_heads // kv_shards
    for module in layers.modules():
        for name, parts in (
            ("num_heads", tp_size),
            ("split_size", tp_size),
            ("num_key_value_heads", kv_shards),
        ):
            if hasattr(module, name):
                setattr(module, name, getattr(module, name) // parts)
