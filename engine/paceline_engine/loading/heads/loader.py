"""From a draft head that has been read to one that runs."""

from typing import Any

from paceline_engine.backends.base import Backend
from paceline_engine.backends.head_forward import HeadForward
from paceline_engine.errors import ModelError
from paceline_engine.head_runner import HeadRunner
from paceline_engine.loading.heads.reading import ReadHead
from paceline_engine.loading.precision import head_formats
from paceline_engine.models.projections import Projection, modules_of, online_format_of
from paceline_engine.quant.ggml import BlockWeight
from paceline_engine.quant.weight import BITS, QuantFormat, Table
from paceline_engine.settings import HeadSettings


def load_head(
    read: ReadHead, settings: HeadSettings, backend: Backend, target: Any, free_bytes: int
) -> HeadRunner:
    """`target` is what the backend has built of the target's model."""
    layers, outputs = head_formats(settings, has_kernels=backend.has_kernels, int8_drafts=backend.int8_drafts)
    for name, projection in modules_of(read.head, Projection):
        projection.online_format = layers and online_format_of(name, False, layers)
    for _, projection in modules_of(read.output, Projection):
        projection.online_format = outputs
    _check_fit(read, free_bytes)
    row_bytes = read.head.logit_inputs * _bytes_of_a_weight(read.table, outputs)

    target = backend.modules or target
    shared = not read.own_table and backend.group.parallel.tp_size == 1
    embedding = target.table.look_up if shared else backend.embedding(read.table)
    modules = backend.fused_head(read.head, read.output)
    modules = modules or HeadForward(read.head, read.output, backend, target.activations)
    return HeadRunner(read.name, modules, read.output, embedding, backend, row_bytes)


def _bytes_of_a_weight(table: Table, online_format: QuantFormat | None) -> float:
    """Of the output matrix, taken to be stored as the embedding is. Blocks are not quantised again."""
    if isinstance(table, BlockWeight):
        return table.blocks.shape[1] / table.stored_inputs
    return BITS[online_format] / 8 if online_format else table.itemsize


def _check_fit(read: ReadHead, free_bytes: int) -> None:
    """A host that runs out of memory kills the process, so trying is no way to find out."""
    bits = 4 if read.quantized else 16  # the fewest that such files have
    projections = [each for part in (read.head, read.output) for _, each in modules_of(part, Projection)]
    needed = sum(each.estimated_bytes(each.online_format, bits) for each in projections)
    if needed > free_bytes:
        raise ModelError(
            f"its weights need at least {needed / 1e9:,.1f} GB; {free_bytes / 1e9:,.1f} GB is free"
        )
