"""Packs a model's blocks for the native kernels. A kind of block has a case in `can_pack` and in `_pack`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F

from paceline_engine.backends.cpu.modules import native_arrays, supports
from paceline_engine.backends.cpu.packing import Floats, Packer, floats
from paceline_engine.backends.cpu.recurrent import has_kernel, native_recurrence
from paceline_engine.cache.pool import KVPool
from paceline_engine.kernels import native
from paceline_engine.models.block_builders import dense_weight
from paceline_engine.models.blocks import (
    AttentionBlock,
    Block,
    BranchBlock,
    Mlp,
    MlpBlock,
    MoeBlock,
    RecurrentBlock,
)
from paceline_engine.models.projections import Projection
from paceline_engine.parallel.group import Group
from paceline_engine.quant.ggml import BlockWeight
from paceline_engine.quant.weight import Weight, stackable, stacked

# A native block needs its cache, which is sized only after the weights are loaded.
_Bind = Callable[[KVPool], "native.Block"]
_Ending = tuple[bool, Floats | None, float]  # a native block's residual, post-norm and scale
_Part = tuple[Weight, torch.Tensor | None]  # and its bias
RunBlocks = Callable[[tuple["native.Block", ...], Floats], None]

_KV_SOURCES = {3: "own", 2: "keys", 1: "shared"}  # by how many of Q, K and V a block projects


def can_pack(block: Block) -> bool:
    match block:
        case AttentionBlock():
            return supports(block.cache)
        case RecurrentBlock():
            return has_kernel(block.recurrence.spec)
        case BranchBlock():
            return all(map(can_pack, block.branches))
    return isinstance(block, MlpBlock | MoeBlock)


@dataclass
class PackedBlock:
    """It keeps none of the model's tensors, so that the checkpoint's files can close."""

    bind: _Bind
    sharded: bool  # whether its result needs an all-reduce; the native block then lacks its ending
    post_norm: Floats | None
    epsilon: float
    scale: float
    branches: Sequence["PackedBlock"] = ()
    # For attention whose result nobody reads: a row stores its keys and values, and attends only to itself.
    bind_storing: _Bind | None = None

    def attach(self, pool: KVPool) -> None:
        for branch in self.branches:
            branch.attach(pool)
        self.handle = self.bind(pool)

    def add_shards(self, to: Floats, hidden: Floats, run: RunBlocks, group: Group) -> None:
        """Adds a sharded block's result for `hidden`. A post-norm needs the sum of all ranks' terms."""
        if self.branches:
            term = np.zeros_like(hidden)
            for branch in self.branches:
                branch.add_shards(term, hidden, run, group)
        else:
            run((self.handle,), term := hidden.copy())
            term = group.all_reduce_sum(torch.from_numpy(term)).numpy()
        native.add_normalised(to, term, self.post_norm, self.epsilon, self.scale)


class BlockPacker:
    """Takes a decoder's blocks in order, and numbers their caches as its `cache_specs` does."""

    def __init__(self, packer: Packer, epsilon: float) -> None:
        self._packer, self._epsilon = packer, epsilon
        self._cache_owners: list[Block] = []

    def pack(self, block: Block) -> PackedBlock:
        """Raises Unstackable."""
        post_norm, epsilon, scale = floats(block.post_norm), self._epsilon, block.output_scale
        sharded = _is_sharded(block)
        ending = (False, None, 1.0) if sharded else (True, post_norm, scale)
        if isinstance(block, AttentionBlock):
            attend = self._attention(block, floats(block.norm), ending)
            return PackedBlock(attend, sharded, post_norm, epsilon, scale, (), partial(attend, window=1))
        if not isinstance(block, BranchBlock):
            return PackedBlock(self._pack(block, ending), sharded, post_norm, epsilon, scale)
        first, second = branches = [self.pack(branch) for branch in block.branches]

        def bind(pool: KVPool) -> "native.Block":
            return native.branch_block(first.handle, second.handle, epsilon, post_norm, scale)

        return PackedBlock(bind, sharded, post_norm, epsilon, scale, branches)

    def _pack(self, block: Block, ending: _Ending) -> _Bind:
        norm = floats(block.norm)
        match block:
            case RecurrentBlock():
                return self._recurrent(block, norm, ending)
            case MlpBlock():
                packed = native.block(norm, self._epsilon, *self._mlp(block.mlp, block.layer_input), *ending)
            case MoeBlock():
                packed = native.moe_block(norm, self._epsilon, self._mixture(block), *ending)
        return lambda pool: packed

    def _attention(
        self, block: AttentionBlock, norm: Floats | None, ending: _Ending
    ) -> Callable[..., "native.Block"]:
        if not block.kv_from:
            self._cache_owners.append(block)
        layer, epsilon = self._cache_owners.index(block.kv_from or block), self._epsilon
        qkv, out = self._matrices(block.qkv), self._matrix(block.out)
        options: dict[str, Any] = {
            "heads": block.out.inputs // block.cache.value_size,
            "scale": block.scale,
            "window": block.cache.window or 0,
            "frequencies": floats(block.frequencies),
            "rotary_scale": block.rotary_scale,
            "query_norm": floats(block.query_norm),
            "key_norm": floats(block.key_norm),
            "value_norm": floats(block.value_norm),
            "epsilon": epsilon,
            "softcap": block.softcap or 0,
            "sinks": floats(block.sinks),
            "kv_source": _KV_SOURCES[len(block.qkv)],
            "gated": block.gated,
        }

        def bind(pool: KVPool, **changes: Any) -> "native.Block":
            arrays, slides = native_arrays(pool.layers[layer]), pool.slides(pool.specs[layer])
            attention = native.attention(*arrays, slides=slides, **options | changes)
            return native.block(norm, epsilon, qkv, attention, out, *ending)

        return bind

    def _recurrent(self, block: RecurrentBlock, norm: Floats | None, ending: _Ending) -> _Bind:
        layer, epsilon = len(self._cache_owners), self._epsilon
        self._cache_owners.append(block)
        ups = self._matrix(block.channels), self._matrix(*block.state_gates), self._matrix(block.output_gate)
        out = self._matrix(block.out)
        inner = native_recurrence(block.recurrence, block.head_norm, epsilon)
        return lambda pool: native.recurrent_block(
            norm, epsilon, *ups, inner(pool.layers[layer]), out, *ending
        )

    def _mlp(
        self, mlp: Mlp, layer_input: int | None = None
    ) -> tuple["native.Matrix", "native.Activation", "native.Matrix"]:
        multiplier: Literal["up", "none", "layer_input"]
        if mlp.gate is None:
            up, multiplier = self._matrix(mlp.up), "none" if layer_input is None else "layer_input"
        else:
            up = self._packer.pack_gated(mlp.gate.read(), mlp.up.read(), mlp.gate.bias, mlp.up.bias)
            multiplier = "up"
        how = mlp.activation
        activation = native.activation(how.function, multiplier, layer_input or 0, how.alpha, how.limit)
        return up, activation, self._matrix(mlp.down)

    def _mixture(self, block: MoeBlock) -> "native.Mixture":
        router, weight, bias = block.router, block.router.weight, block.router.bias
        if block.shared_gate is not None:  # it becomes the router's last output
            weight = torch.cat([weight, dense_weight(block.shared_gate)])
            bias = None if bias is None else F.pad(bias, (0, 1))
        mlps = [*block.experts, block.shared] if block.shared else block.experts
        return native.mixture(
            self._packer.pack(weight, bias, router=True),
            tuple(native.block(None, 0, *self._mlp(mlp), False) for mlp in mlps),
            router.top_k,
            groups=router.groups,
            top_groups=router.top_groups,
            score_bias=floats(router.score_bias),
            scales=floats(router.scales),
            router_norm=floats(router.norm),
            epsilon=self._epsilon,
            shared=block.shared is not None,
            sigmoid=router.sigmoid,
            normalize=router.normalize,
        )

    def _matrix(self, *parts: Projection) -> "native.Matrix":
        return self._stack([(part.read(), part.bias) for part in parts])

    def _matrices(self, parts: Sequence[Projection]) -> tuple["native.Matrix", ...]:
        """One for each run of parts that stack. A GGUF file often has more bits for V than for Q and K."""
        runs: list[list[_Part]] = []
        for part in parts:
            weight = part.read()
            from_gguf = any(isinstance(each, BlockWeight) for each in (weight, *(run[0][0] for run in runs)))
            # Other checkpoints with unlike parts are not fused, and their fingerprints say so.
            if not runs or (from_gguf and not stackable(weight, runs[-1][0][0])):
                runs.append([])
            runs[-1].append((weight, part.bias))
        return tuple(map(self._stack, runs))

    def _stack(self, parts: Sequence[_Part]) -> "native.Matrix":
        biases = [bias for _, bias in parts if bias is not None]
        weight = stacked([weight for weight, _ in parts])
        return self._packer.pack(weight, torch.cat(biases) if biases else None)


def _is_sharded(block: Block) -> bool:
    (sharded,) = {projection.row_parallel for projection in block.last_projections}  # all, or none
    return sharded
