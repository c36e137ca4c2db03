"""The tensor types that are supported, and an entry of a file's tensor table."""

from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from paceline_engine.quant.ggml import BlockType, block_size

FLOAT_TYPES = ("F32", "F16", "BF16")
TYPES = (*FLOAT_TYPES, *get_args(BlockType), "MXFP4")


@dataclass(frozen=True)
class StoredTensor:
    name: str
    kind: str  # one of TYPES
    shape: tuple[int, ...]  # in torch's order, which is the reverse of the file's
    path: Path
    offset: int
    nbytes: int

    @property
    def bits(self) -> float:
        """For each weight, with its share of the scales."""
        weights, size = block_size(self.kind)
        return 8 * size / weights
