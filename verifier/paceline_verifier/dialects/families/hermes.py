"""Hermes, Qwen 2.5 and 3, SmolLM3 and Granite 4: <tool_call>{...}</tool_call>."""

from paceline_verifier.dialects.dialect import Dialect, Reasoning

CALL, END_CALL = "<tool_call>", "</tool_call>"
RESULT, END_RESULT = "<tool_response>", "</tool_response>"

HERMES = Dialect(
    names=("hermes", "granite4"),
    opener=CALL,
    before_calls="\n",
    separator=f"\n{END_CALL}\n{CALL}\n",
    after_calls="\n",
    closer=END_CALL,
)
# What a model without a dialect of its own is asked to write.
FALLBACK = Dialect(opener=CALL, separator=END_CALL + CALL, closer=END_CALL)
DIALECTS = [HERMES]
REASONING = Reasoning("<think>", "</think>")
