"""The grammar of a request's whole answer: its reasoning, and its structured output or tool calls."""

import json
import re
from collections.abc import Collection

from llguidance import regex_to_lark

from paceline.v1 import generation_pb2 as pb
from paceline_services.errors import invalid_argument
from paceline_verifier.dialects.calls import JsonCall
from paceline_verifier.dialects.dialect import AnswerFormat, Dialect
from paceline_verifier.dialects.families.hermes import FALLBACK
from paceline_verifier.dialects.schemas import Schema
from paceline_verifier.inputs.chat.conversation import allows_parallel_calls, offered_tools, parameters_of
from paceline_verifier.inputs.grammars.arguments import ArgumentRules
from paceline_verifier.inputs.grammars.lark import ANY_TEXT, Lark, quoted, without
from paceline_verifier.inputs.style import ModelStyle
from paceline_verifier.outputs.markup import BARE_CALL

_FORCING = (pb.TOOL_CHOICE_REQUIRED, pb.TOOL_CHOICE_NAMED)
_BARE = Dialect(opener="", separator="\n")  # for a model without a dialect of its own
_GBNF = re.compile(r"^[ \t]*root[ \t]*::=", re.MULTILINE)
_GAP = r"/\n{1,2}/?"
_ANY_ARGUMENTS: Schema = {"type": "object"}


def constraining_field(message: pb.GenerateStreamRequest) -> str:
    """The field that asks for a grammar, or "" if the output is unconstrained."""
    output = message.structured_output
    if message.chat.tool_choice in _FORCING:
        return "chat.tools"
    if (form := output.WhichOneof("form")) and (form != "json_object" or output.json_object):
        return f"structured_output.{form}"
    return "chat.tools" if any(tool.strict for tool in offered_tools(message.chat)) else ""


def drops_first_space(message: pb.GenerateStreamRequest, style: ModelStyle) -> bool:
    """Whether a space that starts the answer is only the tokenizer's way to start a text."""
    if not style.adds_space:
        return False
    output = message.structured_output
    starts_text = message.HasField("chat") or bool(constraining_field(message))
    wants_space = output.grammar or any(each.startswith(" ") for each in (output.regex, *output.choice.texts))
    return starts_text and not (wants_space or message.chat.continue_final_message)


def callable_tools(chat: pb.Chat) -> list[pb.Tool]:
    return [tool for tool in offered_tools(chat) if chat.tool_name in ("", tool.name)]


def grammar_of(
    message: pb.GenerateStreamRequest,
    style: ModelStyle,
    expected: AnswerFormat,
    relaxed: Collection[str] = (),
) -> str:
    """The tools named in `relaxed` take any arguments. Raises SchemaError and RequestError."""
    return _AnswerGrammar(message, style, expected, relaxed).source()


def grammar_of_arguments(tool: pb.Tool, style: ModelStyle) -> str:
    lark = Lark(style.marker_tokens)
    return lark.source(_arguments(lark, style.dialect or _BARE, parameters_of(tool), tool.strict))


