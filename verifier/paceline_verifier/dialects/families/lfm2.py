"""LFM2: <|tool_call_start|>[name(key="text"), ...]<|tool_call_end|>."""

from paceline_verifier.dialects.calls import NamedCall
from paceline_verifier.dialects.dialect import Dialect
from paceline_verifier.dialects.literals import KeywordArguments

DIALECTS = [
    Dialect(
        names=("lfm2",),
        opener="<|tool_call_start|>",
        before_calls="[",
        call=NamedCall(arguments=KeywordArguments()),
        separator=", ",
        after_calls="]",
        closer="<|tool_call_end|>",
        signature="<|tool_call_start|>",
    )
]
