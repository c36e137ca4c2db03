"""Recurrent layers, by kind. Each replaces transformers' module, and takes one rank's share of its heads.

A mixer multiplies all of a step's rows at once. Only its `Recurrence` knows which row follows which.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from paceline_engine.cache.specs import RecurrentSpec
from paceline_engine.errors import ModelError
from paceline_engine.models.projections import Projection

KEY_EPSILON = 1e-6  # in the delta rule's normalisation of queries and keys


class Recurrence(nn.Module):
    """A placeholder for the part that has state: from [rows, spec.input_size] to [rows, spec.output_size].

    It convolves the channels. If the spec has heads, it applies SiLU, and then for each head and token:

        step = clamp(softplus(step + step_bias), *step_limits)
        matrix *= exp(rate * step)
        matrix += outer(key, step * value)                                    # Mamba-2, or
        matrix += outer(key, sigmoid(strength) * (value - key @ matrix))      # the delta rule
        output = query @ matrix + skip * value

    Under the delta rule, keys are first scaled to length 1, and queries to key_size ** -0.5.
    """

    kernel: torch.Tensor  # [taps, channels], the oldest tap first
    bias: torch.Tensor
    rate: torch.Tensor
    step_bias: torch.Tensor
    skip: torch.Tensor

    def __init__(
        self,
        spec: RecurrentSpec,
        convolution: Any,
        channels: Sequence[slice],
        step_limits: Sequence[float] | None = None,
        **by_head: torch.Tensor,
    ) -> None:
        super().__init__()
        self.spec, self.step_limits = spec, tuple(step_limits or (0.0, math.inf))
        kernel = _rows(convolution.weight[:, 0], channels).T
        bias = (
            kernel.new_zeros(spec.channels) if convolution.bias is None else _rows(convolution.bias, channels)
        )
        unset = {name: kernel.new_zeros(spec.heads) for name in ("rate", "step_bias", "skip")}
        for name, tensor in (unset | by_head | {"kernel": kernel, "bias": bias}).items():
            self.register_buffer(name, tensor.detach().float().contiguous().clone())


class RankSum(nn.Identity):
    """A placeholder for the sum of a tensor over the tensor-parallel ranks."""


class Mixer(nn.Module):
    """A subclass takes transformers' module, with placeholders for its projections, and (rank, ranks)."""

    def forward(self, hidden_states: torch.Tensor, *arguments: object, **options: object) -> torch.Tensor:
        return self.mix(hidden_states[0])[None]

    def mix(self, hidden: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError


class ShortConvolution(Mixer):
    """LFM2's: a convolution between two gates."""

    def __init__(self, original: Any, rank: int, ranks: int) -> None:
        super().__init__()
        width, taps = original.conv.weight.shape[::2]
        own = _share(width, "convolution channels", rank, ranks)
        self.in_proj, self.out_proj = original.in_proj, original.out_proj
        self.in_proj.take_rows(*(_shifted(own, part * width) for part in range(3)))
        _take_columns(self.out_proj, own, rank, ranks)
        self.recurrence = Recurrence(RecurrentSpec(width // ranks, taps), original.conv, [own])

    def mix(self, hidden: torch.Tensor) -> torch.Tensor:
        before, after, x = self.in_proj(hidden).chunk(3, dim=1)
        out: torch.Tensor = self.out_proj(after * self.recurrence(before * x))
        return out


class GatedDeltaNet(Mixer):
    """Qwen3.5's. Each head's output is normalised, and then gated."""

    norm: torch.Tensor

    def __init__(self, original: Any, rank: int, ranks: int) -> None:
        super().__init__()
        _require_silu(original.activation)
        key_size, value_size, keys = original.head_k_dim, original.head_v_dim, original.key_dim
        heads = _share(original.num_v_heads, "recurrent heads", rank, ranks)
        key_heads = _key_share(original.num_k_heads, rank, ranks)
        own_keys, own_values = _scaled(key_heads, key_size), _scaled(heads, value_size)
        channels = own_keys, _shifted(own_keys, keys), _shifted(own_values, 2 * keys)
        self.in_proj_qkv, self.in_proj_z = original.in_proj_qkv, original.in_proj_z
        self.in_proj_a, self.in_proj_b = original.in_proj_a, original.in_proj_b
        self.out_proj = original.out_proj
        if ranks > 1:
            self.in_proj_qkv.take_rows(*channels)
            self.in_proj_z.take_rows(own_values)
            self.in_proj_a.take_rows(heads)
            self.in_proj_b.take_rows(heads)
        _take_columns(self.out_proj, own_values, rank, ranks)
        sizes = _count(heads), _count(key_heads), key_size, value_size
        self.recurrence = Recurrence(
            RecurrentSpec(sum(map(_count, channels)), original.conv_kernel_size, *sizes, delta=True),
            original.conv1d,
            channels,
            rate=-original.A_log[heads].float().exp(),
            step_bias=original.dt_bias[heads],
        )
        self.register_buffer("norm", original.norm.weight.detach().float())
        self.epsilon: float = original.norm.variance_epsilon

    def mix(self, hidden: torch.Tensor) -> torch.Tensor:
        inputs = torch.cat([self.in_proj_qkv(hidden), self.in_proj_a(hidden), self.in_proj_b(hidden)], dim=1)
        heads = self.recurrence(inputs).float().unflatten(1, (-1, len(self.norm)))
        normalised = F.rms_norm(heads, self.norm.shape, self.norm, self.epsilon).flatten(1)
        out: torch.Tensor = self.out_proj((normalised * F.silu(self.in_proj_z(hidden))).to(hidden.dtype))
        return out


class Mamba2(Mixer):
    """Its C, B and x are the queries, keys and values. The output is gated, and then normalised by group."""

    norm: torch.Tensor

    def __init__(self, original: Any, rank: int, ranks: int) -> None:
        super().__init__()
        _require_silu(original.activation)
        key_size, value_size, width = original.ssm_state_size, original.head_dim, original.intermediate_size
        heads = _share(original.num_heads, "recurrent heads", rank, ranks)
        groups, keys = _key_share(original.n_groups, rank, ranks), original.n_groups * key_size
        own_keys, own_values = _scaled(groups, key_size), _scaled(heads, value_size)
        channels = _shifted(own_keys, width + keys), _shifted(own_keys, width), own_values
        self.in_proj, self.out_proj = original.in_proj, original.out_proj
        steps = _shifted(heads, 2 * (width + keys))
        self.in_proj.take_rows(own_values, *(_shifted(part, width) for part in channels), steps)
        _take_columns(self.out_proj, own_values, rank, ranks)
        sizes = _count(heads), _count(groups), key_size, value_size
        self.recurrence = Recurrence(
            RecurrentSpec(sum(map(_count, channels)), original.conv_kernel_size, *sizes),
            original.conv1d,
            channels,
            original.time_step_limit,
            rate=-original.A_log[heads].float().exp(),
            step_bias=original.dt_bias[heads],
            skip=original.D[heads],
        )
        self.register_buffer("norm", original.norm.weight[own_values].detach().float())
        self.epsilon: float = original.norm.variance_epsilon
        self._groups, self._group_count, self._group_size = (
            groups,
            original.n_groups,
            width // original.n_groups,
        )
        self.group_sum = RankSum() if ranks > original.n_groups else None

    def mix(self, hidden: torch.Tensor) -> torch.Tensor:
        projected, width = self.in_proj(hidden), len(self.norm)
        gated = self.recurrence(projected[:, width:]).float() * F.silu(projected[:, :width].float())
        groups = gated.unflatten(1, (_count(self._groups), -1))
        squares = groups.square().sum(dim=2)
        if self.group_sum:  # several ranks hold parts of one group
            everyone = F.pad(squares, (self._groups.start, self._group_count - self._groups.stop))
            squares = self.group_sum(everyone)[:, self._groups]
        normalised = groups * torch.rsqrt(squares / self._group_size + self.epsilon)[:, :, None]
        out: torch.Tensor = self.out_proj((normalised.flatten(1) * self.norm).to(hidden.dtype))
        return out


def _require_silu(activation: str) -> None:
    if activation not in ("silu", "swish"):
        raise ModelError(
            f"its recurrent layers use the activation {activation}, and only silu is implemented"
        )


def _share(count: int, what: str, rank: int, ranks: int) -> slice:
    if count % ranks:
        raise ModelError(f"its {count} {what} do not divide by -tp {ranks}")
    return slice(count // ranks * rank, count // ranks * (rank + 1))


def _key_share(count: int, rank: int, ranks: int) -> slice:
    """With more ranks than key heads, neighbouring ranks hold the same one."""
    if ranks % count:
        return _share(count, "recurrent key heads", rank, ranks)
    return slice(rank * count // ranks, rank * count // ranks + 1)


def _take_columns(projection: Projection, own: slice, rank: int, ranks: int) -> None:
    if ranks > 1:
        projection.take_columns(own, with_bias=not rank)


def _rows(tensor: torch.Tensor, parts: Sequence[slice]) -> torch.Tensor:
    return torch.cat([tensor[part] for part in parts])


def _count(part: slice) -> int:
    return int(part.stop - part.start)


def _scaled(part: slice, size: int) -> slice:
    return slice(part.start * size, part.stop * size)


def _shifted(part: slice, offset: int) -> slice:
    return slice(part.start + offset, part.stop + offset)
