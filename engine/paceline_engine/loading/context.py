"""How long a context a model has, and the rotary frequencies that go with it.

Dynamic RoPE and LongRoPE change their frequencies when a sequence outgrows the original context. A server
cannot: a batch mixes lengths, and cached keys would go stale. So it keeps the set for its longest sequence.
"""

import logging
import math
from typing import Any

from torch import nn
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from paceline_engine.errors import ModelError

log = logging.getLogger(__name__)

_UNSTATED_CONTEXT = 2048
_SWITCHING = ("dynamic", "longrope")


def context_length(config: Any, requested: int | None) -> int:
    """Unless a longer one is requested, it is the context in which no frequency switches."""
    if not getattr(config, "max_position_embeddings", None):
        return requested or _UNSTATED_CONTEXT
    usual, longest = map(min, zip(*(_limits(config, rope) for rope in _ropes(config).values()), strict=True))
    if requested and requested > longest:
        raise ModelError(f"--max-model-len {requested} is more than its context of {longest} tokens")
    return int(requested or usual)


def frequency_length(config: Any, requested: int | None) -> int | None:
    """Equal for two contexts only if they get the same frequencies. None for the original ones."""
    lengths = (_switched_length(config, rope, requested) for rope in _ropes(config).values())
    return max(filter(None, lengths), default=None)


def pin_frequencies(model: Any, requested: int | None) -> None:
    """Afterwards no rotary embedding looks at the positions to choose its frequencies."""
    for module in model.modules():
        kinds = getattr(module, "rope_type", None)
        for layer_type, kind in list(kinds.items()) if isinstance(kinds, dict) else [(None, kinds)]:
            if kind in _SWITCHING and hasattr(module, "config"):
                _pin(module, layer_type, requested)


def _pin(rotary: Any, layer_type: str | None, requested: int | None) -> None:
    config, prefix = rotary.config, f"{layer_type}_" if layer_type else ""
    rope = _ropes(config)[layer_type]
    if length := _switched_length(config, rope, requested):
        compute: Any = ROPE_INIT_FUNCTIONS[rope["rope_type"]]
        frequencies, scale = compute(config, seq_len=length, layer_type=layer_type)
        setattr(rotary, f"{prefix}inv_freq", nn.Buffer(frequencies, persistent=False))
        setattr(rotary, f"{prefix}attention_scaling", scale)
        if "long_mscale" in rope:  # PhiMoE computes both anew in each pass
            rotary.rope_init_fn = lambda config: (rotary.inv_freq, scale)
            rope["short_mscale"] = rope["long_mscale"]
    elif not requested and (limits := _limits(config, rope))[0] < limits[1]:
        log.info("the context is %d tokens; with --max-model-len, RoPE scaling allows up to %d", *limits)
    if layer_type:
        rotary.rope_type[layer_type] = "default"
    else:
        rotary.rope_type = "default"


def _ropes(config: Any) -> dict[str | None, dict[str, Any]]:
    """The RoPE parameters of each type of layer, or under None those of all layers."""
    ropes = getattr(config, "rope_parameters", None) or {}
    return {name: rope for name, rope in ropes.items() if isinstance(rope, dict)} or {None: ropes}


def _limits(config: Any, rope: dict[str, Any]) -> tuple[int, int]:
    """The default context, and the longest."""
    stated, kind, factor = config.max_position_embeddings, rope.get("rope_type"), rope.get("factor") or 1
    if not isinstance(factor, int | float) or not 0 < factor < math.inf:
        raise ModelError(f"its RoPE factor must be a number above 0, not {factor!r}")
    if kind == "longrope":
        original = rope.get("original_max_position_embeddings") or config.original_max_position_embeddings
        return original, max(stated, int(original * factor))
    if kind == "yarn":
        scaled = max(stated, int(rope.get("original_max_position_embeddings", stated) * factor))
        return scaled, scaled
    return stated, max(stated, int(stated * factor)) if kind in ("linear", "dynamic") else stated


def _switched_length(config: Any, rope: dict[str, Any], requested: int | None) -> int | None:
    """The length of sequence for which to compute the frequencies, if they are not the original ones."""
    if not requested or rope.get("rope_type") not in _SWITCHING:
        return None
    original, longest = _limits(config, rope)
    if requested <= original:
        return None
    return requested if rope["rope_type"] == "dynamic" else longest  # LongRoPE has just one long set
