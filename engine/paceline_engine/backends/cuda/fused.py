"""The layers of a model that its family describes as blocks, in about ten launches each.

Q, K and V are one product, and so are gate and up. The residual stays in fp32, and a block's result is
added to it by the kernel that computes the next block's norm.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from paceline_engine.backends.cuda.kernels.attention import attend
from paceline_engine.backends.cuda.kernels.cache_write import HeadTransform, write_cache
from paceline_engine.backends.cuda.kernels.elementwise import add_and_norm, silu_and_multiply
from paceline_engine.backends.cuda.kernels.experts import route
from paceline_engine.backends.cuda.kernels.products import multiply
from paceline_engine.backends.cuda.modules import using_kernels
from paceline_engine.backends.cuda.step import Step
from paceline_engine.cache.pool import KVPool
from paceline_engine.models.blocks import AttentionBlock, Decoder, MlpBlock, MoeBlock
from paceline_engine.models.projections import Projection
from paceline_engine.parallel.group import Group

_Rotary = tuple[torch.Tensor, float]  # a block's frequencies and scale; blocks mostly share one tensor
Angles = dict[_Rotary | None, tuple[torch.Tensor, ...]]  # the cosines and sines of a step's positions


@dataclass(frozen=True)
class _Block:
    norm: torch.Tensor
    run: Callable[[torch.Tensor, Step, KVPool, Angles], torch.Tensor]  # from its normalised input


def can_fuse(decoder: Decoder) -> bool:
    return True


def stacks_of(decoder: Decoder) -> Iterator[Sequence[Projection]]:
    """The projections that share an input, and so can be one matrix."""
    for attention, mlp in decoder.layers:
        yield attention.qkv
        if isinstance(mlp, MlpBlock):
            yield mlp.gate, mlp.up


class FusedModel:
    hidden_dtype = torch.float32

    def __init__(
        self,
        model: Any,
        decoder: Decoder,
        built: Mapping[nn.Module, Any],
        group: Group,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        """`built` has the module that took each placeholder's place. It is not kept."""
        self._group, self._device, self._dtype, self._epsilon = group, device, dtype, decoder.epsilon
        self._embedding, self._head = model.get_input_embeddings(), model.get_output_embeddings()
        self._final_norm = None if decoder.final_norm is None else self._floats(decoder.final_norm)
        self._rotaries: dict[_Rotary, torch.Tensor] = {}  # with their frequencies on the device
        self._blocks: list[_Block] = []
        for layer, (attention, mlp) in enumerate(decoder.layers):
            self._blocks.append(self._attention(attention, layer, built))
            self._blocks.append(self._mlp(mlp, built) if isinstance(mlp, MlpBlock) else self._moe(mlp, built))

    @torch.inference_mode()
    def layers(self, step: Step, pool: KVPool, hidden: torch.Tensor | None) -> torch.Tensor:
        residual = (self._embedding(step.tokens) if hidden is None else hidden).to(torch.float32, copy=True)
        angles: Angles = {None: ()}
        for rotary, frequencies in self._rotaries.items():
            radians, scale = step.positions[:, None] * frequencies, rotary[1]
            cos, sin = radians.cos(), radians.sin()
            angles[rotary] = (cos, sin) if scale == 1 else (cos * scale, sin * scale)
        term = None
        for block in self._blocks:
            x = add_and_norm(residual, term, block.norm, self._epsilon, self._dtype)
            term = self._group.all_reduce_sum(block.run(x, step, pool, angles))
        if self._final_norm is None:
            return torch.add(residual, term)  # type: ignore[arg-type]
        return add_and_norm(residual, term, self._final_norm, self._epsilon, self._dtype)

    def head(self, hidden: torch.Tensor) -> torch.Tensor:
        with using_kernels():
            logits: torch.Tensor = self._head(hidden)
        return logits

    def _attention(self, block: AttentionBlock, layer: int, built: Mapping[nn.Module, Any]) -> _Block:
        qkv, out, scale = _product(block.qkv, built), _product([block.out], built), block.scale
        size, epsilon = block.cache.key_size, self._epsilon
        heads = [projection.outputs // size for projection in block.qkv]
        norms = [None if norm is None else self._floats(norm) for norm in (block.query_norm, block.key_norm)]
        rotary = None if block.frequencies is None else (block.frequencies, block.rotary_scale)
        if rotary:
            self._rotaries[rotary] = self._floats(rotary[0])

        def run(x: torch.Tensor, step: Step, pool: KVPool, angles: Angles) -> torch.Tensor:
            query, key, value = qkv(x).unflatten(1, (-1, size)).split(heads, dim=1)
            transform = HeadTransform(norms[0], norms[1], epsilon, *angles[rotary])
            query = write_cache(query, key, value, pool.layers[layer], step.slots, transform)
            return out(attend(query, pool.layers[layer], step, layer, scale).flatten(1))

        return _Block(self._floats(block.norm), run)

    def _mlp(self, block: MlpBlock, built: Mapping[nn.Module, Any]) -> _Block:
        gate_up, down = _product([block.gate, block.up], built), _product([block.down], built)
        return _Block(self._floats(block.norm), lambda x, *_: down(silu_and_multiply(gate_up(x))))

    def _moe(self, block: MoeBlock, built: Mapping[nn.Module, Any]) -> _Block:
        router, experts = block.router.to(self._device, self._dtype, copy=True), built[block.experts]
        top_k, normalize = block.top_k, block.normalize
        return _Block(
            self._floats(block.norm),
            lambda x, step, *_: experts.launch(x, *route(F.linear(x, router), top_k, normalize), step),
        )

    def _floats(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().to(self._device, torch.float32, copy=True)


def _product(
    projections: Sequence[Projection], built: Mapping[nn.Module, Any]
) -> Callable[[torch.Tensor], torch.Tensor]:
    """Their outputs side by side. It takes several products only if they are quantised in different ways."""
    matrices = list({id(matrix := built[each].matrix): matrix for each in projections}.values())
    if len(matrices) == 1:
        return lambda x: multiply(x, matrices[0])
    return lambda x: torch.cat([multiply(x, matrix) for matrix in matrices], dim=1)
