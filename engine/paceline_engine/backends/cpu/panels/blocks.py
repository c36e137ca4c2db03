"""The block types of GGUF files. Their bytes are only moved, so they keep their size."""

import numpy as np
import torch

from paceline_engine.allocation import Arena
from paceline_engine.backends.cpu.panels.base import PANEL, Panels, in_pieces, take_panels, transposed
from paceline_engine.models.projections import Embedding
from paceline_engine.quant.ggml import BlockType, BlockWeight, block_size

_HALF_BYTES: dict[BlockType, int] = {"Q4_K": 4, "Q5_K": 4, "IQ4_XS": 4}  # in 16-bit fields; the others have 2
# d, the scales, and the low and high bits of each half
_Q6_K_ORDER = ((208, 210), (192, 208), (0, 64), (128, 160), (64, 128), (160, 192))


def block_panels(weight: BlockWeight, arena: Arena) -> Panels:
    (inputs, size), halves = block_size(weight.kind), _HALF_BYTES.get(weight.kind, 2)
    data = take_panels(arena, *weight.blocks.shape)
    for rows, to in in_pieces(data):
        blocks = _in_order(weight.kind, weight.blocks[rows].unflatten(1, (-1, size)))
        first, words = (
            part.clone(memory_format=torch.contiguous_format) for part in blocks.tensor_split([halves], 2)
        )
        words = words ^ 128 if weight.kind == "Q8_0" else words
        to.copy_(transposed(first.view(torch.int16), words.view(torch.int32)))
    order = None
    if weight.places is not None:
        order = np.full(weight.stored_inputs, -1, np.int32)
        order[weight.places] = np.arange(len(weight.places))
    return Panels(data, weight.kind, {"group": inputs, "order": order})


def block_rows(panels: Panels, kind: BlockType) -> Embedding:
    """Reads what `block_panels` made."""
    size, halves = block_size(kind)[1], _HALF_BYTES.get(kind, 2)
    data = panels.data.numpy().reshape(len(panels.data), -1, PANEL * size)
    first = data[..., : PANEL * halves].view(np.uint16).reshape(*data.shape[:2], -1, PANEL)
    words = data[..., PANEL * halves :].view(np.uint32).reshape(*data.shape[:2], -1, PANEL)
    back = _in_order(kind, torch.arange(size)).argsort().numpy()
    raised = np.uint32(0x80808080 if kind == "Q8_0" else 0)

    def look_up(ids: torch.Tensor) -> torch.Tensor:
        panel, column = np.divmod(ids.numpy().ravel(), PANEL)
        parts = first[panel, :, :, column], words[panel, :, :, column] ^ raised
        blocks = np.concatenate([np.ascontiguousarray(part).view(np.uint8) for part in parts], axis=2)
        rows = torch.from_numpy(blocks.take(back, axis=2)).flatten(1)
        return BlockWeight(kind, rows).dense().view(*ids.shape, -1)

    return look_up


def _in_order(kind: BlockType, blocks: torch.Tensor) -> torch.Tensor:
    return torch.cat([blocks[..., a:b] for a, b in _Q6_K_ORDER], dim=-1) if kind == "Q6_K" else blocks
