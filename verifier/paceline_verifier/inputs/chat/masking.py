"""Tells the control tokens that a template wrote from those that a client typed.

A template can cut and join a client's strings, so a search of each string would miss tokens. Instead the
chat is rendered again, with a stand-in for each character of the client's that could start or end a control
token. The control tokens that are still there are the template's.
"""

import json
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from paceline_services.errors import invalid_argument
from paceline_verifier.inputs.chat.control_tokens import ControlTokens
from paceline_verifier.inputs.chat.conversation import Conversation
from paceline_verifier.inputs.chat.probing import Message

# A template may build these roles' tokens from their names, as in "<|" + role + "|>".
_ROLES = {"system", "developer", "user", "assistant", "model", "tool", "function", "ipython", "observation"}
_TAG = re.compile(r"<[^<>]+>|\[[^\[\]]+\]")
# Rare ideographs. They have no case and are printable, so filters such as `lower` and `string` keep them.
_STAND_INS = range(0x20000, 0x2A6D7)
_ESCAPED_STAND_IN = re.compile(r"\\ud8[4-6][0-9a-f]\\ud[c-f][0-9a-f]{2}")  # by tojson(ensure_ascii=true)


@dataclass(frozen=True)
class Rendered:
    text: str
    masked: str  # as long as `text`, with a stand-in in each control token that the client typed


def mask_typed_tokens(
    conversation: Conversation, text: str, render: Callable[[Conversation], str], controls: ControlTokens
) -> Rendered:
    """`text` is `render(conversation)`. It is kept, unless a typed token changed the template's output."""
    found = controls.find(text)
    mask = _Mask(controls, text, found)
    # A template may look for a tag in a message. One that is part of no control token does no harm.
    tags = {each for each in controls.literals.searched if _TAG.fullmatch(each)}
    harmless = {tag for tag in tags if not any(tag in token for token in controls.all)}
    hidden = mask.conversation(conversation, harmless)
    if hidden == conversation or (own := controls.find(masked := render(hidden))) == found:
        return Rendered(text, masked=text)
    rendered = mask.unmask(masked)
    if len(masked := rendered.masked) == len(text) and rendered.text.lower() == text.lower():
        return Rendered(text, masked)  # a filter may have changed the case of a masked letter
    if tags != harmless:
        # Unmask the tokens that the template searches for, if it uses them only to strip text.
        masked = render(mask.conversation(conversation, tags))
        if controls.find(masked) == own:
            return mask.unmask(masked)
    return rendered


class _Mask:
    """Swaps a client's characters for stand-ins, which are characters that the chat does not contain."""

    def __init__(self, controls: ControlTokens, text: str, found: list[str]) -> None:
        self._controls = controls
        self._text = text
        self._edges = sorted({edge for token in controls.all for edge in (token[0], token[-1])})
        self._found = "\0".join(set(found)).casefold()
        self._stand_ins: dict[str, str] = {}
        self._candidates = map(chr, _STAND_INS)

    def conversation(self, conversation: Conversation, kept: Collection[str]) -> Conversation:
        """`kept` are tags to leave as they are in the messages' texts."""
        return replace(
            conversation,
            messages=[self._message(message, kept) for message in conversation.messages],
            tools=[self._function(tool) for tool in conversation.tools],
            variables={name: self._json(value) for name, value in conversation.variables.items()},
        )

    def unmask(self, masked: str) -> Rendered:
        for character, stand_in in self._stand_ins.items():
            masked = masked.replace(_escaped(stand_in), _escaped(character).replace(character, stand_in))
        text = masked
        for character, stand_in in self._stand_ins.items():
            text = text.replace(stand_in, character)
        return Rendered(text, masked)

    def _message(self, message: Message, kept: Collection[str]) -> Message:
        role, masked = message["role"], Message()
        kept = [*kept, *self._controls.allowed_to(role)]
        for key, value in message.items():
            if key == "tool_calls":
                masked[key] = [self._function(call) | {"id": self._string(call["id"])} for call in value]
            elif key == "role" and (role.casefold() in _ROLES or role in self._controls.literals.searched):
                masked[key] = self._without_edges(role)
            else:
                masked[key] = self._string(value, () if key in ("role", "name", "tool_call_id") else kept)
        return masked

    def _function(self, holder: dict[str, Any]) -> dict[str, Any]:
        """Masks the `function` of a tool or a tool call."""
        return holder | {"function": {key: self._json(value) for key, value in holder["function"].items()}}

    def _json(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._json(key): self._json(member) for key, member in value.items()}
        if isinstance(value, list):
            return [self._json(member) for member in value]
        if not isinstance(value, str):
            return value
        # The template must still find the keys and the settings that it knows.
        return self._without_edges(value) if value in self._controls.literals.all else self._string(value)

    def _string(self, text: str, kept: Collection[str] = ()) -> str:
        masked = self._without_edges(text)
        if masked != text:
            for tag in kept:
                if tag in text:
                    masked = masked.replace(self._without_edges(tag), tag)
        elif (word := text.strip()) and len(word) < len(self._found) and word.casefold() in self._found:
            # This may be the middle of a token whose edges the template adds: "<" + key + ">".
            masked = text.replace(word[0], self._stand_in(word[0]), 1)
        return masked

    def _without_edges(self, text: str) -> str:
        for edge in self._edges:
            if edge in text:
                text = text.replace(edge, self._stand_in(edge))
        return text

    def _stand_in(self, character: str) -> str:
        if character not in self._stand_ins:
            free = (each for each in self._candidates if not self._taken & {each, _escaped(each)})
            if (stand_in := next(free, None)) is None:
                problem = "must not hold nearly every character of Unicode's CJK Extension B"
                raise invalid_argument("chat.messages", problem)
            self._stand_ins[character] = stand_in
        return self._stand_ins[character]

    @cached_property
    def _taken(self) -> set[str]:
        return {*self._text, *_ESCAPED_STAND_IN.findall(self._text)}


def _escaped(character: str) -> str:
    return json.dumps(character)[1:-1]
