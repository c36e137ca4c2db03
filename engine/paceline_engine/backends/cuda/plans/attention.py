"""Divides a step's attention into work items, one for each program of the kernel and each KV head.

A tile is some consecutive rows of a span, with the query heads that share a KV head. If there are too few
tiles to fill the GPU, their keys are split as well, and a second kernel merges the partial results.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import torch

from paceline_engine.backends.cuda.kernels.hardware import Gpu
from paceline_engine.batch import Span
from paceline_engine.cache.pages import PAGE_SIZE
from paceline_engine.cache.specs import AttentionSpec
from paceline_engine.tree import ROOT, depths

LARGEST_HEAD = 512
_PROGRAMS_PER_MULTIPROCESSOR = 2
_FEWEST_KEYS = 128  # in a split; with fewer, the partial results would cost more to move than the keys


class WorkItem(NamedTuple):
    """The kernel reads these fields in this order."""

    first_row: int
    rows: int  # 0 for no work
    pages: int  # where the span's first page is, or would be, in the step's tables
    tree: int  # where its `tree_table` begins
    trunk: int
    start: int  # the first key
    masked_from: int  # the keys before this are in the trunk, and precede all of the rows
    stop: int
    split: int  # which of the tile's partial results it gives; -1 if it has all the keys


@dataclass(frozen=True)
class Tiling:
    """The kernel's shape for one kind of layer in one bucket. Layers with the same tiling share a plan."""

    heads: int
    spec: AttentionSpec
    block_queries: int  # rows times heads
    block_keys: int  # a page or less, so that a block needs one look-up
    splits: int  # how many work items fill the GPU
    slides: bool  # whether it reads the spans' sliding pages

    @classmethod
    def of(
        cls, heads: int, spec: AttentionSpec, rows: int, widest: torch.dtype, gpu: Gpu, slides: bool = False
    ) -> "Tiling":
        """`widest` is the wider of the activations' type and the cache's."""
        if widest_part(spec) > LARGEST_HEAD:
            raise ValueError(f"its attention heads are larger than {LARGEST_HEAD}")
        if rows * heads * max(spec.key_size, spec.value_size) >= 1 << 31:  # kernels index them with int32
            raise ValueError("the queries of a step are too large; lower --max-num-batched-tokens")
        head_bytes = padded(widest_part(spec)) * widest.itemsize
        group = heads // spec.kv_heads
        # The largest blocks that stay in registers, and in the shared memory of sm_86.
        block_queries = 64 if rows * group > 16 and head_bytes <= 512 and widest.itemsize == 2 else 16
        block_keys = PAGE_SIZE if head_bytes <= 512 else PAGE_SIZE // 2
        head_blocks = spec.kv_heads * -(-group // block_queries)
        splits = max(1, _PROGRAMS_PER_MULTIPROCESSOR * gpu.multiprocessors // head_blocks)
        return cls(heads, spec, block_queries, block_keys, splits, slides)

    @property
    def group(self) -> int:
        return self.heads // self.spec.kv_heads

    @property
    def tile_heads(self) -> int:
        return min(self.group, self.block_queries)

    @property
    def tile_rows(self) -> int:
        return self.block_queries // self.tile_heads

    def most_items(self, rows: int, spans: int) -> int:
        """A bound on what `plan` returns, which is the size of the kernel's grid."""
        return self.splits - 1 + min(rows, spans + rows // self.tile_rows)

    def most_partials(self, rows: int) -> int:
        return self.splits * min(rows, self.tile_rows)


class PlacedSpan(NamedTuple):
    span: Span
    first_row: int
    pages: int
    tree: int


def plan(tiling: Tiling, spans: list[PlacedSpan]) -> tuple[list[WorkItem], list[int]]:
    """The work items, and for each row the index of its first partial result and how many it has."""
    block, window, height = tiling.block_keys, tiling.spec.window, tiling.tile_rows
    tiles = []
    for span, first_row, pages, tree in spans:
        end, trunk = span.end, span.trunk
        for slot in range(span.start, end, height):
            start = max(0, min(slot, trunk) - window + 1) // block * block if window else 0
            masked_from, stop = min(slot + 1, trunk) // block * block, min(slot + height, end)
            row = first_row + slot - span.start
            tiles.append(WorkItem(row, stop - slot, pages, tree, trunk, start, masked_from, stop, -1))
    share = max(_FEWEST_KEYS, -(-sum(tile.stop - tile.start for tile in tiles) // tiling.splits))
    items: list[WorkItem] = []
    partials, used = [], 0
    for tile in tiles:
        keys = tile.stop - tile.start
        size = -(-keys // (max(1, keys // share) * block)) * block
        starts = range(tile.start, tile.stop, size)
        if len(starts) == 1:
            items.append(tile)
            partials += [0, 1] * tile.rows
            continue
        for split, start in enumerate(starts):
            stop = min(start + size, tile.stop)
            items.append(WorkItem(*tile[:5], start, min(max(start, tile.masked_from), stop), stop, split))
        for _ in range(tile.rows):
            partials += used, len(starts)
            used += len(starts)
    return items, partials


@lru_cache(1024)
def tree_table(parents: tuple[int, ...]) -> tuple[int, ...]:
    """Three numbers a node: its depth, its rank in a depth-first walk, and the first rank after its subtree.

    A row sees a node if the row's own rank lies between the last two. That takes the place of a mask.
    """
    sizes = [1] * len(parents)
    for node, parent in reversed(list(enumerate(parents))):
        if parent != ROOT:
            sizes[parent] += sizes[node]
    next_rank = {ROOT: 0}  # for the next child of each node
    table: list[int] = []
    for node, (parent, depth) in enumerate(zip(parents, depths(parents), strict=True)):
        rank = next_rank[parent]
        next_rank[parent], next_rank[node] = rank + sizes[node], rank + 1
        table += depth, rank, rank + sizes[node]
    return tuple(table)


def key_parts(spec: AttentionSpec) -> tuple[int, int]:
    """The sizes of the blocks in which a key is read. A latent key's first part is also its value."""
    return (spec.value_size, spec.key_size - spec.value_size) if spec.latent else (spec.key_size, 0)


def widest_part(spec: AttentionSpec) -> int:
    return max(*key_parts(spec), spec.value_size)


def padded(size: int) -> int:
    """Triton's blocks are powers of two, and its products need 16 inputs."""
    return max(16, 1 << (size - 1).bit_length())
