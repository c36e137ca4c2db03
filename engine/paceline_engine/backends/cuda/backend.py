"""Triton kernels and CUDA graphs: fused layers where the family describes them, or transformers' modules."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from itertools import accumulate
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import nn

from paceline_engine.backends.base import Backend, Sampler
from paceline_engine.backends.cuda import self_check
from paceline_engine.backends.cuda.forward import CudaForward, Model
from paceline_engine.backends.cuda.fused import FusedModel, can_fuse, stacks_of
from paceline_engine.backends.cuda.graphs import refusing_waits
from paceline_engine.backends.cuda.head import CudaHeadForward
from paceline_engine.backends.cuda.matrix import DeviceMatrix, pack, pack_experts
from paceline_engine.backends.cuda.modules import DeviceExperts, Linear, ModuleModel, using_kernels
from paceline_engine.backends.cuda.pool import DevicePool
from paceline_engine.backends.cuda.sampling import DeviceSampler
from paceline_engine.backends.cuda.uploads import Uploads
from paceline_engine.backends.head_forward import HeadForward
from paceline_engine.backends.reference.attention import TorchAttention
from paceline_engine.backends.transformers_forward import TransformersForward
from paceline_engine.batch import MOST_SCORED_ROWS, Forward
from paceline_engine.cache.pool import NO_SIDE_POOLS, SidePools
from paceline_engine.cache.specs import CacheSpec
from paceline_engine.devices import PeakMemory, context_error, make_current
from paceline_engine.errors import BackendFailed, ModelError
from paceline_engine.models.families import family_of
from paceline_engine.models.projections import Embedding, Experts, Projection
from paceline_engine.parallel.group import Group
from paceline_engine.quant.ggml import BlockWeight
from paceline_engine.quant.ggml_conversion import widened, without_blocks
from paceline_engine.quant.weight import Table, Unstackable, Weight, stacked
from paceline_engine.sampling.samples import SampleRequest
from paceline_engine.settings import EngineSettings

# What the driver keeps for each graph, which torch's allocator does not see. An allowance, not a measurement.
_DRIVER_BYTES_PER_GRAPH = 4 << 20
# The rows of logits that a draft has memory set aside for. Its steps seldom have more: most rows are prefill.
_DRAFT_OUTPUTS = 128

_NOT_COMPILED = "its kernels do not compile or run"
_NOT_CAPTURED = "its step cannot be captured, which --enforce-eager would avoid"


class CudaBackend(Backend):
    name = "cuda"
    attention = TorchAttention  # the reference's, which the backend checks itself against
    has_kernels = True

    def __init__(
        self, device: torch.device, group: Group, rank_threads: int, settings: EngineSettings
    ) -> None:
        super().__init__(device, group, rank_threads)
        self._settings = settings
        self._uploads = Uploads(device)
        self._sampler = DeviceSampler(device, self._uploads)
        # By placeholder. The keys are weak, so that a head that fails to load gives its memory back.
        self._built: WeakKeyDictionary[nn.Module, nn.Module] = WeakKeyDictionary()
        self._matrix_bytes = 0

    def build(self, model: Any, dtype: torch.dtype) -> Forward:
        self._dtype = dtype
        decoder = family_of(model).decoder(model)
        # Fused stages pass wider hidden states to each other, so all of them fuse or none does.
        if not self.group.all_reduce_min(bool(decoder and can_fuse(decoder)))[0]:
            decoder = None
        with self._together("it cannot take the weights"), self.group.alone():
            for projections in stacks_of(decoder) if decoder else ():
                with suppress(Unstackable):
                    self._stack(projections)
            self.modules = modules = TransformersForward(model, self, dtype)
            modules.weight_bytes += self._matrix_bytes
            self._fused = decoder is not None
            layers: Model = ModuleModel(modules)
            if decoder:
                layers = FusedModel(model, decoder, self._built, self.group, self.device, dtype, self.taps)
        self._built.clear()  # the placeholders keep the checkpoint's files open
        self._forward = CudaForward(layers, modules, self._uploads, self.group.parallel, self._settings)
        self.row_buckets = self._forward.buckets
        return self._forward

    def rehearse(self, kv_dtype: torch.dtype, context: int, vocabulary_size: int, logit_count: int) -> int:
        forward, settings, group = self._forward, self._settings, self.group
        specs, self._kv_dtype = forward.cache_specs, kv_dtype
        pool = self.new_pool(specs, self_check.PAGES, kv_dtype, self_check.side_pools(specs))
        memory, most_rows = PeakMemory(self.device), settings.max_num_batched_tokens
        outputs = min(
            most_rows, max(_DRAFT_OUTPUTS if self.draft else MOST_SCORED_ROWS, settings.max_num_seqs)
        )
        with self._together(_NOT_COMPILED), group.alone():
            forward.bind(pool)
            forward.run_padding([*forward.buckets, most_rows], outputs)
            if not group.parallel.rank:
                logits = torch.zeros(2, logit_count, device=self.device)[:, :vocabulary_size]
                self._sampler.warm_up(logits)
                self_check.check_sampler(self._sampler.prepare, logits)
        with self._together(_NOT_CAPTURED):
            if not settings.enforce_eager:
                with group.alone(), refusing_waits():
                    forward.run_padding(forward.buckets, 0)
            forward.attach(pool)
        with self._together("it fails its self-check"):
            with group.in_step():  # the ranks wait for each other here, so an error must end them all
                errors = self_check.row_errors(
                    forward, pool, context, vocabulary_size, not group.parallel.pp_rank
                )
            self_check.check_errors(errors, forward.reference.activations, kv_dtype)
        with self._together("its largest step does not run"), group.alone():
            forward.run_padding([most_rows], outputs)  # beside the graphs' memory, this time
        # Beyond the logits that were measured: the sampler's penalised copy, and those joined from the ranks.
        copies = 0 if group.parallel.rank else 1 if group.parallel.ranks == 1 else 3
        graphs = 0 if settings.enforce_eager else len(forward.buckets)
        working = memory.growth() + 4 * copies * outputs * logit_count + graphs * _DRIVER_BYTES_PER_GRAPH
        # Frees the self-check's states, and the graphs: those that serve need the real pool's addresses.
        empty = self.new_pool(specs, 1, kv_dtype)
        forward.bind(empty)
        forward.reference.attach(empty)
        return working

    def start(self) -> str:
        layers = "fused" if self._fused else "unfused"
        graphs = "no graphs" if self._settings.enforce_eager else f"graphs to {self.row_buckets[-1]} rows"
        return f"{layers} Triton kernels on {self.device}, {graphs}, {self.weight_format} weights"

    def linear(self, projection: Projection) -> nn.Module:
        if projection not in self._built:
            self._stack([projection])
        return self._built[projection]

    def experts(self, experts: Experts) -> nn.Module:
        mlps: list[Any] = list(experts.mlps)
        matrices, biases = [], []
        for parts in (experts.first_parts, ["down_proj"]):
            weights = (stacked([self._read(mlp[part]) for part in parts]) for mlp in mlps)
            matrices.append(pack_experts(weights, self.device, self._dtype))
            if experts.shell.has_bias:
                bias = torch.cat([mlp[part].full_bias() for mlp in mlps for part in parts])
                biases.append(bias.view(len(mlps), -1).to(self.device, self._dtype))
        self._matrix_bytes += sum(each.nbytes for each in matrices) + sum(each.nbytes for each in biases)
        self._built[experts] = DeviceExperts(matrices[0], matrices[1], experts.shell, biases)
        return self._built[experts]

    def embedding(self, table: Table) -> Embedding:
        table = widened(table, self._dtype) if isinstance(table, BlockWeight) else table
        self._matrix_bytes += table.nbytes
        return partial(F.embedding, weight=table.to(self.device, copy=True))

    def head(self, projection: Projection) -> nn.Module:
        return Linear(
            self._pack(projection.read(), projection.bias), range(projection.outputs), torch.float32
        )

    def head_and_embedding(self, head: Projection, table: Table) -> tuple[nn.Module, Embedding]:
        weight = self._read(head)
        table = widened(table, self._dtype) if isinstance(table, BlockWeight) else table
        matrix = self._pack(weight, head.bias)
        module = Linear(matrix, range(head.outputs), torch.float32)
        if isinstance(weight, torch.Tensor) and matrix.plain is not None and torch.equal(weight, table):
            return module, partial(F.embedding, weight=matrix.plain)
        return module, self.embedding(table)

    def head_forward(self, modules: HeadForward) -> Forward:
        self._built.clear()
        forward = CudaHeadForward(modules, self._uploads, self._settings)
        problem = _NOT_COMPILED
        try:  # only rank 0 is here
            forward.bind(self.new_pool(forward.cache_specs, 1, self._kv_dtype))
            forward.run_padding(forward.buckets, 0)
            if not self._settings.enforce_eager:
                problem = _NOT_CAPTURED
                with refusing_waits():
                    forward.run_padding(forward.buckets, 0)
        except Exception as error:
            raise ModelError(f"{problem}: {_summary(error)}") from error
        return forward

    def upload(self, array: NDArray[Any]) -> torch.Tensor:
        make_current(self.device)
        return self._uploads.stage(array)()

    def using_kernels(self) -> AbstractContextManager[None]:
        return using_kernels()

    def sampler(self, requests: Sequence[SampleRequest], rows: Sequence[range]) -> Sampler:
        return self._sampler.prepare(requests, rows)

    def new_pool(
        self, specs: Sequence[CacheSpec], pages: int, dtype: torch.dtype, side: SidePools = NO_SIDE_POOLS
    ) -> DevicePool:
        return DevicePool(specs, pages, dtype, self.device, self._uploads, side)

    def _read(self, projection: Projection) -> Weight:
        """Converts GGUF's blocks before matrices are stacked, because widened ones of any type can be."""
        return without_blocks(projection.read(), self._dtype)

    def _stack(self, projections: Sequence[Projection]) -> None:
        """Packs them as the rows of one matrix. Raises Unstackable."""
        biases = [each.bias for each in projections if each.bias is not None]
        weight = stacked([self._read(each) for each in projections])
        matrix = self._pack(weight, torch.cat(biases) if biases else None)
        for projection, end in zip(
            projections, accumulate(each.outputs for each in projections), strict=True
        ):
            self._built[projection] = Linear(matrix, range(end - projection.outputs, end))

    def _pack(self, weight: Weight, bias: torch.Tensor | None) -> DeviceMatrix:
        matrix = pack(weight, bias, self.device, self._dtype)
        self._matrix_bytes += matrix.nbytes
        return matrix

    @contextmanager
    def _together(self, problem: str) -> Iterator[None]:
        """If the block fails on any rank, raises BackendFailed on all of them.

        The block must not wait for other ranks, as one that has failed would never come.
        """
        cause = None
        try:
            yield
        except ModelError:
            raise
        except Exception as error:
            cause = error
        if lost := context_error(self.device):
            raise ModelError(f"the GPU failed while loading ({lost}); try --backend reference") from cause
        if not self.group.all_reduce_min(cause is None)[0]:
            raise BackendFailed(
                f"{problem}: {_summary(cause) if cause else 'see the other ranks'}"
            ) from cause


def _summary(error: Exception) -> str:
    """One line. Triton's errors quote a kernel's source before their cause."""
    if isinstance(error, Unstackable):
        return "a layer's experts are quantised in different ways"
    text = str(error).strip().rpartition("\n")[2]
    return text if isinstance(error, self_check.Mismatch) else f"{type(error).__name__}: {text}"
