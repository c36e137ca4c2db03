"""Weights in the block types of GGUF files, kept as the file has them."""

from dataclasses import dataclass, replace
from typing import Literal

import torch

BlockType = Literal["Q8_0", "Q4_0", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS"]


def block_size(kind: str) -> tuple[int, int]:
    """The weights in a block, and its bytes."""
    from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

    return GGML_QUANT_SIZES[GGMLQuantizationType[kind]]


@dataclass(frozen=True)
class BlockWeight:
    """Each row is a whole number of blocks. A row of zero bytes is a row of zeros."""

    kind: BlockType
    blocks: torch.Tensor  # uint8 [outputs, bytes of a row]
    # For each input, the stored column that it meets. Blocks cannot be cut or reordered, so this is.
    places: torch.Tensor | None = None

    @property
    def stored_inputs(self) -> int:
        weights, size = block_size(self.kind)
        return self.blocks.shape[1] // size * weights

    @property
    def shape(self) -> torch.Size:
        return torch.Size((len(self.blocks), self.stored_inputs if self.places is None else len(self.places)))

    def dense(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        from gguf import GGMLQuantizationType, dequantize

        values = torch.from_numpy(dequantize(self.blocks.numpy(), GGMLQuantizationType[self.kind]))
        return (values if self.places is None else values[:, self.places]).to(dtype)

    def rows(self, wanted: slice | torch.Tensor) -> "BlockWeight":
        return replace(self, blocks=self.blocks[wanted])

    def columns(self, wanted: slice | torch.Tensor) -> "BlockWeight":
        """Keeps the run of blocks that holds these inputs."""
        weights, size = block_size(self.kind)
        places = (torch.arange(self.stored_inputs) if self.places is None else self.places)[wanted]
        first, end = int(places.min()) // weights, int(places.max()) // weights + 1
        places = places - first * weights
        whole = torch.equal(places, torch.arange((end - first) * weights))
        return replace(
            self, blocks=self.blocks[:, first * size : end * size], places=None if whole else places
        )
