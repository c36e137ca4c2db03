"""Turns transformers' modules into blocks, for the families whose modules have the usual names.

These see which parts a module has, and not what its `forward` does with them. So a family may use them only
for modules that compute what `blocks.py` says.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from paceline_engine.cache.specs import AttentionSpec
from paceline_engine.models.blocks import (
    Activation,
    AttentionBlock,
    Block,
    Decoder,
    Mlp,
    MlpBlock,
    MoeBlock,
    Router,
)
from paceline_engine.models.family import configured_window
from paceline_engine.models.projections import Experts, MissingLayer, Projection, is_silu
from paceline_engine.quant.weight import dequantized

NormWeight = Callable[[Any], torch.Tensor]  # from a norm's module to what it multiplies by


class Unfusable(Exception):
    """No block computes what a module does."""


def plain_weight(norm: Any) -> torch.Tensor:
    weight: torch.Tensor = norm.weight
    return weight


def one_plus_weight(norm: Any) -> torch.Tensor:
    """As in Gemma 2, Gemma 3 and Qwen3.5."""
    return 1 + plain_weight(norm).float()


def own_layers(model: Any) -> dict[int, Any]:
    """This pipeline stage's layers, by their index in the model."""
    return {i: layer for i, layer in enumerate(model.model.layers) if not isinstance(layer, MissingLayer)}


def decoder_of(
    model: Any, blocks_of: Callable[[Any], Iterable[Block]], weight_of: NormWeight = plain_weight
) -> Decoder | None:
    """None if `blocks_of`, which is given each of the stage's layers in turn, raises Unfusable."""
    blocks: list[Block] = []
    first_blocks = {}
    try:
        for index, layer in own_layers(model).items():
            first_blocks[index] = len(blocks)
            blocks += blocks_of(layer)
    except Unfusable:
        return None
    if isinstance(model.model.norm, MissingLayer):
        return Decoder(blocks, None, model.config.rms_norm_eps, first_blocks)
    first_blocks |= {len(model.model.layers) + after: len(blocks) + after for after in (0, 1)}
    return Decoder(blocks, weight_of(model.model.norm), model.config.rms_norm_eps, first_blocks)


def attention_block(
    attention: Any,
    norm: Any,
    rotary: Any,
    weight_of: NormWeight = plain_weight,
    *,
    kv_from: AttentionBlock | None = None,
) -> AttentionBlock:
    """`norm` is the module before `attention`, and `rotary` the model's rotary embedding, or None."""
    if not attention.is_causal:
        raise Unfusable
    size, parts = attention.head_dim, (getattr(attention, f"{part}_proj", None) for part in "qkv")
    qkv = tuple(part for part in parts if part is not None)
    kv_heads = kv_from.cache.kv_heads if kv_from else attention.k_proj.outputs // size
    # A model with several rotary embeddings names each after the layers that use it.
    prefix = "" if rotary is None or hasattr(rotary, "inv_freq") else f"{attention.layer_type}_"
    return AttentionBlock(
        norm=weight_of(norm),
        qkv=qkv,
        out=attention.o_proj,
        cache=AttentionSpec(kv_heads, size, size, configured_window(attention)),
        scale=attention.scaling,
        frequencies=None if rotary is None else getattr(rotary, f"{prefix}inv_freq"),
        rotary_scale=1.0 if rotary is None else getattr(rotary, f"{prefix}attention_scaling"),
        query_norm=weight_of(attention.q_norm) if hasattr(attention, "q_norm") else None,
        key_norm=weight_of(attention.k_norm) if hasattr(attention, "k_norm") else None,
        sinks=getattr(attention, "sinks", None),
        gated=attention.q_proj.outputs == 2 * attention.o_proj.inputs,
        kv_from=kv_from,
    )


def feed_forward_block(module: Any, norm: Any, weight_of: NormWeight = plain_weight) -> MlpBlock | MoeBlock:
    """For an MLP, or for a mixture of experts with its router. `norm` is the module before it."""
    if not hasattr(module, "experts"):
        return MlpBlock(norm=weight_of(norm), mlp=_mlp(module, activation_of(module)))
    if isinstance(getattr(module, "fc1_latent_proj", None), Projection):  # Nemotron-H's narrower experts
        raise Unfusable
    shared = getattr(module, "shared_expert", None) or getattr(module, "shared_experts", None)
    return MoeBlock(
        norm=weight_of(norm),
        router=_router(module.gate if hasattr(module, "gate") else module.router),
        experts=experts_of(module.experts),
        placeholder=module.experts,
        shared=None if shared is None else _mlp(shared, activation_of(shared)),
        shared_gate=getattr(module, "shared_expert_gate", None),
    )


def experts_of(experts: Any) -> list[Mlp]:
    if not isinstance(experts, Experts):
        raise Unfusable
    activation = activation_of(experts.shell)
    return [_mlp(each, activation) for each in experts.mlps]


def activation_of(module: Any) -> Activation:
    """Of a module that has an `act_fn`, or of gpt-oss's experts."""
    if type(module).__name__ == "GptOssExperts":
        return Activation("clamped_silu", module.alpha, module.limit)
    if is_silu(module.act_fn):
        return Activation("silu")
    match type(module.act_fn).__name__:
        case "GELUTanh" | "NewGELUActivation":
            return Activation("gelu_tanh")
        case "ReLUSquaredActivation":
            return Activation("relu_squared")
    raise Unfusable


def dense_weight(projection: Projection) -> torch.Tensor:
    """For a router, which a block has unquantised."""
    return dequantized(projection.read())


def _mlp(module: Any, activation: Activation) -> Mlp:
    return Mlp(getattr(module, "gate_proj", None), module.up_proj, module.down_proj, activation)


def _router(router: Any) -> Router:
    normalize, bias = getattr(router, "norm_topk_prob", True), getattr(router, "bias", None)
    if not hasattr(router, "e_score_correction_bias"):
        return Router(weight=router.weight, bias=bias, top_k=router.top_k, normalize=normalize)
    return Router(  # DeepSeek V3's, which GLM-4 MoE and Nemotron-H also have
        weight=router.weight,
        top_k=router.top_k,
        normalize=normalize,
        sigmoid=True,
        score_bias=router.e_score_correction_bias,
        groups=router.num_group,
        top_groups=router.topk_group,
        scales=torch.full((len(router.weight),), float(router.routed_scaling_factor)),
    )
