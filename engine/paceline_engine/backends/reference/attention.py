"""Paged tree attention in PyTorch's own kernels, for any device. It is also the oracle for the native one.

All indices are made on the host before the layers run, so that a layer never waits for the device.
"""

from collections import defaultdict

import numpy as np
import torch
import torch.nn.functional as F

from paceline_engine.backends.attention import LayerInput
from paceline_engine.backends.reference.recurrence import recur
from paceline_engine.batch import Batch, Span
from paceline_engine.cache.pages import PAGE_SIZE, pages_for
from paceline_engine.cache.pool import KVPool, LayerCache, indexable
from paceline_engine.cache.specs import AttentionSpec
from paceline_engine.models.mixers import Recurrence
from paceline_engine.tree import ROOT


class TorchAttention:
    """One step."""

    def __init__(self, pool: KVPool, batch: Batch) -> None:
        self._pool, self._batch = pool, batch
        self._indices = {False: _Indices(batch, None, pool.device)}  # by whether the layer's pages slide
        if pool.side.sliding_pages:
            self._indices[True] = _Indices(batch.sliding, pool.side.window, pool.device)

    def attend(self, layer: LayerInput) -> torch.Tensor:
        spec, stored = self._pool.specs[layer.index], self._pool.layers[layer.index]
        assert isinstance(spec, AttentionSpec)
        indices = self._indices[self._pool.slides(spec)]
        caches = stored["keys"], stored["values"]
        write_cache(stored, indices.new, layer)
        rows, heads, _ = layer.query.shape
        out = layer.query.new_empty(rows + 1, heads, spec.value_size)  # padding writes to the last row
        for bucket in indices.buckets:
            key, value = (indexable(cache)[bucket.seen].view(cache.dtype).to(out.dtype) for cache in caches)
            out[bucket.results] = _attend(
                layer, layer.query[bucket.queries], key, value, bucket.visible(spec.window)
            )
        return out[:rows]

    def recur(self, index: int, layer: Recurrence, inputs: torch.Tensor) -> torch.Tensor:
        return recur(layer, self._pool.layers[index], self._batch, inputs)


def write_cache(stored: LayerCache, places: tuple[torch.Tensor, torch.Tensor], layer: LayerInput) -> None:
    limit = torch.finfo(stored["keys"].dtype).max
    for cache, new in (stored["keys"], layer.key), (stored["values"], layer.value):
        indexable(cache)[places] = indexable(new.float().clamp(-limit, limit).to(cache.dtype))


class _Indices:
    """Spans of about one size form a bucket, so that padding at most doubles rows and slots."""

    def __init__(self, batch: Batch, window: int | None, device: torch.device) -> None:
        alike: dict[tuple[int, int], list[tuple[Span, int]]] = defaultdict(list)
        row = 0
        for span in batch.spans:
            size = (len(span.tokens) - 1).bit_length(), (pages_for(span.end) - 1).bit_length()
            alike[size].append((span, row))
            row += len(span.tokens)
        self.new = pages_and_slots(batch.slots, device)
        self.buckets = [_Bucket(members, row, window, device) for members in alike.values()]


class _Bucket:
    """Padding repeats a span's last row and slot, so nothing is read that the span has not written."""

    def __init__(
        self, members: list[tuple[Span, int]], spare_row: int, window: int | None, device: torch.device
    ) -> None:
        height = max(len(span.tokens) for span, _ in members)
        width = PAGE_SIZE * max(pages_for(span.end) for span, _ in members)
        queries, results = np.empty((2, len(members), height), np.int64)
        places, positions = np.empty((2, len(members), width), np.int64)
        row_positions = np.empty((len(members), height), np.int64)
        allowed = np.zeros((len(members), height, width), bool)
        for index, (span, first) in enumerate(members):
            count = len(span.tokens)
            rows, slots = np.arange(height).clip(max=count - 1), np.arange(width).clip(max=span.end - 1)
            queries[index] = first + rows
            results[index] = np.where(np.arange(height) < count, first + rows, spare_row)
            own = np.arange(span.end)
            own[span.trunk :] = span.positions(span.trunk)
            oldest = (
                min(span.start, span.trunk) + 1 - window if window else 0
            )  # earlier pages are others' now
            places[index], positions[index] = span.slots()[slots.clip(min=oldest)], own[slots]
            row_positions[index] = positions[index, span.start + rows]
            allowed[index, :, : span.end] = _allowed(span)[rows]
        self.seen = pages_and_slots(places, device)
        self.queries, self.results, self._positions, self._row_positions, everything = (
            torch.from_numpy(each).to(device)
            for each in (queries, results, positions, row_positions, allowed)
        )
        self._visible: dict[int | None, torch.Tensor] = {None: everything}

    def visible(self, window: int | None) -> torch.Tensor:
        """[spans, rows, slots]"""
        if window and window not in self._visible:
            near = self._positions[:, None] > self._row_positions[:, :, None] - window
            self._visible[window] = self._visible[None] & near
        return self._visible[window or None]


def _attend(
    layer: LayerInput, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, visible: torch.Tensor
) -> torch.Tensor:
    """On [spans, rows or slots, heads, size]. Heads that share a KV head become rows, so no key repeats."""
    spans, rows, heads, _ = query.shape
    group = heads // key.shape[2]
    query = query.transpose(1, 2).reshape(spans, -1, group * rows, query.shape[3])
    key, value, mask = key.transpose(1, 2), value.transpose(1, 2), visible.repeat(1, group, 1)[:, None]
    if layer.softcap or layer.sinks is not None:
        out = _weights(layer, (query @ key.mT).float(), mask, rows).to(value.dtype) @ value
    else:
        out = F.scaled_dot_product_attention(query, key, value, mask, scale=layer.scale)
    return out.reshape(spans, heads, rows, -1).transpose(1, 2)


def _weights(layer: LayerInput, products: torch.Tensor, mask: torch.Tensor, rows: int) -> torch.Tensor:
    """The softmax, with the options that torch's own attention lacks."""
    cap = layer.softcap
    scores = torch.tanh(products * (layer.scale / cap)) * cap if cap else products * layer.scale
    scores = scores.masked_fill(~mask, -torch.inf)
    if layer.sinks is None:
        return scores.softmax(dim=-1)
    sinks = layer.sinks.float().repeat_interleave(rows).view(scores.shape[1], -1, 1)
    return torch.cat([scores, sinks.expand(len(scores), -1, -1, -1)], dim=-1).softmax(dim=-1)[..., :-1]


def _allowed(span: Span) -> np.ndarray:
    """[rows, slots]: a row sees the trunk up to itself, and in the tree its own branch."""
    allowed = np.tri(len(span.tokens), span.end, span.start, dtype=bool)
    ancestry = np.eye(len(span.parents), dtype=bool)
    for node, parent in enumerate(span.parents):
        if parent != ROOT:
            ancestry[node] |= ancestry[parent]
    if new_nodes := min(len(span.parents), len(span.tokens)):
        allowed[-new_nodes:, span.trunk :] = ancestry[-new_nodes:]
    return allowed


def pages_and_slots(places: np.ndarray, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    moved = torch.from_numpy(places).to(device)
    return moved // PAGE_SIZE, moved % PAGE_SIZE
