"""Unquantised weights, and the lossless 12-bit form of bf16."""

import numpy as np
import torch
import torch.nn.functional as F

from paceline_engine.allocation import Arena
from paceline_engine.backends.cpu.panels.base import CHUNK, PANEL, Panels, in_pieces, pad_rows, take_panels
from paceline_engine.models.projections import Embedding

_MOST_EXCEPTIONS = 0.005  # of the weights; more would cost the time that the smaller size saves
_SAMPLED_ROWS = 64
_MAGNITUDES = 8  # a nibble is a sign, and one of so many consecutive values of a high byte's other bits


def float_panels(weight: torch.Tensor, arena: Arena) -> Panels:
    (outputs, inputs), dtype = weight.shape, weight.dtype
    stored = inputs + inputs % 2 * (dtype == torch.bfloat16)
    data = take_panels(arena, outputs, stored * dtype.itemsize)
    for rows, to in in_pieces(data):
        lines = _lines(weight[rows], stored)
        to.view(lines.dtype).view(lines.shape).copy_(lines)
    return Panels(data, str(dtype).removeprefix("torch."))


def bf12_panels(weight: torch.Tensor, arena: Arena) -> Panels | None:
    """None if the weights are too far apart in size."""
    outputs, inputs = weight.shape
    sample = weight[:: -(-outputs // _SAMPLED_ROWS)].contiguous().view(torch.uint8)[:, 1::2] & 0x7F
    covered = torch.bincount(sample.flatten(), minlength=128).unfold(0, _MAGNITUDES, 1).sum(1)
    if outputs % PANEL or inputs % 8 or covered.max() < (1 - _MOST_EXCEPTIONS) * sample.numel():
        return None
    least, chunks = int(covered.argmax()), -(-inputs // CHUNK)
    data, counts, entries = take_panels(arena, outputs, inputs * 3 // 2), [], []
    for rows, to in in_pieces(data):
        values = _lines(weight[rows], inputs).contiguous().view(torch.uint16).flatten(1).numpy()
        high = (values >> 8).astype(np.uint8)
        magnitudes = (high & 0x7F) - np.uint8(least)
        # [panels, four lines, their first or second pair, line of the pair, 16 bytes of a line, weight]
        shape = len(values), -1, 2, 2, PANEL // 4, 8
        nibbles, low = (
            each.reshape(shape).view(np.uint64)[..., 0].swapaxes(3, 4)
            for each in (magnitudes & 7 | high >> 4 & 8, values.astype(np.uint8))
        )
        packed = to.numpy().view(np.uint64).reshape(len(values), -1, 3, PANEL // 4, 2)
        packed[:, :, 0], packed[:, :, 1:] = nibbles[:, :, 0] | nibbles[:, :, 1] << np.uint64(4), low
        panel, place = np.divmod(np.flatnonzero(magnitudes >= _MAGNITUDES), values.shape[1])
        chunk, index = np.divmod(place, CHUNK * PANEL)
        counts.append(np.bincount(panel * chunks + chunk, minlength=len(values) * chunks))
        entries.append(index.astype(np.uint32) | values[panel, place].astype(np.uint32) << 16)
    high_bytes = (least + np.arange(_MAGNITUDES) + [[0], [0x80]]).astype(np.uint8).ravel()
    starts = np.concatenate([[0], *counts]).cumsum().astype(np.int32)
    return Panels(data, "bf12", {"exceptions": (high_bytes, starts, np.concatenate(entries))})


def float_rows(panels: Panels, inputs: int) -> Embedding:
    """Reads what `float_panels` made. In numpy, whose small operations are much faster than torch's."""
    bfloat16 = panels.format == "bfloat16"
    data = panels.data.numpy().view(np.uint32 if bfloat16 else panels.format)
    lines = data.reshape(len(data), -1, PANEL)

    def look_up(ids: torch.Tensor) -> torch.Tensor:
        panel, column = np.divmod(ids.numpy(), PANEL)
        rows = lines[panel, :, column]
        if bfloat16:
            pairs = np.stack([rows & 0xFFFF0000, rows << 16], axis=-1).view(np.float32)
            rows = pairs.reshape(*ids.shape, 2 * rows.shape[-1])[..., :inputs]
        return torch.from_numpy(np.ascontiguousarray(rows, np.float32))

    return look_up


def _lines(rows: torch.Tensor, stored_inputs: int) -> torch.Tensor:
    """[panels, lines, PANEL]"""
    rows = pad_rows(rows.detach())
    if rows.dtype == torch.bfloat16:
        pairs = (F.pad(rows, (0, 1)) if rows.shape[1] < stored_inputs else rows).view(torch.uint16).numpy()
        words = pairs.view(np.uint32)
        rows = torch.from_numpy((words << 16 | words >> 16).view(np.int32))
    return rows.view(-1, PANEL, rows.shape[1]).transpose(1, 2)
