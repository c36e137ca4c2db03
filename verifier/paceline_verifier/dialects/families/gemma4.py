"""Gemma 4: <|tool_call>call:name{key:<|"|>text<|"|>}<tool_call|>, after a channel of thought."""

from paceline_verifier.dialects.calls import NamedCall
from paceline_verifier.dialects.dialect import Dialect, Reasoning
from paceline_verifier.dialects.literals import QuotedArguments

_QUOTE = '<|"|>'

DIALECTS = [
    Dialect(
        names=("gemma4",),
        opener="<|tool_call>",
        call=NamedCall("call:", arguments=QuotedArguments(_QUOTE)),
        separator="<tool_call|><|tool_call>",
        closer="<tool_call|>",
        special_tokens=(_QUOTE, "<|channel>"),
    )
]
REASONING = Reasoning("<|channel>thought\n", "<channel|>")
