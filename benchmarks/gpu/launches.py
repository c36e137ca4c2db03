"""Lists what a step would launch on a GPU: Triton's kernels, and torch's operations and copies."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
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
            watcher(Launch(name, size, signature, lambda: launcher(kernel, grid)(*arguments, **options)))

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


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [each for each in tree_leaves(tree) if torch.is_tensor(each)]
