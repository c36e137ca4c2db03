"""What a backend supplies: products, attention, sampling, a cache layout, and facts for the cost model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

import torch
from numpy.typing import NDArray
from torch import nn

from paceline_engine.backends.attention import Attention
from paceline_engine.batch import Batch, Forward, StepOutput
from paceline_engine.cache.pool import NO_SIDE_POOLS, KVPool, Layout, SidePools
from paceline_engine.cache.specs import CacheSpec
from paceline_engine.models.projections import Embedding, Experts, Projection
from paceline_engine.parallel.group import Group
from paceline_engine.quant.weight import Table
from paceline_engine.sampling.samples import HostSamples, SampleRequest, Samples

Sampler = Callable[[StepOutput], list[Samples]]


class Backend(ABC):
    """One instance runs one model on one rank."""

    name: str  # "fused", "packed", "cuda" or "reference"; final once the model is built
    attention: Callable[[KVPool, Batch], Attention]  # called once a step
    cache_layout: ClassVar[Layout] = {}
    has_kernels = False  # whether it multiplies weights as they are stored, without widening them first
    int8_drafts = False  # whether a draft is quantised to int8 unless a flag says otherwise
    tile_rows = 1  # how many rows its products compute together
    row_buckets: Sequence[int] = ()  # if it pads a step to the next of some sizes
    modules: Any = None  # its TransformersForward, if it has one; set by `build`
    rounds_inputs = False  # whether --activation-dtype float32 would change its results; set by `build`
    # Set by the loader.
    draft = False  # whether the model is one
    # The layers whose inputs a draft head reads, ascending. See `Head.taps`.
    taps: Sequence[int] = ()
    description = ""  # for people
    weight_format = ""  # such as "bfloat16" or "4-bit gptq"
    in_experts = 0.0  # the fraction of the weights that is in experts
    experts_used = 1.0  # the fraction of those that one token reads

    def __init__(self, device: torch.device, group: Group, rank_threads: int) -> None:
        self.device, self.group, self.rank_threads = device, group, rank_threads
        self.gpu = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else ""
        self.threads = 1 if self.gpu else rank_threads * group.parallel.busy_local_ranks  # on this host

    @property
    def keeps_blocks(self) -> bool:
        """Whether it holds every type of GGUF block as it is. Otherwise see `without_blocks`."""
        return self.device.type == "cpu" and self.name != "cuda"

    @abstractmethod
    def build(self, model: Any, dtype: torch.dtype) -> Forward:
        """Takes the weights, of this type where not quantised, from a model cut to this rank's share."""

    def rehearse(
        self, kv_dtype: torch.dtype, context: int, vocabulary_size: int, logit_count: int
    ) -> int | None:
        """Checks what `build` made. Returns the bytes that steps need beside weights and pages, if known.

        The head gives `logit_count` logits, and the first `vocabulary_size` are used. Raises BackendFailed.
        """
        return None

    @abstractmethod
    def start(self) -> str:
        """Gets ready to run steps, once loading is over. Returns what will run them, for people."""

    @abstractmethod
    def linear(self, projection: Projection) -> nn.Module: ...

    @abstractmethod
    def experts(self, experts: Experts) -> nn.Module: ...

    @abstractmethod
    def embedding(self, table: Table) -> Embedding: ...

    def head(self, projection: Projection) -> nn.Module:
        return self.linear(projection)

    @abstractmethod
    def head_and_embedding(self, head: Projection, table: Table) -> tuple[nn.Module, Embedding]:
        """If they are tied, their weights are kept once."""

    def fused_head(self, head: nn.Module, output: nn.Module) -> Any:
        """A HeadForward that does without this draft head's torch modules, or None."""
        return None

    def head_forward(self, modules: Any) -> Forward:
        """What runs the steps of a draft head, given its HeadForward."""
        forward: Forward = modules
        return forward

    def upload(self, array: NDArray[Any]) -> torch.Tensor:
        """A contiguous array, on the device. The CUDA backend does not wait for the copy."""
        return torch.from_numpy(array).to(self.device)

    def using_kernels(self) -> AbstractContextManager[None]:
        """For calling what `linear` has made outside a forward pass."""
        return nullcontext()

    def sampler(self, requests: Sequence[SampleRequest], rows: Sequence[range]) -> Sampler:
        """Called before a step whose spans will have these rows of logits. This one samples on the host."""
        return lambda output: [
            HostSamples(*each) for each in zip(output.host_logits(), requests, strict=True)
        ]

    def new_pool(
        self, specs: Sequence[CacheSpec], pages: int, dtype: torch.dtype, side: SidePools = NO_SIDE_POOLS
    ) -> KVPool:
        return KVPool(specs, pages, dtype, self.device, self.cache_layout, side)
