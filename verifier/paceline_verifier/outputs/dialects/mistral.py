"""Mistral: [TOOL_CALLS] [{...}, ...]."""

from paceline_verifier.outputs.tool_calls import Dialect

DIALECT = Dialect(opener="[TOOL_CALLS]")
