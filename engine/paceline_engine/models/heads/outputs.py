"""From a draft head's last hidden state to logits, which are indexed by the target's token ids."""

import copy

import torch
from torch import nn

from paceline_engine.models.projections import Projection

PART_ROWS = 1 << 15


class WholeVocabulary(nn.Module):
    """In parts of consecutive ids. Tokenizers number common tokens first, so a step may skip later parts."""

    def __init__(self, matrix: Projection, vocabulary: int) -> None:
        super().__init__()
        self.sizes = [*range(PART_ROWS, vocabulary - PART_ROWS // 2, PART_ROWS), vocabulary]
        self.parts = nn.ModuleList()
        for start, stop in zip([0, *self.sizes], self.sizes, strict=False):
            self.parts.append(part := copy.copy(matrix))
            part.take_rows(slice(start, stop))

    def forward(self, x: torch.Tensor, size: int) -> torch.Tensor:
        """`size` is one of `sizes`."""
        logits = [part(x) for part, stop in zip(self.parts, self.sizes, strict=True) if stop <= size]
        return (torch.cat(logits, 1) if logits[1:] else logits[0]).float()


class DraftVocabulary(nn.Module):
    """A matrix for only some of the target's tokens. The others' logits are -inf."""

    ids: torch.Tensor

    def __init__(self, matrix: Projection, ids: torch.Tensor, vocabulary: int) -> None:
        super().__init__()
        self.matrix, self.sizes = matrix, [vocabulary]
        self.register_buffer("ids", ids.clamp(max=vocabulary))

    def forward(self, x: torch.Tensor, size: int) -> torch.Tensor:
        return _scattered(self.matrix(x), self.ids.expand(len(x), -1), size)


class Clusters(nn.Module):
    """Scores clusters of tokens, and then only the tokens of the best ones. The others' logits are -inf."""

    ids: torch.Tensor

    def __init__(
        self, centroids: Projection, table: torch.Tensor, ids: torch.Tensor, top_k: int, vocabulary: int
    ) -> None:
        super().__init__()
        self.centroids, self._top_k, self.sizes = centroids, top_k, [vocabulary]
        self.register_buffer("ids", ids.view(centroids.outputs, -1).clamp(max=vocabulary))
        self.table = nn.Parameter(table[ids].unflatten(0, self.ids.shape), requires_grad=False)

    def forward(self, x: torch.Tensor, size: int) -> torch.Tensor:
        best = self.centroids(x).topk(self._top_k).indices
        logits = self.table[best].flatten(1, 2) @ x[:, :, None]
        return _scattered(logits[:, :, 0], self.ids[best].flatten(1), size)


def _scattered(logits: torch.Tensor, ids: torch.Tensor, size: int) -> torch.Tensor:
    """The id `size` stands for all that the tokenizer lacks."""
    whole = torch.full((len(logits), size + 1), -torch.inf, device=logits.device)
    return whole.scatter_(1, ids, logits.float())[:, :size]


Output = WholeVocabulary | DraftVocabulary | Clusters
