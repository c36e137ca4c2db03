"""Rewrites a conversation's tools, calls and results into what its chat template can show."""

import hashlib
import re
from typing import Any

from paceline_verifier.dialects.calls import to_json
from paceline_verifier.dialects.dialect import Dialect
from paceline_verifier.dialects.families.hermes import END_RESULT, RESULT
from paceline_verifier.inputs.chat.probing import Message, TemplateTraits, with_text_as_parts
from paceline_verifier.inputs.chat.roles import with_alternating_roles, with_one_system_message

_SHORT_ID = re.compile("[A-Za-z0-9]{9}")


def fitted(
    messages: list[Message], tools: list[dict[str, Any]], traits: TemplateTraits, dialect: Dialect
) -> list[Message]:
    """What the template would leave out is written into the messages' text. Changes none of them in place."""
    if traits.system_messages != "all":
        messages = with_one_system_message(messages, as_user=traits.system_messages == "none")
    if traits.one_call:
        messages = _with_one_call_each(messages)
    messages = [_with_calls_shown(each, traits, dialect) for each in messages]
    if not traits.shows_results:
        messages = _with_results_as_text(messages)
    if traits.alternates:
        messages = with_alternating_roles(messages)
    if tools and not traits.lists_tools:
        # In the first message, whatever its role: not every template takes a system message.
        first = messages[0]
        messages[0] = first | {"content": f"{_offer(tools, dialect)}\n\n{first['content']}"}
    return with_text_as_parts(messages) if traits.needs_parts else messages


def _offer(tools: list[dict[str, Any]], dialect: Dialect) -> str:
    listed = "\n".join(to_json(tool["function"]) for tool in tools)
    return (
        f"You can call these functions, each given as JSON:\n{listed}\n\n"
        f"To call one, reply with {dialect.written([('its name', {'argument': 'value'})])}. "
        "Its result will come in the next message. If none of them helps, answer in plain text."
    )


def _with_calls_shown(message: Message, traits: TemplateTraits, dialect: Dialect) -> Message:
    if traits.short_ids and message["role"] == "tool":
        message = message | {"tool_call_id": _short(message.get("tool_call_id", ""))}
    if not (calls := message.get("tool_calls")):
        return message
    if traits.shows_calls:
        return message | {"tool_calls": [_fitted_call(each, traits) for each in calls]}
    written = dialect.written([(each["function"]["name"], _as_object(each)) for each in calls])
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": message["content"] + written}


def _fitted_call(call: dict[str, Any], traits: TemplateTraits) -> dict[str, Any]:
    arguments = call["function"]["arguments"]
    if not traits.takes_text:
        arguments = _as_object(call)
    elif traits.arguments_as_text and not isinstance(arguments, str):
        arguments = to_json(arguments)
    return call | {
        "id": _short(call["id"]) if traits.short_ids else call["id"],
        "function": call["function"] | {"arguments": arguments},
    }


def _as_object(call: dict[str, Any]) -> dict[str, Any]:
    """A client may send back a call that broke off."""
    arguments = call["function"]["arguments"]
    return arguments if isinstance(arguments, dict) else {"arguments": arguments}


def _short(name: str) -> str:
    return name if _SHORT_ID.fullmatch(name) else hashlib.sha256(name.encode()).hexdigest()[:9]


def _with_one_call_each(messages: list[Message]) -> list[Message]:
    """A message with several calls becomes a turn for each, followed by that call's result."""
    split: list[Message] = []
    at = 0
    while at < len(messages):
        message, at = messages[at], at + 1
        if len(calls := message.get("tool_calls", ())) < 2:
            split.append(message)
            continue
        places = {call["id"]: place for place, call in enumerate(calls) if call["id"]}
        turns = [[{"role": message["role"], "content": "", "tool_calls": [call]}] for call in calls]
        turns[0] = [message | {"tool_calls": calls[:1]}]
        first_result = at
        while at < len(messages) and messages[at]["role"] == "tool":
            in_order = min(at - first_result, len(calls) - 1)
            turns[places.get(messages[at].get("tool_call_id"), in_order)].append(messages[at])
            at += 1
        split += [each for turn in turns for each in turn]
    return split


def _with_results_as_text(messages: list[Message]) -> list[Message]:
    plain: list[Message] = []
    results: dict[int, list[str]] = {}  # to append, by index in `plain`
    for message in messages:
        if message["role"] != "tool":
            plain.append(message)
        elif plain and plain[-1]["role"] == "user":  # some templates insist that the roles alternate
            results.setdefault(len(plain) - 1, []).append(f"\n{RESULT}{message['content']}{END_RESULT}")
        else:
            plain.append({"role": "user", "content": f"{RESULT}{message['content']}{END_RESULT}"})
    for index, texts in results.items():
        plain[index] = plain[index] | {"content": plain[index]["content"] + "".join(texts)}
    return plain
