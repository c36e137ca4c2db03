"""From a conversation to the text of a prompt."""

import inspect
import itertools
import json
import re
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from paceline.v1 import generation_pb2 as pb
from paceline_services.errors import RequestError, invalid_argument
from paceline_verifier.outputs.dialects.hermes import CALL, END_CALL, END_RESULT, RESULT

Message = dict[str, Any]

_HOW_TO_CALL = (
    f'To call one, reply with {CALL}{{"name": "its name", "arguments": {{"argument": "value"}}}}{END_CALL}. '
    "Its result will come in the next message. If none of them helps, answer in plain text."
)
# Matches the variable `tools`, not a message's key. Some templates render past calls but never list tools.
_USES_TOOLS = re.compile(r"""(?<![\w.'"])tools\b""")
_PROBE = "is this text shown"

# docs/api.md lists these limits.
_MAX_CALLS = 32768
_MAX_ARGUMENT_VALUES = 1 << 18
_MAX_ARGUMENT_DEPTH = 64
_RENDER_SECONDS = 5
_UNTIMED_MESSAGES = 256  # the time limit slows a template down


@dataclass(frozen=True)
class Conversation:
    """A chat in the form that templates take."""

    messages: list[Message]
    tools: list[dict[str, Any]]
    variables: dict[str, Any]


def offered_tools(chat: pb.Chat) -> Sequence[pb.Tool]:
    return () if chat.tool_choice == pb.TOOL_CHOICE_NONE else chat.tools


def allows_parallel_calls(chat: pb.Chat) -> bool:
    return chat.parallel_tool_calls or not chat.HasField("parallel_tool_calls")


def parameters_of(tool: pb.Tool) -> dict[str, Any]:
    schema: dict[str, Any] = json.loads(tool.parameters or "{}")
    return schema or {"type": "object", "properties": {}, "additionalProperties": False}


def read(chat: pb.Chat) -> Conversation:
    """Raises RequestError."""
    _check_calls(chat)
    return Conversation(
        [_message(message) for message in chat.messages],
        [_tool(tool) for tool in offered_tools(chat)],
        json.loads(chat.chat_template_kwargs or "{}"),
    )


def needs_parts(tokenizer: Any, template: str | None) -> bool:
    """Whether a message's text must be a list of parts. Some multimodal templates drop a plain string."""
    probe = Conversation([{"role": "user", "content": _PROBE}], [], {})

    def shows_text(as_parts: bool) -> bool:
        try:
            return _PROBE in render(tokenizer, template, probe, as_parts=as_parts)
        except RequestError:
            return False

    return not shows_text(False) and shows_text(True)


def render(
    tokenizer: Any, template: str | None, conversation: Conversation, *, as_parts: bool = False
) -> str:
    """`template` replaces the tokenizer's own. Raises RequestError."""
    messages, tools, variables = conversation.messages, conversation.tools or None, conversation.variables
    # These names include `chat_template`, which a client must never set.
    if taken := variables.keys() & {"messages", *inspect.signature(tokenizer.apply_chat_template).parameters}:
        raise invalid_argument("chat.chat_template_kwargs", f"must not set {min(taken)}")
    try:
        template = tokenizer.get_chat_template(template, tools)
        if "tool" not in str(template) or (tools and not _USES_TOOLS.search(str(template))):
            messages, tools = _with_tools_as_text(messages, tools), None
        if as_parts:
            messages = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages]
        with _time_limit() if len(messages) > _UNTIMED_MESSAGES else nullcontext():
            text = tokenizer.apply_chat_template(
                messages,
                tools=tools,
                chat_template=template,
                add_generation_prompt=True,
                tokenize=False,
                **variables,
            )
        return str(text)
    except Exception as error:  # a template is a program, and can raise anything
        raise invalid_argument("chat.messages", f"were refused by the chat template: {error}") from error


