"""How long a context a model has."""

from typing import Any

from paceline_engine.errors import ModelError

_UNSTATED_CONTEXT = 2048


def context_length(config: Any, requested: int | None) -> int:
    limit: int | None = getattr(config, "max_position_embeddings", None)
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        # Past this, LongRoPE changes its frequencies for the whole batch, and cached keys go stale.
        limit = rope.get("original_max_position_embeddings") or config.original_max_position_embeddings
    elif limit and rope.get("rope_type") == "yarn" and rope.get("factor"):
        limit = max(limit, int(rope.get("original_max_position_embeddings", limit) * rope["factor"]))
    if requested and limit and requested > limit:
        raise ModelError(f"--max-model-len {requested} is more than its context of {limit} tokens")
    return requested or limit or _UNSTATED_CONTEXT
