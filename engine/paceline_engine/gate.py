"""Refuses, at load, a model whose tokens cannot be packed into one batch and rolled back."""

from typing import Any

import torch
from transformers import PreTrainedConfig

from paceline_engine.errors import ModelError
from paceline_engine.general import GeneralForward
from paceline_engine.step import Span
from paceline_engine.tree import ROOT

GATE_PAGES = 2


def check_config(config: PreTrainedConfig) -> None:
    if config.is_encoder_decoder:
        raise ModelError("it is an encoder-decoder model; only decoder-only language models can be served")
    kinds = getattr(config.get_text_config(), "layer_types", None) or ()
    if others := set(kinds) - {"full_attention", "sliding_attention"}:
        raise ModelError(
            f"it has {', '.join(sorted(others))} layers, whose state cannot be rolled back "
            "after a rejected draft"
        )


def check_class(model_class: Any) -> None:
    if getattr(model_class, "_is_stateful", False):
        raise ModelError("it keeps recurrent state, which cannot be rolled back after a rejected draft")
    # Many models that work do not declare themselves compatible, so only a no from both tests counts.
    replaceable = getattr(model_class, "_can_set_attn_implementation", lambda: True)
    if not model_class.is_backend_compatible() and not replaceable():
        raise ModelError("it has no attention that transformers lets a server replace")


def check_forward(forward: GeneralForward, tolerance: float) -> None:
    """Compares a batch of two sequences, one of them branched, with the model's own plain passes."""
    paged = forward([Span([3, 1, 2], 0, [0]), Span([2, 0, 1, 3, 2], 0, [1], (ROOT, ROOT, 1))])
    plain = torch.stack([forward.plain([3, 1, 2]), forward.plain([2, 0, 3, 2])]).float()
    if paged.shape != plain.shape or not (paged - plain).abs().max() <= tolerance * (1 + plain.abs().max()):
        raise ModelError(
            "its output over paged attention differs from its own: it mixes tokens outside attention, "
            "or its weights give NaN"
        )
