"""Recurrent layers over trees in torch's own operations, a token at a time. The oracle for the kernels."""

from collections import Counter
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from paceline_engine.batch import Batch, Span
from paceline_engine.cache.pages import NO_STATE
from paceline_engine.cache.pool import LayerCache
from paceline_engine.models.mixers import KEY_EPSILON, Recurrence
from paceline_engine.tree import ROOT


@dataclass(frozen=True)
class _State:
    history: torch.Tensor
    matrices: torch.Tensor


def recur(layer: Recurrence, cache: LayerCache, batch: Batch, inputs: torch.Tensor) -> torch.Tensor:
    parts = inputs.float().split([len(span.tokens) for span in batch.spans])
    outputs = [
        row for span, new in zip(batch.spans, parts, strict=True) for row in _walk(layer, cache, span, new)
    ]
    return torch.stack(outputs).to(inputs.dtype)


def _walk(layer: Recurrence, cache: LayerCache, span: Span, new: torch.Tensor) -> list[torch.Tensor]:
    """The outputs of the span's rows."""
    use, shapes = span.state, layer.spec.state_shapes()
    state = _State(new.new_zeros(shapes["history"]), new.new_zeros(shapes["matrices"]))
    if use.source != NO_STATE:
        state = _State(cache["history"][use.source], cache["matrices"][use.source])
    tokens = torch.stack([*(cache["inputs"][use.source, index] for index in use.kept), *new])
    trunk, nodes = tokens.split([len(tokens) - len(span.parents), len(span.parents)])
    saves, outputs = dict(use.saves), []
    for position, token in enumerate(trunk, span.trunk - len(trunk) + 1):
        state, output = _advance(layer, state, token)
        outputs.append(output)
        if position in saves:
            _store(cache, saves[position], state)
    if use.target != NO_STATE:
        _store(cache, use.target, state)
        cache["inputs"][use.target, : len(nodes)] = nodes
    states, children = {ROOT: state}, Counter(span.parents)
    for node, (parent, token) in enumerate(zip(span.parents, nodes, strict=True)):
        children[parent] -= 1
        state, output = _advance(layer, states[parent] if children[parent] else states.pop(parent), token)
        outputs.append(output)
        if children[node]:
            states[node] = state
    return outputs[len(use.kept) :]


def _store(cache: LayerCache, index: int, state: _State) -> None:
    cache["history"][index], cache["matrices"][index] = state.history, state.matrices


def _advance(layer: Recurrence, state: _State, token: torch.Tensor) -> tuple[_State, torch.Tensor]:
    spec = layer.spec
    taps = torch.cat([state.history, token[None, : spec.channels]])
    convolved = (taps * layer.kernel).sum(dim=0) + layer.bias
    if not spec.heads:
        return _State(taps[1:], state.matrices), convolved
    channels, split = F.silu(convolved), 2 * spec.key_heads * spec.key_size
    pair, value = channels[:split].view(2, spec.key_heads, -1), channels[split:].view(spec.heads, -1)
    if spec.delta:
        pair = pair * torch.rsqrt(pair.square().sum(dim=2, keepdim=True) + KEY_EPSILON)
    query, key = pair.repeat_interleave(spec.heads // spec.key_heads, dim=1)[..., None]
    gates = token[spec.channels :].view(-1, spec.heads)
    step = F.softplus(gates[0] + layer.step_bias).clamp(*layer.step_limits)
    matrices = state.matrices * (layer.rate * step).exp()[:, None, None]
    if spec.delta:
        query = query * spec.key_size**-0.5
        written = gates[1].sigmoid()[:, None] * (value - (key * matrices).sum(dim=1))
    else:
        written = step[:, None] * value
    matrices = matrices + key * written[:, None]
    output = (query * matrices).sum(dim=1) + layer.skip[:, None] * value
    return _State(taps[1:], matrices), output.flatten()
