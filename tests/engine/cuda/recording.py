"""A stand-in for CUDA graphs on the CPU, behind torch.cuda's own names.

Like a graph, it keeps each operation with the very tensors and numbers that it had at capture, and runs none
of the Python again. So a step replays wrongly if it holds a length in Python, or reads an input from anywhere
but its static buffer. It refuses what a capture refuses: reading a value back, and copying one from the host.
"""

from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import KernelInterface

from paceline_engine.parallel.group import Group

_READS = {
    "item",
    "_local_scalar_dense",
    "is_nonzero",
    "equal",
    "allclose",
    "cpu",
    "numpy",
    "tolist",
    "__array__",
}
# Their result's size depends on values. Before sm_90, the grouped product reads its offsets back.
_READS |= {"nonzero", "argwhere", "masked_select", "unique", "_unique2", "bincount", "_grouped_mm"}


class CaptureError(RuntimeError):
    pass


class Graph:
    def __init__(self):
        self.calls = []  # the name and the function of each launch
        self.made = []  # the tensors that were allocated during the capture
        self.pool = []

    def replay(self):
        # Graphs share a pool, so a replay overwrites what the last one left.
        with torch.inference_mode(), _disable_current_modes(), torch._C.DisableTorchFunction():
            for graph in {self, *self.pool}:
                for tensor in graph.made:
                    tensor.untyped_storage().fill_(0xFF)
            self.pool[:] = [self]
            for _, call in self.calls:
                call()


class _Operations(TorchDispatchMode):
    def __init__(self, graph):
        super().__init__()
        self._graph = graph

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        name, call = operation.overloadpacket.__name__, partial(operation, *arguments, **(options or {}))
        inputs = _tensors((arguments, options))
        masks = name.startswith("index") and any(each.dtype == torch.bool for each in inputs[1:])
        if name in _READS or masks or (name == "where" and len(arguments) == 1):
            raise CaptureError(f"{name} waits for the device")
        result = call()
        known = {each.untyped_storage()._cdata for each in inputs}
        fresh = [each for each in _tensors(result) if each.untyped_storage()._cdata not in known]
        self._graph.made += fresh
        if fresh and "empty" not in name:
            self._graph.calls.append((name, partial(_into, _tensors(result), call)))
        elif operation._schema.is_mutable and torch.Tag.inplace_view not in operation.tags:
            self._graph.calls.append((name, call))
        return result


class _Functions(TorchFunctionMode):
    """On the CPU these dispatch no operation."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        name, options = getattr(function, "__name__", ""), options or {}
        if name in _READS:
            raise CaptureError(f"{name} waits for the device")
        result = function(*arguments, **options)
        from_host = name in ("tensor", "as_tensor", "new_tensor") and not any(
            map(torch.is_tensor, arguments[-1:])
        )
        # A number that stays on the host becomes an argument of the launch, which is allowed.
        if from_host and (result.ndim or options.get("device") or name == "new_tensor"):
            raise CaptureError(f"{name} copies from the host")
        return result


_capturing = ContextVar("graph", default=None)  # ranks capture at the same time, in threads


@contextmanager
def capturing(graph, pool=None, capture_error_mode=None):
    graph.pool, token = [] if pool is None else pool, _capturing.set(graph)
    try:
        with _Functions(), _Operations(graph):
            yield
    finally:
        _capturing.reset(token)


def _launch(kernel, grid, launch=KernelInterface.__getitem__):
    if (graph := _capturing.get()) is None:
        return launch(kernel, grid)

    def record(*arguments, **options):
        graph.calls.append((kernel.fn.__name__, partial(launch(kernel, grid), *arguments, **options)))

    return record


def _all_reduce(group, terms, all_reduce=Group.all_reduce_sum):
    """As NCCL's, which is captured, and works in place."""
    if (graph := _capturing.get()) is None:
        return all_reduce(group, terms)
    if group.parallel.tp_size > 1:
        graph.calls.append(("all_reduce", partial(_into, [terms], partial(all_reduce, group, terms))))
    return terms


@contextmanager
def recorded_graphs():
    """Does nothing where there is a GPU."""
    stand_ins = {
        "CUDAGraph": Graph,
        "graph": capturing,
        "graph_pool_handle": list,
        "current_stream": lambda: None,
        "set_sync_debug_mode": lambda mode: None,
    }
    with ExitStack() as stack:
        if not torch.cuda.is_available():
            stack.enter_context(patch.multiple(torch.cuda, **stand_ins))
            stack.enter_context(patch.object(KernelInterface, "__getitem__", _launch))
            stack.enter_context(patch.object(Group, "all_reduce_sum", _all_reduce))
        yield


def _tensors(tree):
    return [each for each in tree_leaves(tree) if torch.is_tensor(each)]


def _into(outputs, call):
    for output, result in zip(outputs, _tensors(call()), strict=True):
        output.copy_(result)
