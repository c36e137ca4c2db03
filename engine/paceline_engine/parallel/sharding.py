"""Cuts a transformers model down to one rank's share, before any large weight is read.

Tensor parallelism is Megatron's: a rank has some of each layer's heads and MLP width, and an all-reduce sums
each block's output. The embedding and the head are divided by token. The family names the modules.
"""

from typing import Any

import torch
from torch import nn

from paceline_engine.errors import ModelError
from paceline_engine.models.families import families, family_of
from paceline_engine.models.family import Family
from paceline_engine.models.projections import Embedding, MissingLayer, Projection, modules_of, table_of
from paceline_engine.parallel.config import ParallelConfig
from paceline_engine.parallel.group import Group
from paceline_engine.quant.ggml import BlockWeight
from paceline_engine.quant.weight import Table


class PreviousStage(MissingLayer):
    """In place of the last layer before this stage. It returns the hidden states that were received."""

    output: torch.Tensor | None = None

    def forward(self, *arguments: object, **options: object) -> torch.Tensor | None:
        return self.output


class VocabParallelEmbedding(nn.Module):
    """This rank's rows of the embedding, in their stored type. Most later stages have none."""

    def __init__(self, original: Any, rows: slice) -> None:
        super().__init__()
        table = table_of(original)
        if isinstance(table, BlockWeight) and rows.start == rows.stop:
            table = original.weight.detach()  # so that no backend has to decode an empty table
        self.rows: Table = table.rows(rows) if isinstance(table, BlockWeight) else table[rows]
        self._first, (self._count, self._width) = rows.start, self.rows.shape
        self._whole = self._count == len(original.weight)
        self._scale = getattr(original, "scalar_embed_scale", 1.0)

    def fill(self, look_up: Embedding, group: Group, dtype: torch.dtype) -> None:
        """`look_up` reads a copy of `rows`, which are released here."""
        self.look_up, self._group, self._dtype = look_up, group, dtype
        del self.rows

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        if not self._count:
            return torch.zeros(*ids.shape, self._width, dtype=self._dtype, device=ids.device)
        if self._whole:
            found = self.look_up(ids).to(self._dtype)
        else:
            own = (ids - self._first).clamp(0, self._count - 1)
            found = self._group.all_reduce_sum(
                self.look_up(own).to(self._dtype) * (own == ids - self._first)[..., None]
            )
        return found if self._scale == 1 else found * torch.tensor(self._scale, dtype=self._dtype)


def cut(model: Any, parallel: ParallelConfig) -> None:
    """Raises ModelError if the model does not divide."""
    config, family = model.config, family_of(model)
    if not family.model_types:
        if parallel.ranks > 1:
            supported = ", ".join(sorted(families()))
            raise ModelError(f"-tp and -pp work with {supported}, and it is a {config.model_type}")
        return
    layers = model.get_submodule(family.layers)
    if len(layers) < parallel.pp_size:
        raise ModelError(f"its {len(layers)} layers are too few for -pp {parallel.pp_size}")
    if parallel.tp_size > 1:
        _shard_layers(layers, family, config, parallel)
    for name, module in list(layers.named_modules()):
        if mixer := family.mixers.get(type(module).__name__):
            layers.set_submodule(name, mixer(module, parallel.tp_rank, parallel.tp_size))
    own = _stage_layers(layers, parallel)
    for index in (*range(own.start), *range(own.stop, len(layers))):
        layers[index] = PreviousStage() if index == own.start - 1 else MissingLayer()

    tokens = share_of(config.vocab_size, parallel.tp_rank, parallel.tp_size)
    decoder, second = model.get_decoder(), family.layer_embedding
    embeds = not parallel.pp_rank
    if second and (table := getattr(decoder, second, None)) is not None:
        share = share_of(table.num_embeddings, parallel.tp_rank, parallel.tp_size)
        setattr(decoder, second, VocabParallelEmbedding(table, share))
        embeds = True
    model.set_input_embeddings(
        VocabParallelEmbedding(model.get_input_embeddings(), tokens if embeds else slice(0, 0))
    )
    model.get_output_embeddings().take_rows(tokens)
    if not parallel.last_stage:
        model.set_output_embeddings(MissingLayer())
        for parent, _, name in (each.rpartition(".") for each in family.after_layers):
            setattr(model.get_submodule(parent), name, MissingLayer())  # an optional module may be None


