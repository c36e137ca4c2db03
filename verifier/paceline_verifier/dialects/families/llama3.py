"""Llama 3: one bare JSON call, with "parameters" for "arguments". It may put <|python_tag|> first."""

from paceline_verifier.dialects.calls import JsonCall
from paceline_verifier.dialects.dialect import Dialect

DIALECTS = [
    Dialect(names=("llama3_json", "llama4_json"), opener="", call=JsonCall("parameters")),
    Dialect(opener="<|python_tag|>", call=JsonCall("parameters")),
]
