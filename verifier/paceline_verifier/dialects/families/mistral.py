"""Mistral: [TOOL_CALLS][{...}, ...], and from Small 3.2 on, [TOOL_CALLS]name[ARGS]{...} for each call."""

from paceline_verifier.dialects.calls import NamedCall
from paceline_verifier.dialects.dialect import Dialect, Reasoning

_OPENER, _ARGUMENTS, _ID = "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"

DIALECTS = [
    Dialect(opener=_OPENER, before_calls="[", separator=", ", after_calls="]"),
    Dialect(
        names=("mistral",),
        opener=_OPENER,
        call=NamedCall(after_name=_ARGUMENTS, id_marker=_ID),
        separator=_OPENER,
        signature=_ARGUMENTS,
        special_tokens=(_ARGUMENTS, _ID),
    ),
]
REASONING = Reasoning("[THINK]", "[/THINK]")