class _AnswerGrammar:
    def __init__(
        self,
        message: pb.GenerateStreamRequest,
        style: ModelStyle,
        expected: AnswerFormat,
        relaxed: Collection[str],
    ) -> None:
        self._message, self._style, self._expected = message, style, expected
        self._lark = Lark(style.marker_tokens)
        self._tools = callable_tools(message.chat)
        self._several = allows_parallel_calls(message.chat) and not message.chat.tool_name
        self._adds_space = drops_first_space(message, style)
        self._arguments = [
            _arguments(
                self._lark,
                style.dialect or _BARE,
                _ANY_ARGUMENTS if tool.name in relaxed else parameters_of(tool),
                tool.strict,
            )
            for tool in self._tools
        ]

    def source(self) -> str:
        dialect, space = self._style.dialect, '" "?' if self._adds_space else ""
        starts_message = self._message.HasField("chat") and not self._expected.continues
        header = self._lark.marker(dialect.text_header) if dialect and starts_message else ""
        if self._message.chat.tool_choice in _FORCING:
            answers = [f"{space} {self._calls(dialect or _BARE)}"]
        elif constraining_field(self._message) == "chat.tools":
            answers = self._text_or_calls(dialect or FALLBACK, header)
        else:
            answers = [f"{header} {self._structured(self._message.structured_output, space)}"]
            answers += [f"{space} {self._calls(dialect or _BARE, beside_json=True)}"] if self._tools else []
        return self._lark.source(f"{self._reasoning()} {self._lark.rule(*answers)}")

    def _reasoning(self) -> str:
        lark, expected = self._lark, self._expected
        if not (reasoning := expected.open_reasoning or (expected.may_reason and self._style.reasoning)):
            return ""
        rest = f"{lark.until(reasoning.closer)} {lark.marker(reasoning.sequel) or _GAP}"
        return rest if expected.open_reasoning else f"({lark.marker(reasoning.opener)} {rest})?"

    def _structured(self, output: pb.StructuredOutput, space: str) -> str:
        match output.WhichOneof("form"):
            case "json_object":
                return f"{space} {self._lark.json({'type': 'object'})}"
            case "json_schema":
                return f"{space} {self._lark.json(json.loads(output.json_schema))}"
            case "grammar" if _GBNF.search(output.grammar):
                return self._lark.rule(f"%gbnf {json.dumps(output.grammar)}")
            case "grammar":
                return self._lark.rule(f"%lark {{\n{output.grammar}\n}}")
            case "regex":
                text = self._lark.terminal(f"/{_escaped(output.regex)}/")
            case _:
                text = self._lark.terminal(" | ".join(map(quoted, output.choice.texts)))
        # A first space is always the tokenizer's, and is dropped from the answer.
        return self._lark.terminal(f'" " {text} | {text} & ~(" " {ANY_TEXT})') if space else text

    def _text_or_calls(self, dialect: Dialect, header: str) -> list[str]:
        """Any text, until the model starts a call."""
        lark, reasoning = self._lark, self._style.reasoning
        if dialect.reader:
            return [f"{header} {lark.terminal(ANY_TEXT)}", self._calls(dialect)]
        starts = " | ".join(quoted(f'{BARE_CALL}{tool.name}"') for tool in self._tools)
        text = rf"{ANY_TEXT} & ~(/\s*/ ({starts}) {ANY_TEXT})"
        text += f" & {without(reasoning.opener)}" if reasoning else ""
        if not dialect.opener:
            return [lark.terminal(text), self._calls(dialect, spaced=True)]
        # Models also write JSON calls without the opener. Where the dialect is another, those are ruled out.
        answers = [self._calls(_BARE, spaced=True)] if isinstance(dialect.call, JsonCall) else []
        calls = f"{lark.until(dialect.opener, text)} {self._calls(dialect, opened=True)}"
        return [lark.terminal(f"{text} & {without(dialect.opener)}"), calls, *answers]

    def _calls(
        self, dialect: Dialect, *, opened: bool = False, beside_json: bool = False, spaced: bool = False
    ) -> str:
        lark, call = self._lark, dialect.call
        if isinstance(call, JsonCall):
            split = beside_json and not dialect.opener
            heads = [_json_head(lark, tool.name, call.key, split, spaced) for tool in self._tools]
            tail = '"}"'
        else:
            heads = [lark.marker(call.head + tool.name + call.after_name) for tool in self._tools]
            tail = lark.marker(call.tail)
        one = lark.rule(*(f"{head} {rest} {tail}" for head, rest in zip(heads, self._arguments, strict=True)))
        more = (
            f"({lark.marker(dialect.separator)} {one})*"
            if self._several and dialect.separator is not None
            else ""
        )
        start = lark.marker(("" if opened else dialect.opener) + dialect.before_calls)
        return f"{start} {one} {more} {lark.marker(dialect.after_calls + dialect.closer)}"


def _arguments(lark: Lark, dialect: Dialect, schema: Schema, strict: bool) -> str:
    """Each tool's schema is its own rule, so that its $refs still resolve."""
    rules = ArgumentRules(lark, schema, strict=strict)
    return rules.json() if isinstance(dialect.call, JsonCall) else rules.written_as(dialect.call.arguments)


def _json_head(lark: Lark, name: str, key: str, split: bool, spaced: bool) -> str:
    """The lexer never backtracks. So beside a JSON answer the head is split, or it would capture that
    answer's "{". Beside free text it is whole, with any space before it, or the text would capture it."""
    lexemes = ["{", '"name"', ": ", f'"{name}"', ", ", f'"{key}"', ": "]
    if split:
        return " ".join(map(quoted, lexemes))
    return lark.terminal(r"/[ \n]{0,2}/ " * spaced + quoted("".join(lexemes)))


def _escaped(regex: str) -> str:
    if (len(regex) - len(regex.rstrip("\\"))) % 2:  # llguidance would drop it
        raise invalid_argument("structured_output.regex", "must not end in a lone backslash")
    return regex_to_lark(regex, "d")  # \d means 0 to 9, not every script's digits
