"""The real backend on the meta device, where a model of any size takes no memory and computes nothing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import torch

from benchmarks.gpu.random_models import RandomCheckpoint, with_placeholders
from benchmarks.gpu.shapes import Shape
from paceline_engine.backends.cuda import forward, modules
from paceline_engine.backends.cuda.backend import CudaBackend
from paceline_engine.models.projections import Projection, modules_of, quantize_on_load
from paceline_engine.parallel.group import Group
from paceline_engine.parallel.sharding import cut
from paceline_engine.quant.weight import BITS, QuantFormat, QuantizedWeight, quantise
from paceline_engine.runner import Runner
from paceline_engine.settings import EngineSettings

META = torch.device("meta")


def unchecked_runner(shape: Shape, pages: int, device: torch.device = META) -> Runner:
    """Without the self-check, which reads values. A graph's place is taken by the launches that it holds."""
    model, backend = with_placeholders(shape, device), CudaBackend(device, Group(), 1, EngineSettings())
    if shape.quantization:
        quantize_on_load(model, shape.quantization)
    for _, projection in modules_of(model, Projection):
        if projection.online_format and device == META:
            projection.source = partial(
                quantized, projection.online_format, projection.outputs, projection.inputs
            )
    cut(model, backend.group.parallel)
    with patch.object(torch, "equal", partial(_equal, torch.equal, shape.tied)), without_values():
        built = backend.build(model, torch.bfloat16)
        pool = backend.new_pool(built.cache_specs, pages, torch.bfloat16)
        return Runner(built, pool, RandomCheckpoint(shape).vocabulary, shape.vocabulary, 1 << 17, backend)


@contextmanager
def without_values() -> Iterator[None]:
    """For loading. The reference runs then only to learn the cache's shapes."""
    with (
        patch.object(forward, "Graphs", lambda: SimpleNamespace(capture=lambda launch: launch)),
        patch(f"{CudaBackend.__module__}.refusing_waits", nullcontext),
        patch.object(modules, "_plain_product", lambda x, matrix, rows: x.new_zeros(len(x), len(rows))),
        patch.object(modules.DeviceExperts, "forward", lambda experts, hidden, *routing: hidden),
    ):
        yield


def _equal(equal: Callable[..., bool], tied: bool, one: torch.Tensor, other: torch.Tensor) -> bool:
    """The only meta tensors that are compared are the head and the embedding."""
    return tied if one.is_meta else equal(one, other)


def quantized(kind: QuantFormat, outputs: int, inputs: int) -> QuantizedWeight:
    """What `quantise` gives, which is slow on the meta device. Its 4-bit scales are exact in bf16."""
    row = quantise(torch.ones(1, inputs), kind)

    def whole(part: torch.Tensor) -> torch.Tensor:
        return part.new_empty(outputs, part.shape[1], device=META)

    scales = whole(row.scales.bfloat16() if BITS[kind] == 4 else row.scales)
    return QuantizedWeight(
        kind, whole(row.codes), scales, row.groups, None if row.zeros is None else whole(row.zeros)
    )
