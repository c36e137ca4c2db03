"""Rewrites an order of roles that a chat template would refuse, or would show only in part."""

from itertools import takewhile

from paceline_verifier.inputs.chat.probing import Message

_JOINED = {("user", "user"), ("tool", "user"), ("assistant", "assistant")}


def with_one_system_message(messages: list[Message], *, as_user: bool) -> list[Message]:
    """Those at the start are joined. Later ones become the user's, which leaves the prompt's start cached."""
    leading = list(takewhile(lambda each: each["role"] == "system", messages))
    first = [_joined(leading) | {"role": "user" if as_user else "system"}] if leading else []
    rest = messages[len(leading) :]
    return first + [each | {"role": "user"} if each["role"] == "system" else each for each in rest]


def with_alternating_roles(messages: list[Message]) -> list[Message]:
    """Such templates count neither calls nor results, so a user's text after a result must join it."""
    runs: list[list[Message]] = []
    for message in messages:
        if runs and (_speaker(runs[-1][0]), _speaker(message)) in _JOINED:
            runs[-1].append(message)
        else:
            runs.append([message])
    return list(map(_joined, runs))


def _speaker(message: Message) -> str:
    return "" if message.get("tool_calls") else str(message["role"])


def _joined(messages: list[Message]) -> Message:
    return messages[0] | {"content": "\n\n".join(each["content"] for each in messages)}
