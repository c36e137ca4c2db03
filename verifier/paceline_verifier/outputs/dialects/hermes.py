"""Hermes and Qwen: <tool_call>{...}</tool_call>. A chat template without tools gets this dialect too."""

from paceline_verifier.outputs.tool_calls import Dialect

CALL, END_CALL = "<tool_call>", "</tool_call>"
RESULT, END_RESULT = "<tool_response>", "</tool_response>"
DIALECT = Dialect(opener=CALL, closer=END_CALL)
