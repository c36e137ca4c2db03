"""Rearranges weights into the panels that the native kernels read (native/paceline.h)."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import nn
from transformers.pytorch_utils import Conv1D

from paceline_engine.kernels import native
from paceline_engine.memory import Arena

_PANEL = 64
_CHUNK = 128
_FORMATS = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, torch.int8: 3}
_PANELS_AT_ONCE = 8  # keeps the temporaries in cache

Embedding = Callable[[torch.Tensor], torch.Tensor]  # ids to fp32 rows


class Packer:
    """Packs one model's weights, as they are or rounded to int8."""

    def __init__(self, int8: bool = False) -> None:
        self._int8 = int8
        self._arena = Arena()

    @property
    def packed_bytes(self) -> int:
        return self._arena.used

    def pack(self, weight: torch.Tensor, bias: torch.Tensor | None = None) -> "native.Matrix":
        """`weight` is [outputs, inputs]."""
        return self._pack(weight, bias)[0]

    def pack_tied(self, head: nn.Linear, embedding: nn.Embedding) -> tuple["native.Matrix", "Embedding"]:
        """Packs the head. If the embedding is the same weight, it is read from there and not kept twice."""
        matrix, data = self._pack(head.weight, head.bias)
        weight = embedding.weight.detach()
        if self._int8 or head.weight.data_ptr() != weight.data_ptr():
            table = self._arena.take(weight.nbytes).view(weight.dtype).view(weight.shape).copy_(weight)
            return matrix, lambda ids: table.index_select(0, ids).float()
        panels = data.view(weight.dtype).view(len(data), -1, _PANEL)
        columns = torch.arange(_PANEL)
        places = columns % 32 * 2 + columns // 32 if weight.dtype == torch.bfloat16 else columns
        return matrix, lambda ids: panels[ids // _PANEL, :, places[ids % _PANEL]].float().contiguous()

    def _pack(self, weight: torch.Tensor, bias: torch.Tensor | None) -> tuple["native.Matrix", torch.Tensor]:
        outputs, inputs = weight.shape
        dtype = torch.int8 if self._int8 else weight.dtype
        panels = -(-outputs // _PANEL)
        extra = (-(-inputs // _CHUNK) * 4 + inputs % 2) * _PANEL if self._int8 else 0  # scales and padding
        data = self._arena.take(panels * (inputs * _PANEL * dtype.itemsize + extra)).view(panels, -1)
        for rows, to in zip(
            weight.detach().split(_PANELS_AT_ONCE * _PANEL), data.split(_PANELS_AT_ONCE), strict=True
        ):
            columns = _pad_rows(rows, _PANEL).view(-1, _PANEL, inputs).transpose(1, 2)
            if self._int8:
                to.copy_(_quantised(columns.transpose(1, 2)))
            elif dtype == torch.bfloat16:
                to.view(dtype).view(len(to), inputs, -1, 2).copy_(
                    columns.unflatten(2, (2, -1)).transpose(2, 3)
                )
            else:
                to.view(dtype).view(columns.shape).copy_(columns)
        padded_bias = None if bias is None else _pad_rows(bias.detach().float(), _PANEL).clone().numpy()
        return native.matrix(data.numpy(), _FORMATS[dtype], outputs, inputs, padded_bias), data

    def pack_stacked(self, *linears: nn.Linear) -> "native.Matrix":
        """One matrix that gives the linears' outputs one after the other."""
        if len(linears) == 1:
            return self.pack(linears[0].weight, linears[0].bias)
        return self.pack(torch.cat([linear.weight for linear in linears]), torch.cat(_biases(*linears)))

    def pack_gated(self, gate: nn.Linear, up: nn.Linear) -> "native.Matrix":
        """One matrix in which each panel holds half gate columns and half the matching up columns."""

        def interleave(*pair: torch.Tensor) -> torch.Tensor:
            halves = [_pad_rows(part, _PANEL // 2).unflatten(0, (-1, _PANEL // 2)) for part in pair]
            return torch.stack(halves, dim=1).flatten(0, 2)

        return self.pack(interleave(gate.weight, up.weight), interleave(*_biases(gate, up)))


class PackedLinear(nn.Module):
    """Stands in for an `nn.Linear` or a `Conv1D`, with fp32 activations."""

    def __init__(self, original: nn.Linear | Conv1D, packer: Packer) -> None:
        super().__init__()
        weight = original.weight.T if isinstance(original, Conv1D) else original.weight
        self.out_features, self.in_features = weight.shape
        self._matrix = packer.pack(weight, original.bias)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        rows = x.reshape(-1, self.in_features).float().contiguous()
        out = torch.empty(len(rows), self.out_features)
        native.linear(self._matrix, rows.numpy(), out.numpy())
        return out.view(*x.shape[:-1], self.out_features)


def _pad_rows(tensor: torch.Tensor, multiple: int) -> torch.Tensor:
    missing = -len(tensor) % multiple
    return (F.pad(tensor, (0, 0) * (tensor.ndim - 1) + (0, missing)) if missing else tensor).contiguous()


def _biases(*linears: nn.Linear) -> list[torch.Tensor]:
    return [torch.zeros(part.out_features) if part.bias is None else part.bias.float() for part in linears]


def _quantised(panels: torch.Tensor) -> torch.Tensor:
    """[panels, PANEL, inputs] as bytes: for each chunk, the columns' scales and then the rounded pairs."""
    inputs = panels.shape[2]
    chunks = F.pad(panels.float(), (0, -inputs % _CHUNK)).unflatten(2, (-1, _CHUNK))
    scales = chunks.abs().amax(dim=3, keepdim=True) / 127
    pairs = (chunks / scales.clamp(min=1e-30)).round_().to(torch.int8).view(torch.int16)
    parts = [part.permute(0, 2, 3, 1).contiguous().flatten(2).view(torch.uint8) for part in (scales, pairs)]
    packed = torch.cat(parts, dim=2).flatten(1)
    return packed[:, : packed.shape[1] - -inputs % _CHUNK // 2 * 2 * _PANEL]
