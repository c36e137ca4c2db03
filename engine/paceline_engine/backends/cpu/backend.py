"""The native kernels: whole blocks where the family describes them, and otherwise single operations."""

from contextlib import suppress
from typing import Any

import torch
from torch import nn

from paceline_engine.backends.base import Backend
from paceline_engine.backends.cpu.fused import FusedForward, can_fuse
from paceline_engine.backends.cpu.fused_mtp import FusedMtp
from paceline_engine.backends.cpu.modules import LAYOUT, NativeAttention, PackedExperts, PackedLinear
from paceline_engine.backends.cpu.packing import Packer
from paceline_engine.backends.transformers_forward import TransformersForward
from paceline_engine.batch import Forward
from paceline_engine.kernels import native
from paceline_engine.models.families import family_of
from paceline_engine.models.heads.mtp import Mtp
from paceline_engine.models.projections import Embedding, Experts, Projection
from paceline_engine.parallel.group import Group
from paceline_engine.quant.weight import Unstackable


class CpuBackend(Backend):
    attention = NativeAttention
    cache_layout = LAYOUT
    has_kernels = True
    int8_drafts = True

    def __init__(self, device: torch.device, group: Group, rank_threads: int, *, fuse: bool) -> None:
        super().__init__(device, group, rank_threads)
        self.name, self.tile_rows = "fused" if fuse else "packed", native.TILE_ROWS
        self._packer = Packer()

    def build(self, model: Any, dtype: torch.dtype) -> Forward:
        decoder, fused = family_of(model).decoder(model) if self.name == "fused" else None, None
        if decoder and can_fuse(decoder):
            with suppress(Unstackable):  # a layer's projections are quantised in different ways
                fused = FusedForward(model, decoder, self.group, self.taps)
        if self.group.all_reduce_min(fused is not None)[0] and fused:
            return fused
        self.name = "packed"
        self.modules = forward = TransformersForward(model, self, torch.float32)
        forward.weight_bytes += self._packer.packed_bytes
        return forward

    def fused_head(self, head: nn.Module, output: nn.Module) -> FusedMtp | None:
        decoder = head.as_decoder(head.norm) if isinstance(head, Mtp) and self.name == "fused" else None
        with suppress(Unstackable):
            return FusedMtp(head, decoder, output, self) if decoder and can_fuse(decoder) else None
        return None

    def start(self) -> str:
        # What is left to torch is too small to parallelise, and its idle threads would spin on our cores.
        torch.set_num_threads(1)
        threads = native.set_threads(self.rank_threads)
        return f"{self.name} {native.variants()[0]} kernels, {self.weight_format} weights, {threads} threads"

    def linear(self, projection: Projection) -> nn.Module:
        return PackedLinear(projection, self._packer)

    def experts(self, experts: Experts) -> nn.Module:
        return PackedExperts(experts, self._packer)

    def embedding(self, table: torch.Tensor) -> Embedding:
        return self._packer.keep_table(table)

    def head_and_embedding(self, head: Projection, table: torch.Tensor) -> tuple[nn.Module, Embedding]:
        matrix, embedding = self._packer.pack_tied(head.read(), head.bias, table)
        return PackedLinear(head, self._packer, matrix), embedding
