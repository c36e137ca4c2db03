"""Granite: <|tool_call|>[{...}, ...]."""

from paceline_verifier.outputs.tool_calls import Dialect

DIALECT = Dialect(opener="<|tool_call|>")
