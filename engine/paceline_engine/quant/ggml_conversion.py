"""GGUF's blocks in the forms that a GPU's kernels read."""

import torch

from paceline_engine.quant.ggml import BlockWeight, block_size
from paceline_engine.quant.weight import QuantizedWeight, Weight, columns

# A block of these types is one scale and its codes, which a QuantizedWeight holds in about as many bits.
KEPT_ON_GPU = ("Q8_0", "Q4_0", "MXFP4")

_WIDENED_AT_ONCE = 1 << 24  # weights


def without_blocks(weight: Weight, dtype: torch.dtype) -> torch.Tensor | QuantizedWeight:
    """Q8_0 and Q4_0 keep their codes and scales. Other blocks are widened to `dtype`."""
    if not isinstance(weight, BlockWeight):
        return weight
    if weight.kind not in KEPT_ON_GPU:
        return widened(weight, dtype)
    weights, size = block_size(weight.kind)
    blocks = weight.blocks.unflatten(1, (-1, size))
    scales, codes = blocks[:, :, :2].contiguous().view(torch.float16)[:, :, 0].float(), blocks[:, :, 2:]
    groups = torch.arange(weight.stored_inputs) // weights
    if weight.kind == "Q8_0":
        whole = QuantizedWeight("int8", codes.flatten(1), scales, groups)
    else:  # the low halves of a block's bytes are its first inputs
        codes = torch.cat([codes & 15, codes >> 4], dim=2).flatten(1)
        whole = QuantizedWeight("int4", codes, scales, groups, torch.full_like(scales, 8, dtype=torch.int8))
    return whole if weight.places is None else columns(whole, weight.places)


def widened(weight: BlockWeight, dtype: torch.dtype) -> torch.Tensor:
    """A few rows at a time, because decoding takes over ten bytes for each weight."""
    dense = torch.empty(weight.shape, dtype=dtype)
    step = max(1, _WIDENED_AT_ONCE // weight.stored_inputs)
    for first in range(0, len(dense), step):
        rows = slice(first, first + step)
        dense[rows] = weight.rows(rows).dense()
    return dense