@contextmanager
def _time_limit() -> Iterator[None]:
    """Limits the CPU time of rendering in this thread. Some templates are quadratic in the messages.

    Jinja has no time limit, but each attribute read is a function call, which a profile hook can interrupt.
    """
    deadline, calls = time.thread_time() + _RENDER_SECONDS, itertools.count()

    def check(*_: object) -> None:
        if next(calls) % 4096 == 0 and time.thread_time() > deadline:
            raise TimeoutError(f"it needs more than {_RENDER_SECONDS} s for them; send fewer")

    previous = sys.getprofile()
    sys.setprofile(check)
    try:
        yield
    finally:
        sys.setprofile(previous)


def _check_calls(chat: pb.Chat) -> None:
    """Runs before JSON parsing, which holds the GIL and takes about 100 bytes for each value."""
    if (count := sum(len(message.tool_calls) for message in chat.messages)) > _MAX_CALLS:
        raise invalid_argument("chat.messages", f"must hold at most {_MAX_CALLS:,} tool calls, got {count:,}")
    arguments = "".join(call.arguments for message in chat.messages for call in message.tool_calls)
    if (count := sum(map(arguments.count, ",[{"))) > _MAX_ARGUMENT_VALUES:
        limit = f"{_MAX_ARGUMENT_VALUES:,} commas and opening brackets in their tool calls' arguments"
        raise invalid_argument("chat.messages", f"must hold at most {limit}, got {count:,}")


def _tool(tool: pb.Tool) -> dict[str, Any]:
    function = {"name": tool.name, "description": tool.description, "parameters": parameters_of(tool)}
    return {"type": "function", "function": function}


def _message(message: pb.ChatMessage) -> Message:
    optional = {
        "name": message.name,
        "tool_call_id": message.tool_call_id,
        "reasoning": message.reasoning,
        "reasoning_content": message.reasoning,
        "tool_calls": [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": _parsed(call)}}
            for call in message.tool_calls
        ],
    }
    return {"role": message.role, "content": message.content} | {k: v for k, v in optional.items() if v}


def _parsed(call: pb.ToolCall) -> Any:
    """Templates expect an object. A client may send back broken arguments that some model once wrote."""
    try:
        arguments = json.loads(call.arguments or "{}")
        json.dumps(arguments, ensure_ascii=False).encode()  # the tokenizer fails on a lone surrogate
    except (ValueError, RecursionError):
        return call.arguments
    return call.arguments if _is_too_deep(arguments) else arguments


def _is_too_deep(value: Any) -> bool:
    """A template that indents JSON multiplies its size by its depth."""
    level, depth = [value], 0
    while level := [each for each in level if isinstance(each, dict | list)]:
        level = [member for each in level for member in (each.values() if isinstance(each, dict) else each)]
        depth += 1
    return depth > _MAX_ARGUMENT_DEPTH


def _with_tools_as_text(messages: list[Message], tools: list[dict[str, Any]] | None) -> list[Message]:
    """For a template without tool support: writes tools, calls and results into the messages' text."""
    plain = []
    results: dict[int, list[str]] = {}  # to append, by index in `plain`
    for message in messages:
        calls = (json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ()))
        content = message["content"] + "".join(f"{CALL}{call}{END_CALL}" for call in calls)
        if message["role"] != "tool":
            plain.append(message | {"content": content})
        elif plain and plain[-1]["role"] == "user":  # some templates insist that the roles alternate
            results.setdefault(len(plain) - 1, []).append(f"\n{RESULT}{content}{END_RESULT}")
        else:
            plain.append({"role": "user", "content": f"{RESULT}{content}{END_RESULT}"})
    for index, texts in results.items():
        plain[index]["content"] += "".join(texts)
    if tools:
        # In the first message, whatever its role: not every template takes a system message.
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        offer = f"You can call these functions, each given as JSON:\n{listed}\n\n{_HOW_TO_CALL}"
        plain[0]["content"] = f"{offer}\n\n{plain[0]['content']}"
    return plain
