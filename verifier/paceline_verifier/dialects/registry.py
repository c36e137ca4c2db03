"""Every module in families/ has a list DIALECTS, and perhaps a REASONING. None needs to be listed."""

from paceline_engine.discovery import modules_in
from paceline_verifier.dialects.dialect import Dialect, Reasoning

_MODULES = modules_in("paceline_verifier.dialects.families")

DIALECTS: list[Dialect] = [dialect for module in _MODULES for dialect in module.DIALECTS]
REASONINGS: list[Reasoning] = [module.REASONING for module in _MODULES if hasattr(module, "REASONING")]
BY_NAME = {name: dialect for dialect in DIALECTS for name in dialect.names}
# These are recognised whatever the model, as a model does not always keep to its own.
COMMON = [dialect for dialect in DIALECTS if not dialect.reader]

# What a model may write inside its own turn.
MARKERS = tuple(
    sorted(
        {marker for each in COMMON for marker in (each.opener, each.closer, *each.special_tokens) if marker}
        | {marker for each in REASONINGS for marker in (each.opener, each.closer)}
    )
)
