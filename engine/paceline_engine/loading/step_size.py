"""How many bytes of weights one decode step reads, from a model's config. A step's time follows from that."""

import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from paceline_engine import kernels
from paceline_engine.devices import choose_device
from paceline_engine.loading.checkpoint import Checkpoint
from paceline_engine.loading.precision import Precision
from paceline_engine.loading.weight_estimate import expert_share
from paceline_engine.models.projections import Experts, Projection, modules_of, online_format_of
from paceline_engine.settings import EngineSettings


@dataclass(frozen=True)
class StepSize:
    weight_bytes: int
    weight_format: str


def step_size(checkpoint: Checkpoint, skeleton: Any, settings: EngineSettings, *, draft: bool) -> StepSize:
    """For one token, in the format that loading on this machine would choose. Raises ModelError."""
    # A GPU that is named need not be in this machine.
    on_gpu = (
        re.fullmatch(r"cuda(:\d+)?", settings.device) or choose_device(settings.device, 0, 1).type != "cpu"
    )
    cpu_kernels = not (on_gpu or kernels.unavailable or settings.backend == "reference")
    with checkpoint.reading("config"):
        precision = Precision.of(checkpoint, settings, int8_by_default=draft and cpu_kernels)
        # Without the kernels, a CPU keeps dense weights in fp32.
        dense_bits = precision.stored_bits if on_gpu or cpu_kernels else 32
        total = _projection_bytes(skeleton, precision, dense_bits, float32_scales=cpu_kernels)
        total += _other_parameters(skeleton) * (dense_bits if on_gpu else 32) / 8
    quantized = precision.scheme or precision.online_format
    return StepSize(int(total), precision.weight_format(torch.float32) if quantized else f"{dense_bits}-bit")


def _projection_bytes(skeleton: Any, precision: Precision, dense_bits: int, *, float32_scales: bool) -> float:
    """The output head counts whole, even if tied to the embedding. Of experts, only a token's share does."""
    head, (_, used) = skeleton.get_output_embeddings(), expert_share(skeleton)
    routed = {each for _, experts in modules_of(skeleton, Experts) for each in experts.modules()}
    total = 0.0
    for name, projection in modules_of(skeleton, Projection):
        is_head = projection is head
        stored = None if is_head else precision.quantized_bits(name, float32_scales=float32_scales)
        online = precision.online_format and online_format_of(name, is_head, precision.online_format)
        total += projection.estimated_bytes(online, stored or dense_bits) * (
            used if projection in routed else 1
        )
    return total


def _other_parameters(skeleton: nn.Module) -> int:
    """Norms and the like. Embedding tables are left out, as a token reads one row of each."""
    modules = (each for each in skeleton.modules() if not isinstance(each, nn.Embedding))
    return sum(parameter.numel() for each in modules for parameter in each.parameters(recurse=False))
