"""From a conversation to the text of a prompt."""

import inspect
import itertools
import json
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any

from paceline.v1 import generation_pb2 as pb
from paceline_services.errors import invalid_argument
from paceline_services.protocol.thinking import THINKING_SWITCHES
from paceline_verifier.dialects.dialect import Dialect
from paceline_verifier.inputs.chat.probing import Message, TemplateTraits, probe
from paceline_verifier.inputs.chat.template import Literals
from paceline_verifier.inputs.chat.tool_history import fitted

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
    starts_answer: bool = True  # the prompt ends with the header of the assistant's next message
    continues: bool = False  # the last message is left open


def offered_tools(chat: pb.Chat) -> Sequence[pb.Tool]:
    return () if chat.tool_choice == pb.TOOL_CHOICE_NONE else chat.tools


def allows_parallel_calls(chat: pb.Chat) -> bool:
    return chat.parallel_tool_calls or not chat.HasField("parallel_tool_calls")


def parameters_of(tool: pb.Tool) -> dict[str, Any]:
    schema: dict[str, Any] = json.loads(tool.parameters or "{}")
    return schema or {"type": "object", "properties": {}, "additionalProperties": False}


def read_chat(chat: pb.Chat, default_variables: Mapping[str, Any]) -> Conversation:
    """Raises RequestError."""
    _check_calls(chat)
    variables, budget = _own_variables(chat), thinking_budget(chat)
    # Templates have two names for the switch. A request that says how much to think also says whether to.
    says = "reasoning_effort" in variables or budget is not None
    thinks = variables.get("enable_thinking", variables.get("thinking", budget != 0))
    switches = dict.fromkeys(THINKING_SWITCHES, thinks) if says else {}
    starts_answer = chat.add_generation_prompt or not chat.HasField("add_generation_prompt")
    return Conversation(
        [_message(message) for message in chat.messages],
        [_tool(tool) for tool in offered_tools(chat)],
        {**default_variables, **switches, **variables},
        starts_answer and not chat.continue_final_message,
        chat.continue_final_message,
    )


def _own_variables(chat: pb.Chat) -> dict[str, Any]:
    effort = {"reasoning_effort": chat.reasoning_effort} if chat.reasoning_effort else {}
    return {**effort, **json.loads(chat.chat_template_kwargs or "{}")}


def thinking_budget(chat: pb.Chat) -> int | None:
    """The most tokens of reasoning, if there is a limit."""
    if _own_variables(chat).get("reasoning_effort") == "none":
        return 0
    return chat.thinking_token_budget if chat.HasField("thinking_token_budget") else None


class Renderer:
    """Renders conversations with a model's chat template."""

    def __init__(self, tokenizer: Any, template: str | None) -> None:
        """`template` replaces the tokenizer's own."""
        self._tokenizer, self._template = tokenizer, template
        # These names include `chat_template`, which a client must never set.
        self.reserved = {"messages", *inspect.signature(tokenizer.apply_chat_template).parameters}
        self._traits = cache(self._probe)  # a model may have a second template, for chats with tools

    def shown_dialect(self) -> Dialect | None:
        try:
            return self._traits(self._tokenizer.get_chat_template(self._template, [{}])).dialect
        except ValueError:  # there is no template
            return None

    def render(self, conversation: Conversation, dialect: Dialect) -> str:
        """Raises RequestError."""
        if taken := conversation.variables.keys() & self.reserved:
            raise invalid_argument("chat.chat_template_kwargs", f"must not set {min(taken)}")
        try:
            template = self._tokenizer.get_chat_template(self._template, conversation.tools or None)
            traits = self._traits(template)
            messages = fitted(conversation.messages, conversation.tools, traits, dialect)
            variables = dict(conversation.variables)
            if variables.get("reasoning_effort") == "none" and not traits.knows_no_effort:
                del variables["reasoning_effort"]  # it would be printed, or refused
            with _time_limit() if len(messages) > _UNTIMED_MESSAGES else nullcontext():
                return self._apply(
                    template,
                    messages,
                    (traits.lists_tools and conversation.tools) or None,
                    add_generation_prompt=conversation.starts_answer,
                    continue_final_message=conversation.continues,
                    **variables,
                )
        except Exception as error:  # a template is a program, and can raise anything
            raise invalid_argument("chat.messages", f"were refused by the chat template: {error}") from error

    def _apply(self, template: str, messages: list[Message], tools: object, /, **options: Any) -> str:
        apply = self._tokenizer.apply_chat_template
        return str(apply(messages, tools=tools, chat_template=template, tokenize=False, **options))

    def _probe(self, template: str) -> TemplateTraits:
        def render(messages: list[Message], tools: object) -> str:
            try:
                return self._apply(template, messages, tools, add_generation_prompt=True)
            except Exception:
                return ""

        return probe(render, Literals.of([template]).all)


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
    fields = {"role": message.role, "content": message.content} | {k: v for k, v in optional.items() if v}
    if message.reasoning:
        # gpt-oss's name for it. That template refuses both reasoning and content beside a call, and
        # transformers fills the key in if it is missing.
        fields["thinking"] = "" if message.content and message.tool_calls else message.reasoning
    return fields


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
