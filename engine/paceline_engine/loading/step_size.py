"""How many bytes of weights one decode step reads, from a model's config. A step's time follows from that."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig

from paceline_engine import kernels
from paceline_engine.devices import choose_device
from paceline_engine.loading.checkpoint import Checkpoint
from paceline_engine.loading.precision import Precision, head_formats
from paceline_engine.loading.weight_estimate import expert_share
from paceline_engine.models.heads.base import Head
from paceline_engine.models.projections import (
    Experts,
    Projection,
    insert_placeholders,
    modules_of,
    online_format_of,
)
from paceline_engine.quant.formats import scheme_of
from paceline_engine.settings import EngineSettings, HeadSettings


@dataclass(frozen=True)
class StepSize:
    weight_bytes: int
    weight_format: str


@dataclass(frozen=True)
class _Hardware:
    gpu: bool
    cpu_kernels: bool

    @classmethod
    def of(cls, settings: EngineSettings) -> "_Hardware":
        # A GPU that is named need not be in this machine.
        named = re.fullmatch(r"cuda(:\d+)?", settings.device)
        gpu = bool(named) or choose_device(settings.device, 0, 1).type != "cpu"
        return cls(gpu, not (gpu or kernels.unavailable or settings.backend == "reference"))

    def dense_bits(self, precision: Precision) -> int:
        """Without the kernels, a CPU keeps dense weights in fp32."""
        return precision.stored_bits if self.gpu or self.cpu_kernels else 32


def step_size(checkpoint: Checkpoint, skeleton: Any, settings: EngineSettings, *, draft: bool) -> StepSize:
    """For one token, in the format that loading on this machine would choose. Raises ModelError."""
    hardware = _Hardware.of(settings)
    with checkpoint.reading("config"):
        precision = Precision.of(checkpoint, settings, int8_by_default=draft and hardware.cpu_kernels)
        total = _bytes(
            skeleton, precision, hardware, expert_share(skeleton)[1], skeleton.get_output_embeddings()
        )
    return _step_size(total, precision, hardware)


def head_step_size(
    head: Head, checkpoint: Checkpoint, skeleton: Any, settings: EngineSettings, wanted: HeadSettings
) -> StepSize:
    """Of a round's first step, with its whole vocabulary. `checkpoint` and `skeleton` are the target's."""
    hardware = _Hardware.of(settings)
    has_kernels = hardware.cpu_kernels or (hardware.gpu and settings.backend != "reference")
    layers, outputs = head_formats(wanted, has_kernels=has_kernels, int8_drafts=hardware.cpu_kernels)
    precision = replace(Precision.of(checkpoint, settings, int8_by_default=False), online_format=layers)
    if wanted.checkpoint:
        own = Checkpoint(wanted.checkpoint, EngineSettings(download_dir=settings.download_dir))
        config = PreTrainedConfig()
        config.quantization_config = own.config_fields.get("quantization_config")
        precision = replace(precision, scheme=scheme_of(config, own.folder), gguf=None)
    insert_placeholders(head)
    total = _bytes(head, precision, hardware, expert_share(skeleton)[1], stored_name=head.stored_name)

    rows = head.draft_vocabulary or skeleton.config.vocab_size
    if head.clusters:
        count, scored = head.clusters
        rows = count + rows * scored // count
    matrix = Projection(partial(torch.empty, 0), rows, head.logit_inputs)
    total += matrix.estimated_bytes(outputs, hardware.dense_bits(precision))
    return _step_size(total, precision, hardware)


def _step_size(total: float, precision: Precision, hardware: _Hardware) -> StepSize:
    if precision.prequantized or precision.online_format:
        return StepSize(int(total), precision.weight_format(torch.float32))
    return StepSize(int(total), f"{hardware.dense_bits(precision)}-bit")


def _bytes(
    model: nn.Module,
    precision: Precision,
    hardware: _Hardware,
    experts_used: float,
    output: nn.Module | None = None,
    stored_name: Callable[[str], str] = str,
) -> float:
    """The output matrix counts whole, even if tied to the embedding. Of experts, a token's share does."""
    dense_bits = hardware.dense_bits(precision)
    routed = {each for _, experts in modules_of(model, Experts) for each in experts.modules()}
    total = _other_parameters(model) * (dense_bits if hardware.gpu else 32) / 8
    for name, projection in modules_of(model, Projection):
        is_output, scales = projection is output, hardware.cpu_kernels
        stored = None if is_output else precision.quantized_bits(stored_name(name), float32_scales=scales)
        stored = stored or precision.block_bits(stored_name(name), keeps_blocks=not hardware.gpu)
        online = None if stored else precision.online_format
        size = projection.estimated_bytes(
            online and online_format_of(name, is_output, online), stored or dense_bits
        )
        total += size * (experts_used if projection in routed else 1)
    return total


def _other_parameters(skeleton: nn.Module) -> int:
    """Norms and the like. Embedding tables are left out, as a token reads one row of each."""
    modules = (each for each in skeleton.modules() if not isinstance(each, nn.Embedding))
    return sum(parameter.numel() for each in modules for parameter in each.parameters(recurse=False))
