"""From a conversation to the text of a prompt."""

import inspect
import json
import re
from collections.abc import Sequence
from typing import Any

from paceline.v1 import generation_pb2 as pb
from paceline_services.errors import invalid_argument
from paceline_verifier.markup import CALL, END_CALL

Message = dict[str, Any]

_HOW_TO_CALL = (
    f'To call one, reply with {CALL}{{"name": "its name", "arguments": {{"argument": "value"}}}}{END_CALL}. '
    "Its result will come in the next message. If none of them helps, answer in plain text."
)
# The variable, not a message's key. Some templates render past calls and still never list the tools.
_USES_TOOLS = re.compile(r"""(?<![\w.'"])tools\b""")


def offered_tools(chat: pb.Chat) -> Sequence[pb.Tool]:
    return () if chat.tool_choice == pb.TOOL_CHOICE_NONE else chat.tools


def allows_parallel_calls(chat: pb.Chat) -> bool:
    return chat.parallel_tool_calls or not chat.HasField("parallel_tool_calls")


def parameters_of(tool: pb.Tool) -> dict[str, Any]:
    schema: dict[str, Any] = json.loads(tool.parameters or "{}")
    return schema or {"type": "object", "properties": {}, "additionalProperties": False}


def render(tokenizer: Any, template: str | None, chat: pb.Chat) -> str:
    """`template` replaces the tokenizer's own. Raises RequestError."""
    variables = json.loads(chat.chat_template_kwargs or "{}")
    # One of these is the template itself, which a client must never set.
    if taken := variables.keys() & {"messages", *inspect.signature(tokenizer.apply_chat_template).parameters}:
        raise invalid_argument("chat.chat_template_kwargs", f"must not set {min(taken)}")
    tools = [_tool(tool) for tool in offered_tools(chat)] or None
    messages = [_message(message) for message in chat.messages]
    try:
        template = tokenizer.get_chat_template(template, tools)
        if "tool" not in str(template) or (tools and not _USES_TOOLS.search(str(template))):
            messages, tools = _spelled_out(messages, tools), None
        return str(
            tokenizer.apply_chat_template(
                messages,
                tools=tools,
                chat_template=template,
                add_generation_prompt=True,
                tokenize=False,
                **variables,
            )
        )
    except Exception as error:  # a template is a program, and can raise anything
        raise invalid_argument("chat.messages", f"were refused by the chat template: {error}") from error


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
        json.dumps(arguments, ensure_ascii=False).encode()  # the tokenizer fails on half a character
    except (ValueError, RecursionError):
        return call.arguments
    return arguments


def _spelled_out(messages: list[Message], tools: list[dict[str, Any]] | None) -> list[Message]:
    """For a template that knows no tools: the tools, the calls and their results as ordinary text."""
    plain = []
    for message in messages:
        calls = (json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ()))
        content = message["content"] + "".join(f"{CALL}{call}{END_CALL}" for call in calls)
        if message["role"] != "tool":
            plain.append(message | {"content": content})
        elif plain and plain[-1]["role"] == "user":  # some templates insist that the roles alternate
            plain[-1]["content"] += f"\n<tool_response>{content}</tool_response>"
        else:
            plain.append({"role": "user", "content": f"<tool_response>{content}</tool_response>"})
    if tools:
        # In the first message, whatever its role: not every template takes a system message.
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        offer = f"You can call these functions, each given as JSON:\n{listed}\n\n{_HOW_TO_CALL}"
        plain[0]["content"] = f"{offer}\n\n{plain[0]['content']}"
    return plain
