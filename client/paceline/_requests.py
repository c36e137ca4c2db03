"""Builds protobuf requests from a caller's arguments. The server checks the ranges."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from google.protobuf.message import Message

from paceline._errors import invalid
from paceline._options import ChatOptions, Options, Prompt, TokenizeOptions
from paceline.v1 import generation_pb2 as pb

Generating = TypeVar("Generating", pb.GenerateRequest, pb.GenerateStreamRequest)

_SAME_IN_CHAT = (
    "parallel_tool_calls",
    "continue_final_message",
    "add_generation_prompt",
    "reasoning_effort",
    "thinking_token_budget",
    "stream_tool_calls",
)
_TOOL_CHOICES = {
    "auto": pb.TOOL_CHOICE_AUTO,
    "none": pb.TOOL_CHOICE_NONE,
    "required": pb.TOOL_CHOICE_REQUIRED,
}


def generate_request(kind: type[Generating], prompt: Prompt, options: Options) -> Generating:
    given = _given(options, Options.__annotations__)
    request = kind()
    _merge(request, "", **_pick(given, "model", "cache_salt", "add_special_tokens"), **_input(prompt, given))
    sampling = {name: given.get(name) for name in pb.SamplingOptions.DESCRIPTOR.fields_by_name}
    _merge(request.sampling, "sampling.", **sampling | {"stop": _texts(given.get("stop"))})
    speculation = given.get("speculation", {})
    if not isinstance(speculation, Mapping):
        speculation = {"enabled": speculation}
    speculation = {**speculation, "drafts": _texts(speculation.get("drafts"))}
    _merge(request.speculation, "speculation.", **speculation)
    _merge(request.prediction, "prediction.", content=given.get("prediction"))
    _merge(request.structured_output, "structured_output.", **_form(given))
    return request


def tokenize_request(prompt: Prompt, options: TokenizeOptions) -> pb.TokenizeRequest:
    given = _given(options, TokenizeOptions.__annotations__)
    request = pb.TokenizeRequest()
    _merge(request, "", **_pick(given, "model", "add_special_tokens"), **_input(prompt, given))
    return request


def detokenize_request(tokens: Sequence[int], model: str | None) -> pb.DetokenizeRequest:
    request = pb.DetokenizeRequest()
    _merge(request, "", model=model, token_ids=tokens)
    return request


def _pick(given: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return {name: given.get(name) for name in names}


def _given(options: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    for name in options:
        if name not in known:
            raise TypeError(f"unknown option {name!r}; the options are: {', '.join(sorted(known))}")
    return {name: value for name, value in options.items() if value is not None}


@contextmanager
def _encoding(field: str) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise invalid(field, f"lacks the key {error}") from error
    except (AttributeError, OverflowError, TypeError, ValueError) as error:
        raise invalid(field, f"cannot be encoded: {error}") from error


def _merge(message: Message, path: str, /, **fields: Any) -> None:
    """Sets the fields one at a time, because protobuf's errors do not name the field."""
    for name, value in fields.items():
        if value is not None:
            with _encoding(path + name):
                message.MergeFrom(type(message)(**{name: value}))


def _texts(value: Any) -> Any:
    """Protobuf would take a lone string for a list of its characters."""
    return [value] if isinstance(value, str) else value


def _json(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, allow_nan=False)


def _input(prompt: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    if isinstance(prompt, Mapping | bytes) or not isinstance(prompt, Collection):
        raise invalid("prompt", f"must be text, token ids or a list of messages, got {type(prompt).__name__}")
    if not isinstance(prompt, str):
        if any(isinstance(item, str) for item in prompt):
            raise invalid("prompt", "must not be a list of texts: make one call for each")
        if len(prompt) == 0 or any(isinstance(item, Mapping) for item in prompt):
            return {"chat": _chat(prompt, given)}
    for name in ChatOptions.__annotations__:
        if name in given:
            raise invalid(f"chat.{name}", "needs a list of messages as the prompt")
    return {"prompt": prompt} if isinstance(prompt, str) else {"tokens": {"ids": prompt}}


def _chat(messages: Collection[Mapping[str, Any]], given: Mapping[str, Any]) -> pb.Chat:
    chat = pb.Chat()
    for index, message in enumerate(messages):
        with _encoding(f"chat.messages[{index}]"):
            chat.messages.append(_message(message))
    for index, tool in enumerate(given.get("tools", ())):
        with _encoding(f"chat.tools[{index}]"):
            function = tool.get("function", tool)
            parameters = _json(function.get("parameters") or "")
            chat.tools.add(
                name=function["name"],
                description=function.get("description"),
                parameters=parameters,
                strict=function.get("strict"),
            )
    with _encoding("chat.tool_choice"):
        if isinstance(choice := given.get("tool_choice"), Mapping):
            chat.tool_choice, chat.tool_name = pb.TOOL_CHOICE_NAMED, choice.get("function", choice)["name"]
        elif choice in _TOOL_CHOICES:
            chat.tool_choice = _TOOL_CHOICES[choice]
        elif choice is not None:
            raise ValueError(f'{choice!r} is not auto, none, required or {{"function": {{"name": ...}}}}')
    with _encoding("chat.chat_template_kwargs"):
        chat.chat_template_kwargs = _json(given.get("chat_template_kwargs") or "")
    _merge(chat, "chat.", **_pick(given, *_SAME_IN_CHAT))
    return chat


def _message(message: Mapping[str, Any]) -> pb.ChatMessage:
    return pb.ChatMessage(
        role=message["role"],
        content=_content(message.get("content")),
        name=message.get("name") or "",
        tool_calls=[
            pb.ToolCall(
                id=call.get("id"),
                name=call["function"]["name"],
                arguments=_json(call["function"].get("arguments") or {}),
            )
            for call in message.get("tool_calls") or ()
        ],
        tool_call_id=message.get("tool_call_id") or "",
        reasoning=message.get("reasoning") or message.get("reasoning_content") or "",
    )


def _content(content: Any) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, Sequence) or not all(
        isinstance(part, Mapping) and part.get("type") == "text" for part in content
    ):
        raise ValueError('content must be text, or a list of parts of the type "text"')
    return "\n".join(part["text"] for part in content)


def _form(given: Mapping[str, Any]) -> dict[str, Any]:
    names = ("json_object", "json_schema", "regex", "choice", "grammar")
    form = {name: given[name] for name in names if given.get(name, False) is not False}
    if len(form) > 1:
        raise invalid("structured_output", f"takes one form, got {' and '.join(form)}")
    if "json_schema" in form:
        with _encoding("structured_output.json_schema"):
            return {"json_schema": _json(form["json_schema"])}
    return {"choice": {"texts": _texts(form["choice"])}} if "choice" in form else form
