"""What every draft head provides, and the checks that it fits its target."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar, Literal

import torch
from torch import nn

from paceline_engine.errors import ModelError
from paceline_engine.models.families import family_of

Fields = Mapping[str, Any]  # of a config.json


class Head(nn.Module, ABC):
    """Slot t of a head's KV cache is made from the target's hidden states at t, and from token t + 1.

    A head is built from a config and the target's transformers model, which may have no weights yet. Its
    modules have the names of the checkpoint's tensors. Tensors here are [rows, size].
    """

    # How it drafts. drafting/head_rounds.py has a class for each.
    style: ClassVar[Literal["autoregressive", "fixed_position", "block"]] = "autoregressive"
    # For each call of attention in `forward`, the cache that it uses.
    caches: Sequence[int] = (0,)
    # The target's layers whose inputs it reads, in its own order. Of n layers, n means the final norm's
    # input, and n + 1 its output.
    taps: Sequence[int]
    embedding_size: int
    state_size: int  # of what `read` gives, and of what one draft step passes to the next
    logit_inputs: int  # the width of the output matrix's input
    # Tensors that it has in place of the target's embedding and output matrix, if its files have them.
    embedding_name: str | None = None
    output_name: str | None = None
    draft_vocabulary: int | None = None  # the rows of its own output matrix
    logit_scale, logit_softcap = 1.0, 0.0
    clusters: tuple[int, int] | None = None  # how many its tokens form, and how many of them a step scores
    block_size, mask_token = 1, 0
    borrowed: tuple[str, ...] = ()  # prefixes of the names of what it has copied from the target

    @abstractmethod
    def read(self, taps: Sequence[torch.Tensor], positions: torch.Tensor) -> torch.Tensor:
        """The head's states, from the target's."""

    @abstractmethod
    def store(self, embeddings: torch.Tensor, states: torch.Tensor, positions: torch.Tensor) -> None:
        """Calls attention once for each cache, in order, with these rows' keys and values."""

    @abstractmethod
    def forward(
        self, embeddings: torch.Tensor, states: torch.Tensor, positions: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The next step's states, and the output matrix's input."""

    def adapt(self) -> None:
        """Called once its matrices are placeholders."""

    def find_layout(self, names: Collection[str]) -> None:
        """Called with the names of the files' tensors, before any is read."""

    def stored_name(self, name: str) -> str:
        """The name that a module or tensor has in the files."""
        return name


def layer_count(target: Any) -> int:
    return len(target.get_submodule(family_of(target).layers))


def final_tap(target: Any) -> int:
    """The final norm's output."""
    return layer_count(target) + 1


def check_equal(what: str, wanted: object, found: object) -> None:
    if wanted != found:
        raise ModelError(f"it was trained for a target with {what} of {wanted}, and this one has {found}")


def checked_taps(taps: Sequence[int], target: Any) -> list[int]:
    layers = layer_count(target)
    if not taps or not all(type(tap) is int and 0 <= tap <= layers for tap in taps):
        raise ModelError(f"it reads the inputs of layers {list(taps)}, and the target has {layers} layers")
    return list(taps)


def rotary_embedding(rotary_class: Any, config: Any) -> Any:
    """With real frequencies, although the rest of a head is built on the meta device."""
    with torch.device("cpu"):
        return rotary_class(config)
