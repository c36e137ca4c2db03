"""Makes Triton's interpreter behave more like a GPU, so that the kernels need no branch for it.

- bf16 is computed and rounded. The interpreter alone would multiply its bits as integers.
- A load or a store outside the launch's tensors raises.
- A masked load without `other` gives NaN or ones, because on a GPU its value is undefined.
"""

import threading
from contextlib import contextmanager
from dataclasses import replace
from functools import cache

import numpy as np
import torch
import triton.language as tl
from torch.utils._python_dispatch import _disable_current_modes
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle

_extents = []  # the running launch's tensors, as (first address, end)
_watchers = []


@contextmanager
def watching_memory(watcher):
    """`watcher(addresses, size)` is called for each load and store, with the bytes at each address."""
    _watchers.append(watcher)
    try:
        yield
    finally:
        _watchers.remove(watcher)


@cache
def install():
    _compute_in_bf16()
    _check_accesses()
    _patch_the_language_once_a_launch()
    _launch_one_at_a_time()
    # Two more savings. The overflow checks' results are used only in Triton's debug mode.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
    plain_type = interpreter._get_np_dtype
    known = {id(kind): plain_type(kind) for kind in (tl.int1, tl.int32, tl.int64, tl.float32)}
    interpreter._get_np_dtype = lambda kind: known[id(kind)] if id(kind) in known else plain_type(kind)


def _wrap(owner, name):
    """Replaces a method with the decorated function, which gets the original as its first argument."""

    def wrap(function):
        original = getattr(owner, name)
        setattr(owner, name, lambda *arguments, **options: function(original, *arguments, **options))

    return wrap


def _widened(handle):
    if not isinstance(handle, TensorHandle) or handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _narrowed(values):
    bits = np.asarray(values, np.float32).view(np.uint32)
    rounded = np.where(np.isnan(values), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
    return TensorHandle(rounded.astype(np.uint16), tl.bfloat16)


def _compute_in_bf16():
    InterpreterBuilder.get_bf16 = lambda builder, value: _narrowed(np.array([value]))

    @_wrap(InterpreterBuilder, "cast_impl")
    def cast(original, builder, source, wanted):
        if wanted.scalar == tl.bfloat16:
            return _narrowed(_widened(source).data.astype(np.float32))
        return original(builder, _widened(source), wanted)

    @_wrap(InterpreterBuilder, "create_dot")
    def dot(original, builder, one, other, *rest):
        assert min(one.data.shape[-1], other.data.shape[-2]) >= 16, "a GPU's dot needs 16 inputs"
        one, other = (
            TensorHandle(_widened(each).data.astype(np.float32), tl.float32) for each in (one, other)
        )
        return original(builder, one, other, *rest)

    def in_fp32(original, builder, first, *rest):
        if first.dtype.scalar != tl.bfloat16:
            return original(builder, first, *rest)
        result = original(builder, *map(_widened, (first, *rest)))
        return result if result.data.dtype == bool else _narrowed(result.data)

    for name in ("binary_op", "unary_op", "create_fma"):
        _wrap(InterpreterBuilder, name)(in_fp32)


def _check_accesses():
    @_wrap(GridExecutor, "__call__")
    def launch(original, executor, *arguments, **options):
        # The interpreter's own copies are no part of a step.
        with _disable_current_modes(), torch._C.DisableTorchFunction(), np.errstate(all="ignore"):
            tensors = (each for each in (*arguments, *options.values()) if torch.is_tensor(each))
            _extents[:] = [(each.data_ptr(), each.data_ptr() + _reach(each)) for each in tensors]
            return original(executor, *arguments, **options)

    @_wrap(InterpreterBuilder, "create_masked_load")
    def load(original, builder, pointers, mask, other, *rest):
        _check(pointers, mask)
        if other is None:
            kind = pointers.get_element_ty()
            plain = np.dtype(interpreter._get_np_dtype(kind))
            ones = np.frombuffer(b"\xff" * plain.itemsize, plain)[0]
            other = TensorHandle(np.full(pointers.data.shape, ones, plain), kind)
        return original(builder, pointers, mask, other, *rest)

    @_wrap(InterpreterBuilder, "create_masked_store")
    def store(original, builder, pointers, values, mask, *rest):
        _check(pointers, mask)
        return original(builder, pointers, values, mask, *rest)


def _reach(tensor):
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize if tensor.numel() else 0


def _check(pointers, mask):
    addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
    if addresses.size:
        size = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
        first, end = int(addresses.min()), int(addresses.max()) + size
        assert any(low <= first and end <= high for low, high in _extents), "an access is out of bounds"
        for watcher in _watchers:
            watcher(addresses, size)


def _patch_the_language_once_a_launch():
    """The interpreter does it again at each call of a function, which takes most of its time."""
    patched = set()

    @_wrap(GridExecutor, "__call__")
    def launch(original, *arguments, **options):
        patched.clear()
        return original(*arguments, **options)

    @_wrap(interpreter, "_patch_lang")
    def patch(original, function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return original(function)
        return None


def _launch_one_at_a_time():
    """The interpreter's state is global, and tests run ranks and services in threads."""
    lock = threading.Lock()

    @_wrap(GridExecutor, "__call__")
    def launch(original, *arguments, **options):
        with lock:
            return original(*arguments, **options)
