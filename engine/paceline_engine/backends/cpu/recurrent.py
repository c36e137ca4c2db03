"""A recurrent layer's weights and states, as the native kernel takes them."""

from collections.abc import Callable
from functools import partial

import torch

from paceline_engine.backends.cpu.packing import floats
from paceline_engine.cache.pool import LayerCache
from paceline_engine.cache.specs import RecurrentSpec
from paceline_engine.kernels import native
from paceline_engine.models.mixers import Recurrence

_MOST_TAPS = 16


def has_kernel(spec: RecurrentSpec) -> bool:
    return spec.taps <= _MOST_TAPS and all(
        size % 16 == 0 for size in (spec.channels, spec.key_size, spec.value_size)
    )


def native_recurrence(
    layer: Recurrence, norm: torch.Tensor | None = None, epsilon: float = 0.0
) -> Callable[[LayerCache], "native.Recurrence"]:
    """The function that it returns adds the states, which exist only once the pool is sized."""
    by_head = torch.stack([layer.rate, layer.step_bias, layer.skip])
    arrays = layer.kernel.numpy(), layer.bias.numpy(), by_head.numpy()
    spec, (least, most) = layer.spec, layer.step_limits
    build = partial(
        native.recurrence, *arrays, floats(norm), epsilon, spec.key_heads, spec.delta, least, most
    )
    return lambda cache: build(*(cache[name].numpy() for name in ("history", "matrices", "inputs")))
