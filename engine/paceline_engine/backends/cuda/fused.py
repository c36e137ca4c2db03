"""The layers of a model that its family describes as blocks, in about ten launches each.

Q, K and V are one product, and so are gate and up. The residual stays in fp32, and a block's result is
added to it by the kernel that computes the next block's norm.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import MISSING, dataclass, fields
from itertools import count
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from paceline_engine.backends.cuda.kernels.attention import attend
from paceline_engine.backends.cuda.kernels.cache_write import HeadTransform, write_cache
from paceline_engine.backends.cuda.kernels.elementwise import add_and_norm, silu_and_multiply
from paceline_engine.backends.cuda.kernels.experts import route
from paceline_engine.backends.cuda.kernels.products import multiply
from paceline_engine.backends.cuda.modules import using_kernels, with_taps
from paceline_engine.backends.cuda.step import Step
from paceline_engine.cache.pool import KVPool
from paceline_engine.models.blocks import AttentionBlock, Block, Decoder, Mlp, MlpBlock, MoeBlock
from paceline_engine.models.projections import Projection
from paceline_engine.parallel.group import Group

_Rotary = tuple[torch.Tensor, float]  # a block's frequencies and scale; blocks mostly share one tensor
Angles = dict[_Rotary | None, tuple[torch.Tensor, ...]]  # the cosines and sines of a step's positions
_Run = Callable[[torch.Tensor, Step, KVPool, Angles], torch.Tensor]  # from a block's normalised input


@dataclass(frozen=True)
class _Block:
    norm: torch.Tensor
    run: _Run


def can_fuse(decoder: Decoder) -> bool:
    """These kernels compute Llama's and Mixtral's layers. Other models run on transformers' modules."""
    return _has_no_options(decoder) and all(map(_has_kernels, decoder.blocks))


def _has_kernels(block: Block) -> bool:
    if block.norm is None or not _has_no_options(block):
        return False
    match block:
        case AttentionBlock():
            whole_heads = block.frequencies is None or 2 * len(block.frequencies) == block.cache.key_size
            return whole_heads and len(block.qkv) == 3
        case MlpBlock():
            return _is_swiglu(block.mlp)
        case MoeBlock():
            return _has_no_options(block.router) and all(map(_is_swiglu, block.experts))
    return False


def _has_no_options(description: Any) -> bool:
    """Whether each field of a dataclass that has a default is at it. So a new option is declined too."""
    options = ((getattr(description, each.name), each.default) for each in fields(description))
    return all(
        default is MISSING or (value is None if default is None else value == default)
        for value, default in options
    )


def _is_swiglu(mlp: Mlp) -> bool:
    return mlp.gate is not None and mlp.activation.function == "silu"


def stacks_of(decoder: Decoder) -> Iterator[Sequence[Projection]]:
    """The projections that share an input, and so can be one matrix."""
    for block in decoder.blocks:
        if isinstance(block, AttentionBlock):
            yield block.qkv
        elif isinstance(block, MlpBlock):
            yield _gate_and_up(block.mlp)


def _gate_and_up(mlp: Mlp) -> Sequence[Projection]:
    return [projection for projection in (mlp.gate, mlp.up) if projection is not None]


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
        taps: Sequence[int] = (),
    ) -> None:
        """`built` has the module that took each placeholder's place. It is not kept."""
        self._group, self._device, self._dtype, self._epsilon = group, device, dtype, decoder.epsilon
        self._embedding, self._head = model.get_input_embeddings(), model.get_output_embeddings()
        self._final_norm = None if decoder.final_norm is None else self._floats(decoder.final_norm)
        self._rotaries: dict[_Rotary, torch.Tensor] = {}  # with their frequencies on the device
        self._blocks: list[_Block] = []
        self._taps = decoder.tapped_blocks(taps)
        layers = count()  # of the KV pool
        for block in decoder.blocks:
            match block:
                case AttentionBlock():
                    run = self._attention(block, next(layers), built)
                case MlpBlock():
                    run = self._mlp(block.mlp, built)
                case MoeBlock():
                    run = self._moe(block, built)
            assert block.norm is not None
            self._blocks.append(_Block(self._floats(block.norm), run))

    @torch.inference_mode()
    def layers(self, step: Step, pool: KVPool, hidden: torch.Tensor | None) -> torch.Tensor:
        residual = (self._embedding(step.tokens) if hidden is None else hidden).to(torch.float32, copy=True)
        angles: Angles = {None: ()}
        for rotary, frequencies in self._rotaries.items():
            radians, scale = step.positions[:, None] * frequencies, rotary[1]
            cos, sin = radians.cos(), radians.sin()
            angles[rotary] = (cos, sin) if scale == 1 else (cos * scale, sin * scale)
        term, tapped = None, []
        for index, block in enumerate(self._blocks):
            x = add_and_norm(residual, term, block.norm, self._epsilon, self._dtype)
            tapped += [residual.clone()] if index in self._taps else []
            term = self._group.all_reduce_sum(block.run(x, step, pool, angles))
        if self._final_norm is None:
            return with_taps(torch.add(residual, term), tapped)  # type: ignore[arg-type]
        last = add_and_norm(residual, term, self._final_norm, self._epsilon, self._dtype)
        around_norm = enumerate((residual, last), len(self._blocks))
        return with_taps(last, tapped + [each for index, each in around_norm if index in self._taps])

    def head(self, hidden: torch.Tensor) -> torch.Tensor:
        with using_kernels():
            logits: torch.Tensor = self._head(hidden)
        return logits

    def _attention(self, block: AttentionBlock, layer: int, built: Mapping[nn.Module, Any]) -> _Run:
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
            query = write_cache(query, key, value, pool.layers[layer], step.slots_of(layer), transform)
            return out(attend(query, pool.layers[layer], step, layer, scale).flatten(1))

        return run

    def _mlp(self, mlp: Mlp, built: Mapping[nn.Module, Any]) -> _Run:
        gate_up, down = _product(_gate_and_up(mlp), built), _product([mlp.down], built)
        return lambda x, *_: down(silu_and_multiply(gate_up(x)))

    def _moe(self, block: MoeBlock, built: Mapping[nn.Module, Any]) -> _Run:
        router = block.router.weight.to(self._device, self._dtype, copy=True)
        experts, top_k, normalize = built[block.placeholder], block.router.top_k, block.router.normalize
        return lambda x, step, *_: experts.launch(x, *route(F.linear(x, router), top_k, normalize), step)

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
