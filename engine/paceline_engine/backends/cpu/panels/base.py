"""What all formats share."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F

from paceline_engine.allocation import Arena

PANEL = 64
CHUNK = 128
_PANELS_AT_ONCE = 8  # keeps the temporaries in cache


@dataclass(frozen=True)
class Panels:
    data: torch.Tensor  # uint8 [panels, bytes of a panel]
    format: str
    options: dict[str, Any] = field(default_factory=dict)  # for `native.matrix`


def take_panels(arena: Arena, outputs: int, row_bytes: int) -> torch.Tensor:
    panels = -(-outputs // PANEL)
    return arena.take(panels * PANEL * row_bytes).view(panels, -1)


def in_pieces(data: torch.Tensor) -> Iterator[tuple[slice, torch.Tensor]]:
    """A few panels at a time, with the weight's rows that belong in them."""
    rows = _PANELS_AT_ONCE * PANEL
    for index, panels in enumerate(data.split(_PANELS_AT_ONCE)):
        yield slice(index * rows, (index + 1) * rows), panels


def pad_rows(tensor: torch.Tensor, multiple: int = PANEL) -> torch.Tensor:
    missing = -len(tensor) % multiple
    return (F.pad(tensor, (0, 0) * (tensor.ndim - 1) + (0, missing)) if missing else tensor).contiguous()


def transposed(*parts: torch.Tensor) -> torch.Tensor:
    """From parts of [rows, groups, items] to the bytes of [panels, groups, each part's items, PANEL]."""
    panels = (pad_rows(part).unflatten(0, (-1, PANEL)).permute(0, 2, 3, 1) for part in parts)
    return torch.cat([part.contiguous().flatten(2).view(torch.uint8) for part in panels], dim=2).flatten(1)
