"""The native kernels: whole blocks where the family describes them, and otherwise single operations."""

import logging
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from paceline_engine.backends.base import Backend
from paceline_engine.backends.cpu.compression import compression_pays
from paceline_engine.backends.cpu.fused import FusedForward, can_fuse
from paceline_engine.backends.cpu.fused_mtp import FusedMtp
from paceline_engine.backends.cpu.modules import LAYOUT, NativeAttention, PackedExperts, PackedLinear
from paceline_engine.backends.cpu.packing import Packer
from paceline_engine.backends.transformers_forward import TransformersForward
from paceline_engine.batch import Forward
from paceline_engine.kernels import native
from paceline_engine.models.families import family_of
from paceline_engine.models.heads.mtp import Mtp
from paceline_engine.models.projections import Embedding, Experts, Projection, modules_of
from paceline_engine.parallel.group import Group
from paceline_engine.quant.weight import Table, Unstackable
from paceline_engine.settings import EngineSettings

log = logging.getLogger(__name__)


class CpuBackend(Backend):
    attention = NativeAttention
    cache_layout = LAYOUT
    has_kernels = True
    int8_drafts = True

    def __init__(
        self, device: torch.device, group: Group, rank_threads: int, settings: EngineSettings
    ) -> None:
        super().__init__(device, group, rank_threads)
        self.name, self.tile_rows = "packed" if settings.backend == "packed" else "fused", native.TILE_ROWS
        self._narrow, self._compression = settings.activation_dtype == "auto", settings.weight_compression
        self._bf12 = False
        self._packer = self._new_packer()

    def build(self, model: Any, dtype: torch.dtype) -> Forward:
        decoder, fused = family_of(model).decoder(model) if self.name == "fused" else None, None
        self._bf12 = self._compresses(model)
        packer = self._new_packer()
        if decoder and can_fuse(decoder):
            try:
                fused = FusedForward(model, decoder, packer, self.group, self.taps)
            except Unstackable:
                log.warning("a layer's projections are quantised in different ways, so layers are not fused")
        if self.group.all_reduce_min(fused is not None)[0] and fused:
            self.rounds_inputs = packer.rounds_inputs
            return fused
        self.name = "packed"
        # An unlisted family is checked against its own forward pass, and rounding would blur that check.
        self._narrow &= bool(family_of(model).model_types)
        self._packer = self._new_packer()
        self.modules = forward = TransformersForward(model, self, torch.float32)
        forward.weight_bytes += self._packer.packed_bytes
        self.rounds_inputs = self._packer.rounds_inputs
        return forward

    def _compresses(self, model: Any) -> bool:
        if self.weight_format != "bfloat16" or self._compression == "off":
            return False
        weights = sum(each.outputs * each.inputs for _, each in modules_of(model, Projection))
        return self._compression == "on" or compression_pays(
            weights, self.rank_threads, narrow_inputs=self._narrow
        )

    def _new_packer(self) -> Packer:
        return Packer(narrow_inputs=self._narrow, bf12=self._bf12)

    def fused_head(self, head: nn.Module, output: nn.Module) -> FusedMtp | None:
        decoder = head.as_decoder(head.norm) if isinstance(head, Mtp) and self.name == "fused" else None
        if decoder and can_fuse(decoder):
            with suppress(Unstackable):
                return FusedMtp(head, decoder, output, self, self._new_packer())
        return None

    def start(self) -> str:
        # What is left to torch is too small to parallelise, and its idle threads would spin on our cores.
        torch.set_num_threads(1)
        threads = native.set_threads(self.rank_threads)
        weights = f"{self.weight_format} weights{' in 12 bits' if self._bf12 else ''}"
        return f"{self.name} {native.variants()[0]} kernels, {weights}, {threads} threads"

    def linear(self, projection: Projection) -> nn.Module:
        return PackedLinear(projection, self._packer)

    def experts(self, experts: Experts) -> nn.Module:
        return PackedExperts(experts, self._packer)

    def embedding(self, table: Table) -> Embedding:
        return self._packer.keep_table(table)

    def head_and_embedding(self, head: Projection, table: Table) -> tuple[nn.Module, Embedding]:
        matrix, embedding = self._packer.pack_tied(head.read(), head.bias, table)
        return PackedLinear(head, self._packer, matrix), embedding
