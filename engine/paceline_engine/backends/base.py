"""What a backend supplies: products, attention, sampling, a cache layout, and facts for the cost model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import nn

from paceline_engine.backends.attention import Attention
from paceline_engine.batch import Batch, Forward, StepOutput
from paceline_engine.cache.pool import KVPool, Layout
from paceline_engine.cache.specs import CacheSpec
from paceline_engine.models.projections import Embedding, Experts, Projection
from paceline_engine.parallel.group import Group
from paceline_engine.sampling.samples import SampleRequest, Samples


class Backend(ABC):
    """One instance runs one model on one rank."""

    name: str  # "fused", "packed" or "reference"; final once the model is built
    attention: Callable[[KVPool, Batch], Attention]  # called once a step
    cache_layout: ClassVar[Layout] = {}
    has_kernels = False  # whether it multiplies weights as they are stored, without widening them first
    tile_rows = 1  # how many rows its products compute together
    # Set by the loader.
    description = ""  # for people
    weight_format = ""  # such as "bfloat16" or "4-bit gptq"
    in_experts = 0.0  # the fraction of the weights that is in experts
    experts_used = 1.0  # the fraction of those that one token reads

    def __init__(self, device: torch.device, group: Group, rank_threads: int) -> None:
        self.device, self.group, self.rank_threads = device, group, rank_threads
        self.gpu = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else ""
        self.threads = 1 if self.gpu else rank_threads * group.parallel.busy_local_ranks  # on this host

    @abstractmethod
    def build(self, model: Any, dtype: torch.dtype) -> Forward:
        """Takes the weights, of this type where not quantised, from a model cut to this rank's share."""

    @abstractmethod
    def start(self) -> str:
        """Gets ready to run steps, once loading is over. Returns what will run them, for people."""

    @abstractmethod
    def linear(self, projection: Projection) -> nn.Module: ...

    @abstractmethod
    def experts(self, experts: Experts) -> nn.Module: ...

    @abstractmethod
    def embedding(self, table: torch.Tensor) -> Embedding: ...

    @abstractmethod
    def head_and_embedding(self, head: Projection, table: torch.Tensor) -> tuple[nn.Module, Embedding]:
        """If they are tied, their weights are kept once."""

    def sample(self, output: StepOutput, requests: Sequence[SampleRequest]) -> list[Samples]:
        """Samples on the host. A backend may instead sample every row on its device, in one batch."""
        return [Samples(*each) for each in zip(output.host_logits(), requests, strict=True)]

    def new_pool(self, specs: Sequence[CacheSpec], pages: int, dtype: torch.dtype) -> KVPool:
        return KVPool(specs, pages, dtype, self.device, self.cache_layout)