def share_of(count: int, index: int, parts: int) -> slice:
    """Shares differ by one at most."""
    return slice(count * index // parts, count * (index + 1) // parts)


def _stage_layers(layers: nn.ModuleList, parallel: ParallelConfig) -> slice:
    """Layers that share keys and values are all in the last stage, with the layers that store them."""
    stages, count = parallel.pp_size, len(layers)
    before, modules = count, [getattr(layer, "self_attn", None) for layer in layers]
    if any(getattr(each, "is_kv_shared_layer", False) for each in modules):
        before = [getattr(each, "store_full_length_kv", False) for each in modules].index(True)
    if stages == 1 or share_of(count, stages - 1, stages).start <= before:
        return share_of(count, parallel.pp_rank, stages)
    if before < stages - 1:
        raise ModelError(
            f"its layers from {before} on share keys and values, which leaves too few for -pp {stages}"
        )
    return slice(before, count) if parallel.last_stage else share_of(before, parallel.pp_rank, stages - 1)


def _shard_layers(layers: nn.ModuleList, family: Family, config: Any, parallel: ParallelConfig) -> None:
    grouped, counts = hasattr(type(config), "num_key_value_heads"), set()
    for index, layer in enumerate(layers):  # they may differ in their KV heads
        heads = config.num_attention_heads
        kv_heads = config.per_layer_config[index].num_key_value_heads if grouped else heads
        _shard_layer(layer, family, heads, kv_heads, parallel)
        counts.add(kv_heads)
    config.num_attention_heads //= parallel.tp_size
    if grouped and len(counts) == 1:
        config.num_key_value_heads = max(1, counts.pop() // parallel.tp_size)


def _shard_layer(
    layer: nn.Module, family: Family, heads: int, kv_heads: int, parallel: ParallelConfig
) -> None:
    tp_size = parallel.tp_size
    if heads % tp_size:
        raise ModelError(f"its {heads} attention heads do not divide by -tp {tp_size}")
    if kv_heads % tp_size and tp_size % kv_heads:
        raise ModelError(f"its {kv_heads} KV heads neither divide by -tp {tp_size} nor divide it")
    # With more ranks than KV heads, neighbouring ranks hold the same one.
    shards = {"heads": tp_size, "kv_heads": min(tp_size, kv_heads), "mlp": tp_size}
    for name, projection in modules_of(layer, Projection):
        parent, _, leaf = name.rpartition(".")
        if type(layer.get_submodule(parent)).__name__ in family.mixers:  # it divides itself
            continue
        if leaf in family.row_parallel:
            if projection.inputs % tp_size:
                raise ModelError(f"its MLP width of {projection.inputs} does not divide by -tp {tp_size}")
            projection.take_columns(
                share_of(projection.inputs, parallel.tp_rank, tp_size), with_bias=not parallel.tp_rank
            )
        elif splits := family.column_parallel.get(leaf):
            units = [{"heads": heads, "kv_heads": kv_heads, "mlp": 1}[split] for split in splits]
            start, rows = 0, []
            for split, unit in zip(splits, units, strict=True):
                size, parts = projection.outputs * unit // sum(units), shards[split]
                part = share_of(size, parallel.tp_rank * parts // tp_size, parts)
                rows.append(slice(start + part.start, start + part.stop))
                start += size
            projection.take_rows(*rows)

    for module in layer.modules():
        if isinstance(sinks := getattr(module, "sinks", None), nn.Parameter):
            module.sinks = nn.Parameter(
                sinks[share_of(heads, parallel.tp_rank, tp_size)], requires_grad=False
            )
        for name, split in family.sharded_attributes.items():
            if hasattr(module, name):
                setattr(module, name, getattr(module, name) // shards[split])
