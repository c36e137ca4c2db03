"""Lists what a step would launch on a GPU: Triton's kernels, and torch's operations and copies."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import KernelInterface

_CUBLAS = {"mm", "addmm", "bmm"}
_GATHERS = {"embedding", "index_select"}
_FREE = {"_unsafe_view", "empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}


@dataclass(frozen=True)
class Launch:
    name: str
    argument_bytes: int  # a bound on the distinct bytes that it touches
    # For a Triton kernel: its grid and its arguments' shapes, and a function that runs it.
    signature: str = ""
    run: Callable[[], object] | None = None
    variant: str = ""  # Triton compiles the kernel once for each

    @property
    def cublas(self) -> bool:
        return self.name in _CUBLAS


@contextmanager
def intercepting(device: torch.device, watcher: Callable[[Launch], object]) -> Iterator[None]:
    """Hands each launch to `watcher`. A Triton kernel runs only if the watcher runs it."""
    launcher = KernelInterface.__getitem__

    def intercept(kernel: Any, grid: tuple[int, ...]) -> Callable[..., None]:
        def launch(*arguments: Any, **options: Any) -> None:
            name, tensors = kernel.fn.__name__, _tensors((arguments, options))
            if name == "_write_cache":
                # It gets the whole cache, and stores less there than its other arguments hold.
                tensors = 2 * [each for each in tensors if each.ndim < 4]
            signature = f"{name} {grid} {[each.shape for each in tensors]}"
            size = sum(each.nbytes for each in tensors)
            variant = _variant(kernel, arguments, options)
            run = partial(launcher(kernel, grid), *arguments, **options)
            watcher(Launch(name, size, signature, run, variant))

        return launch

    with patch.object(KernelInterface, "__getitem__", intercept), _Operations(device, watcher):
        yield


def launches_of(step: Callable[[], object]) -> list[Launch]:
    """For a step on the meta device."""
    launches: list[Launch] = []

    def download(tensor: torch.Tensor) -> torch.Tensor:
        launches.append(Launch("download", tensor.nbytes))
        return torch.zeros(tensor.shape, dtype=tensor.dtype)

    with intercepting(torch.device("meta"), launches.append), patch.object(torch.Tensor, "cpu", download):
        step()
    return launches


class _Operations(TorchDispatchMode):
    def __init__(self, device: torch.device, watcher: Callable[[Launch], object]) -> None:
        super().__init__()
        self._device, self._watcher = device, watcher

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        name, options = operation.overloadpacket.__name__, options or {}
        if operation.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
            with self:  # it may be several operations, or none
                return operation.decompose(*arguments, **options)
        result = operation(*arguments, **options)
        inputs, outputs = _tensors((arguments, options)), _tensors(result)
        if not (operation.is_view or name in _FREE) and any(each.device == self._device for each in outputs):
            if name in _GATHERS:
                inputs = [*inputs[1:], *outputs]  # it reads only the rows that it returns
            elif name == "index_copy_":
                inputs, outputs = inputs[1:], inputs[-1:]
            self._watcher(Launch(name, sum(each.nbytes for each in (*inputs, *outputs))))
        return result


def _variant(kernel: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> str:
    """By Triton's rules: constants, types, and which pointers and integers are multiples of 16, or 1."""
    parameters = inspect.signature(kernel.fn).parameters
    unspecialised = getattr(kernel, "kwargs", vars(kernel))["do_not_specialize"] or ()

    def kind(name: str, value: Any) -> object:
        if torch.is_tensor(value):
            return value.dtype, value.storage_offset() * value.itemsize % 16 == 0
        if name not in parameters or "constexpr" in str(parameters[name].annotation):
            return value
        plain = type(value) is not int or name in unspecialised
        return type(value) if plain else (value == 1, value % 16 == 0)

    given = dict(zip(parameters, arguments, strict=False)) | options
    return f"{kernel.fn.__name__} { {name: kind(name, value) for name, value in given.items()} }"


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [each for each in tree_leaves(tree) if torch.is_tensor(each)]
