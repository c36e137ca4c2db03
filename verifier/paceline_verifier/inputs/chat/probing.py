"""Learns what a chat template does with roles and tools, by rendering made-up conversations."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any, Literal

from paceline_verifier.dialects.dialect import Dialect
from paceline_verifier.dialects.registry import DIALECTS

Message = dict[str, Any]
# From messages and tools to the prompt, or to "" if the template refuses them.
Render = Callable[[list[Message], list[dict[str, Any]] | None], str]

_TEXT, _DESCRIPTION, _VALUE, _OTHER_VALUE = (
    "is this text shown",
    "a probe's purpose",
    "first value",
    "other value",
)
_NAME, _KEY = "probe", "a"
_PARAMETERS = {
    "type": "object",
    "properties": {_KEY: {"type": "string", "description": "x"}},
    "required": [_KEY],
}
_TOOLS = [
    {"type": "function", "function": {"name": _NAME, "description": _DESCRIPTION, "parameters": _PARAMETERS}}
]


@dataclass(frozen=True, kw_only=True)
class TemplateTraits:
    needs_parts: bool = False  # it drops a message's text unless that is a list of parts
    system_messages: Literal["none", "first", "all"] = "all"  # those that it shows
    alternates: bool = False  # it refuses two user messages in a row
    lists_tools: bool = False
    shows_calls: bool = False
    shows_results: bool = False  # it knows the role "tool"
    takes_text: bool = False  # it can show arguments that are a string
    arguments_as_text: bool = False  # it wants JSON text, and not an object
    short_ids: bool = False  # it wants a call's id to be nine letters or digits
    one_call: bool = False  # it refuses or drops a message's second call
    knows_no_effort: bool = False  # "none" is one of its values of reasoning_effort
    dialect: Dialect | None = None  # in which it shows calls, or asks for them


def with_text_as_parts(messages: list[Message]) -> list[Message]:
    return [each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages]


def probe(render: Render, literals: Collection[str]) -> TemplateTraits:
    """`literals` are the strings and the names of attributes in the template."""
    question = [{"role": "user", "content": _TEXT}]
    needs_parts = _TEXT not in render(question, None) and _TEXT in render(with_text_as_parts(question), None)

    def rendered(messages: list[Message], tools: list[dict[str, Any]] | None) -> str:
        return render(with_text_as_parts(messages) if needs_parts else messages, tools)

    def shown(*values: str, as_text: bool = False, prefix: str = "abcdefgh", calls: bool = True) -> str:
        """A question, a call with each value, and their results."""
        made = [
            {
                "id": f"{prefix}{index}",
                "type": "function",
                "function": {"name": _NAME, "arguments": f'{{"{_KEY}": "{x}"}}' if as_text else {_KEY: x}},
            }
            for index, x in enumerate(values)
        ]
        messages: list[Message] = [
            {"role": "user", "content": "question"},
            {"role": "assistant", "content": ""} | ({"tool_calls": made} if calls else {}),
            *({"role": "tool", "content": "result", "tool_call_id": each["id"]} for each in made),
        ]
        return rendered(messages, _TOOLS)

    as_object, as_text = shown(_VALUE), shown(_VALUE, as_text=True)
    # A template that prints the object as it is would show it in Python's syntax.
    wants_text = _VALUE in as_text and (_VALUE not in as_object or repr({_KEY: _VALUE}) in as_object)
    with_call = as_text if wants_text else as_object
    offer = rendered(question, _TOOLS)
    traits = replace(
        _probe_roles(rendered),
        needs_parts=needs_parts,
        knows_no_effort="none" in literals,
        lists_tools=_DESCRIPTION in offer + with_call,
    )
    if not (with_call or offer) and "tool_calls" in literals:  # it refuses every probe, so change little
        return TemplateTraits(shows_calls=True, shows_results=True, takes_text=True)
    if not with_call or with_call == shown(_VALUE, calls=False):
        knows_role = bool(with_call) and "result" in with_call and (traits.lists_tools or "tool" in literals)
        return replace(traits, shows_results=knows_role, dialect=dialect_named_in(offer))
    return replace(
        traits,
        shows_calls=True,
        shows_results=True,
        takes_text=_VALUE in as_text,
        arguments_as_text=wants_text,
        short_ids=not shown(_VALUE, as_text=wants_text, prefix="call_with_a_long_id"),
        one_call=_VALUE in with_call and _OTHER_VALUE not in shown(_VALUE, _OTHER_VALUE, as_text=wants_text),
        dialect=_dialect_of_call(with_call) or dialect_named_in(offer),
    )


def _probe_roles(render: Render) -> TemplateTraits:
    def count(*roles: str) -> int:
        """How many of these messages it shows."""
        texts = [f"{_TEXT} {index}" for index in range(len(roles))]
        prompt = render([{"role": x, "content": y} for x, y in zip(roles, texts, strict=True)], None)
        return sum(each in prompt for each in texts)

    if count("user", "assistant", "user") < 3:  # it is no ordinary template, so change nothing
        return TemplateTraits()
    traits = TemplateTraits(alternates=count("user", "user") < 2)
    if count("system", "system", "user", "system") == 4:
        return traits
    return replace(traits, system_messages="first" if count("system", "user") == 2 else "none")


def dialect_named_in(text: str) -> Dialect | None:
    """By its opener. Of several that share one, JSON calls win unless the text has a longer head too."""
    named = [each for each in DIALECTS if each.names and each.opener and each.opener in text]
    heads = {each.call.head for each in named if each.call.head in f"{text}{{"}
    return max(named, key=lambda each: len(each.call.head) * (each.call.head in heads), default=None)


def _dialect_of_call(rendered: str) -> Dialect | None:
    def start(dialect: Dialect) -> str:
        return dialect.signature or "".join(dialect.written([(_NAME, {_KEY: _VALUE})]).partition(_VALUE)[:2])

    for same in (str, lambda text: "".join(text.split())):  # spaces tell only GLM's versions apart
        if found := [each for each in DIALECTS if same(start(each)) in same(rendered)]:
            return max(found, key=lambda each: len(start(each)))
    return None
