"""The model families. Every Family that a module here defines is found by its `model_types`."""

from functools import cache
from typing import Any

from paceline_engine.discovery import modules_in
from paceline_engine.models.family import Family


@cache
def families() -> dict[str, Family]:
    defined = (each for module in modules_in(__name__) for each in vars(module).values())
    return {name: each for each in defined if isinstance(each, Family) for name in each.model_types}


def family_of(model: Any) -> Family:
    """Remote code gets no listed family: it may reuse a `model_type` for another computation."""
    if type(model).__module__.startswith("transformers.models.") and model.config.model_type in families():
        return families()[model.config.model_type]
    # An unlisted architecture may use any family's tensor names, as PhiMoE uses Mixtral's.
    return Family((), stored_names=[name for each in families().values() for name in each.stored_names])


def has_mixers(model_type: str) -> bool:
    return model_type in families() and bool(families()[model_type].mixers)
