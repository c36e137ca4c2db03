"""The grammar of a request's structured output or tool call, in llguidance's Lark syntax."""

import json
from collections.abc import Sequence
from typing import Any

from llguidance import regex_to_lark

from paceline.v1 import generation_pb2 as pb
from paceline_services.errors import invalid_argument
from paceline_verifier.inputs.chat import allows_parallel_calls, offered_tools, parameters_of

# Fixed whitespace: otherwise a model can emit it for ever, and the grammar can force no tokens as drafts.
_LAYOUT = {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}}


def grammar_of(message: pb.GenerateStreamRequest) -> tuple[str, str]:
    """The field that asks for a grammar, and its source. Both are empty for unconstrained output."""
    chat, tools = message.chat, offered_tools(message.chat)
    several = allows_parallel_calls(chat)
    if chat.tool_choice == pb.TOOL_CHOICE_NAMED:
        named = [tool for tool in tools if tool.name == chat.tool_name]
        return "chat.tools", f"start: calls\n{_calls(named, several=False)}"
    if chat.tool_choice == pb.TOOL_CHOICE_REQUIRED:
        return "chat.tools", f"start: calls\n{_calls(tools, several=several)}"
    if not (answer := _answer(message.structured_output)):
        return "", ""
    field = f"structured_output.{message.structured_output.WhichOneof('form')}"
    if tools:
        calls = _calls(tools, several=several, beside_json=answer.startswith("%json"))
        return field, f"start: answer | calls\nanswer: {answer}\n{calls}"
    return field, f"start: {answer}"


def _answer(output: pb.StructuredOutput) -> str:
    match output.WhichOneof("form"):
        case "json_object" if output.json_object:
            return _json({"type": "object"})
        case "json_schema":
            return _json(json.loads(output.json_schema))
        case "regex":
            return f"/{_escaped(output.regex)}/"
        case "choice":
            return "CHOICE\nCHOICE: " + " | ".join(map(_literal, output.choice.texts))
    return ""


def _escaped(regex: str) -> str:
    if (len(regex) - len(regex.rstrip("\\"))) % 2:  # llguidance would drop it
        raise invalid_argument("structured_output.regex", "must not end in a lone backslash")
    return regex_to_lark(regex, "d")  # \d means 0 to 9, not every script's digits


def _calls(tools: Sequence[pb.Tool], *, several: bool, beside_json: bool = False) -> str:
    """Bare JSON, one call a line. Each tool's schema is its own rule, so that its $refs still resolve."""
    openings = (_opening(tool.name, beside_json) for tool in tools)
    return "\n".join(
        [
            'calls: call ("\\n" call)*' if several else "calls: call",
            "call: " + " | ".join(f'{opening} tool{index} "}}"' for index, opening in enumerate(openings)),
            *(
                f"tool{index}: {_json(parameters_of(tool) | {'type': 'object'})}"
                for index, tool in enumerate(tools)
            ),
        ]
    )


def _opening(name: str, beside_json: bool) -> str:
    """Split beside a JSON answer: the lexer never backtracks, so one long literal would capture its "{"."""
    lexemes = ["{", '"name"', ": ", f'"{name}"', ", ", '"arguments"', ": "]
    return " ".join(map(_literal, lexemes if beside_json else ["".join(lexemes)]))


def _json(schema: dict[str, Any]) -> str:
    return f"%json {json.dumps(schema | _LAYOUT)}"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
