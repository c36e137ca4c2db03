"""Placeholders for a model's large weights. Each is read, sharded and quantised when a backend takes it."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn
from transformers.integrations import moe
from transformers.pytorch_utils import Conv1D

from paceline_engine.quant.weight import (
    BITS,
    GROUP_SIZES,
    QuantFormat,
    Table,
    Weight,
    by_rows,
    columns,
    quantise,
)

M = TypeVar("M", bound=nn.Module)
Embedding = Callable[[torch.Tensor], torch.Tensor]  # from token ids to their rows

# Routers and the gates of recurrent states are never quantised: they are small, and sensitive.
_SENSITIVE = (".gate", ".router", ".router.proj", ".shared_expert_gate", ".in_proj_a", ".in_proj_b")
_PLAIN_EXPERTS = {"has_gate": True, "is_concatenated": True, "has_bias": False, "is_transposed": False}
_UNUSUAL_EXPERTS = ("GptOssExperts", "NemotronHExperts")


class Projection(nn.Module):
    def __init__(
        self, source: Callable[[], Weight], outputs: int, inputs: int, bias: torch.Tensor | None = None
    ) -> None:
        super().__init__()
        self.source = source
        self.outputs, self.inputs = outputs, inputs
        self.bias = None if bias is None else bias.detach()
        self.transposed = False  # transformers' own module has it as [inputs, outputs]
        self.online_format: QuantFormat | None = None
        self.row_parallel = False  # its inputs are divided among ranks, so its outputs need an all-reduce
        self._rows: Sequence[slice] = ()
        self._columns: slice | None = None

    def take_rows(self, *rows: slice) -> None:
        self._rows = rows
        self.outputs = sum(len(range(self.outputs)[part]) for part in rows)
        self.bias = None if self.bias is None else self._pick(self.bias)

    def take_columns(self, wanted: slice, *, with_bias: bool) -> None:
        self._columns, self.inputs, self.row_parallel = wanted, len(range(self.inputs)[wanted]), True
        self.bias = self.bias if with_bias else None

    def read(self) -> Weight:
        weight = by_rows(self._pick, self.source())
        # Before the columns are cut, so that the rounding is the same with any number of ranks.
        if self.online_format and isinstance(weight, torch.Tensor):
            weight = quantise(weight, self.online_format)
        return columns(weight, self._columns) if self._columns else weight

    def full_bias(self) -> torch.Tensor:
        """In fp32. It is zeros on the ranks that leave the bias to another."""
        return torch.zeros(self.outputs) if self.bias is None else self.bias.float()

    def estimated_bytes(self, kind: QuantFormat | None, stored_bits: float) -> float:
        bits = BITS[kind] + 32 / GROUP_SIZES[kind] if kind else stored_bits
        return self.outputs * self.inputs * bits / 8

    def _pick(self, tensor: torch.Tensor) -> torch.Tensor:
        parts = [tensor[rows] for rows in self._rows] or [tensor]
        return parts[0] if len(parts) == 1 else torch.cat(parts)


class Experts(nn.Module):
    """A layer's experts, each an MLP. `shell` is transformers' module for them, without its weights.

    An MLP has a `down_proj`, an `up_proj` and, unless the shell's `has_gate` is false, a `gate_proj`.
    """

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.shell = copy.copy(original)
        self.shell._parameters, self.shell._buffers = {}, dict(original._buffers)
        self.shapes = {name: tuple(each.shape) for name, each in original.named_parameters(recurse=False)}
        self.first_name = "gate_up_proj" if original.has_gate else "up_proj"  # of the shell's first matrix
        self.first_parts = ("gate_proj", "up_proj") if original.has_gate else ("up_proj",)
        self.mlps = nn.ModuleList(self._mlp(original, index) for index in range(len(original.down_proj)))

    def _mlp(self, original: Any, index: int) -> nn.ModuleDict:
        mlp = nn.ModuleDict()
        for name, parts in ((self.first_name, self.first_parts), ("down_proj", ("down_proj",))):
            weight = getattr(original, name)[index]
            weight = weight.T if original.is_transposed else weight
            bias = getattr(original, f"{name}_bias")[index] if original.has_bias else None
            size = len(weight) // len(parts)
            for at, part in enumerate(parts):
                rows = (
                    slice(at * size, (at + 1) * size)
                    if original.is_concatenated
                    else slice(at, None, len(parts))
                )
                mlp[part] = _of(weight[rows], None if bias is None else bias[rows])
        return mlp


def activate(shell: Any, first: torch.Tensor) -> torch.Tensor:
    """What a shell computes between its products, from the outputs of its `first_parts` side by side."""
    if not shell.is_concatenated:
        first = torch.stack(first.chunk(2, dim=-1), dim=-1).flatten(-2)
    activated: torch.Tensor = shell._apply_gate(first) if shell.has_gate else shell.act_fn(first)
    return activated


def is_swiglu(shell: Any) -> bool:
    return (
        bool(shell.has_gate) and type(shell)._apply_gate is moe._default_apply_gate and is_silu(shell.act_fn)
    )


class MissingLayer(nn.Module):
    """In place of a module that another pipeline stage has."""

    block_type = None  # Nemotron-H reads it from each layer

    def forward(self, hidden: torch.Tensor, *arguments: object, **options: object) -> torch.Tensor | None:
        return hidden


def insert_placeholders(model: nn.Module) -> None:
    """Replaces every linear, and every set of experts of a known form, with a placeholder."""
    for name in [name for name, _ in model.named_modules()][::-1]:
        module: Any = model.get_submodule(name)
        if type(module) in (nn.Linear, Conv1D):
            weight = module.weight.T if isinstance(module, Conv1D) else module.weight
            model.set_submodule(name, projection := _of(weight, module.bias))
            projection.transposed = isinstance(module, Conv1D)
        elif _has_known_experts(module):
            model.set_submodule(name, Experts(module))


def _has_known_experts(module: Any) -> bool:
    if type(module).__name__ in _UNUSUAL_EXPERTS:
        return True
    return (
        isinstance(getattr(module, "gate_up_proj", None), nn.Parameter)
        and all(getattr(module, flag, None) == usual for flag, usual in _PLAIN_EXPERTS.items())
        and not getattr(module, "has_post_expert_norm", False)
        and type(module)._apply_gate is moe._default_apply_gate
    )


def is_silu(activation: nn.Module) -> bool:
    return type(activation).__name__ in ("SiLU", "SiLUActivation")


def quantize_on_load(model: Any, kind: QuantFormat) -> None:
    head = model.get_output_embeddings()
    for name, projection in modules_of(model, Projection):
        projection.online_format = online_format_of(name, projection is head, kind)


def online_format_of(name: str, is_head: bool, kind: QuantFormat) -> QuantFormat | None:
    """The head keeps at least 8 bits: it is a small part of a model, and its errors change the logits."""
    if name.endswith(_SENSITIVE):
        return None
    return "int8" if is_head and BITS[kind] == 4 else kind


def table_of(embedding: Any) -> Table:
    """An embedding that is read from a GGUF file has a dummy weight, and its table beside that."""
    table: Table = getattr(embedding, "stored_table", embedding.weight)
    return table.detach() if isinstance(table, torch.Tensor) else table


def modules_of(model: nn.Module, kind: type[M]) -> list[tuple[str, M]]:
    return [(name, module) for name, module in model.named_modules() if isinstance(module, kind)]


def _of(weight: torch.Tensor, bias: torch.Tensor | None = None) -> Projection:
    outputs, inputs = weight.shape
    return Projection(partial(torch.Tensor.detach, weight), outputs, inputs, bias)
