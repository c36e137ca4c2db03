"""Granite 3: <|tool_call|>[{...}, ...]."""

from paceline_verifier.dialects.dialect import Dialect

DIALECTS = [
    Dialect(names=("granite",), opener="<|tool_call|>", before_calls="[", separator=", ", after_calls="]")
]
