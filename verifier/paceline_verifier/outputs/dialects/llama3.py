"""Llama 3: <|python_tag|>{...}, with "parameters" for "arguments". It may leave the tag out."""

from paceline_verifier.outputs.tool_calls import Dialect

DIALECT = Dialect(opener="<|python_tag|>")
