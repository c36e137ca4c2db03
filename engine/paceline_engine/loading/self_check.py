"""Refuses a loaded model whose tokens cannot be packed into one batch, by trying it."""

import torch

from paceline_engine.backends.transformers_forward import TransformersForward
from paceline_engine.batch import Batch, Span
from paceline_engine.cache.pool import KVPool
from paceline_engine.errors import ModelError
from paceline_engine.tree import ROOT


def check_forward(forward: TransformersForward, device: torch.device) -> None:
    """Compares a batch of two sequences, one of them branched, with the model's own plain passes."""
    forward.attach(KVPool(forward.kv_shape, 2, forward.activations, device))
    tolerance = 1e-3 if forward.activations == torch.float32 else 5e-2
    paged = forward(Batch([Span([3, 1, 2], 0, [0]), Span([2, 0, 1, 3, 2], 0, [1], (ROOT, ROOT, 1))]))
    plain = torch.stack([forward.plain([3, 1, 2]), forward.plain([2, 0, 3, 2])]).float()
    if paged.shape != plain.shape or not (paged - plain).abs().max() <= tolerance * (1 + plain.abs().max()):
        raise ModelError(
            "its output over paged attention differs from its own: it mixes tokens outside attention, "
            "or its weights give NaN"
        )
