"""Which of a checkpoint's tensors a model uses, and the types in which it holds them without rounding."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.pytorch_utils import Conv1D

from paceline_engine.models.projections import Experts, Projection, modules_of

Tensors = dict[str, torch.Tensor]


class UsedTensors:
    """Files may also hold towers, MTP layers, old buffers and biases that the model does not have."""

    def __init__(self, skeleton: Any, tensors: Tensors) -> None:
        matrices = {f"{name}.weight" for name, _ in modules_of(skeleton, Projection)}
        matrices |= {f"{name}.weight" for name, _ in modules_of(skeleton, nn.Embedding)}
        of_experts: list[str] = []
        for name, experts in modules_of(skeleton, Experts):
            matrices |= {f"{name}.{experts.first_name}", f"{name}.down_proj"}
            of_experts += (f"{name}.{each}" for each in experts.shapes)
        biased = (name for name, each in modules_of(skeleton, Projection) if each.bias is not None)
        wanted = dict.fromkeys(
            [*skeleton.state_dict(), *matrices, *of_experts, *(f"{name}.bias" for name in biased)], True
        )
        rules = get_model_conversion_mapping(skeleton)
        renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        self.names: set[str] = set()  # as stored
        self._small = Tensors()  # by their names in the model
        self._matrix_types: set[torch.dtype] = set()
        for stored, tensor in tensors.items():
            name, converted = rename_source_key(
                stored, renamings, converters, skeleton.base_model_prefix, wanted
            )
            if name not in wanted:
                name, converted = rename_source_key(stored, [], [], skeleton.base_model_prefix, wanted)
            if name not in wanted:
                continue
            self.names.add(stored)
            if not is_unquantized(tensor):
                continue
            if name in matrices or converted or (".experts." in name and tensor.ndim > 2):
                self._matrix_types.add(tensor.dtype)
            else:
                self._small[name] = tensor

    def exact_dtype(self) -> torch.dtype:
        """The type that holds every unquantised matrix exactly. A config's `dtype` can be wrong."""
        types = self._matrix_types or {tensor.dtype for tensor in self._small.values()}
        return next(iter(types)) if types in ({torch.float16}, {torch.bfloat16}) else torch.float32

    def restore_small(self, model: nn.Module) -> None:
        """Norms, biases, routers and decays that loading has rounded to the matrices' type become fp32."""
        held, widened = model.state_dict(keep_vars=True), set()
        for name, stored in self._small.items():
            if is_unquantized(held[name]) and held[name].dtype not in (stored.dtype, torch.float32):
                held[name].data = stored.float()
                widened.add(model.get_submodule(name.rpartition(".")[0]))
        for module in widened:
            # With 16-bit activations, a norm or router would otherwise fail, or widen all that follows it.
            if hasattr(module, "weight") and not isinstance(module, nn.Linear | Conv1D | nn.Embedding):
                module.float().forward = partial(_in_float32, module.forward)


def is_unquantized(tensor: torch.Tensor | None) -> bool:
    return tensor is not None and tensor.is_floating_point() and tensor.itemsize > 1


def _in_float32(forward: Callable[..., Any], hidden: torch.Tensor, *arguments: Any, **options: Any) -> Any:
    result = forward(hidden.float(), *arguments, **options)
    if hidden.dtype == torch.float32:
        return result
    return tree_map_only(
        torch.Tensor, lambda each: each.to(hidden.dtype) if each.is_floating_point() else each, result
    )
