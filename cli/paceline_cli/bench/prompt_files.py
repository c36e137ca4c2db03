"""Reads the prompt files that people have: JSON lists, JSON Lines, ShareGPT and plain text."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from paceline_cli.bench.prompts import Messages, Prompt
from paceline_cli.failures import Failure
from paceline_services.files import decode_text

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
# Read as plain text, these would give their headers and markup as prompts.
_OTHER_SUFFIXES = (".csv", ".tsv", ".yaml", ".yml", ".parquet", ".xlsx", ".gz", ".zip")
_FORMS = "a JSON list, JSON Lines, ShareGPT, or plain text with one prompt a line"
# Narrow enough that text such as "[INST] ..." or "{name} ..." is not taken for JSON.
_JSON_START = re.compile(r'\s*(\{\s*"|\[\s*["{\[\]])')
# Files that were joined with `cat` have byte-order marks in the middle.
_SPACE = re.compile(r"[\s\ufeff]*")
_SHAREGPT_ROLES = {"human": "user", "user": "user", "system": "system"}


class _BadLine(Exception):
    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {cause}")


def read_prompts(path: Path) -> list[Prompt]:
    """At least one prompt; or a Failure that gives the line and the cause."""
    try:
        prompts = _read(path)
    except OSError as error:
        raise Failure(f"{path}: {error.strerror}") from error
    except _BadLine as error:
        raise Failure(f"{path}, {error}") from error
    if not prompts:
        raise Failure(f"{path} holds no prompts. It must be {_FORMS}.")
    return prompts


def _read(path: Path) -> list[Prompt]:
    if path.suffix.lower() in _OTHER_SUFFIXES:
        raise Failure(f"{path}: {path.suffix} files are not read. Give {_FORMS}.")
    text = _decode(path.read_bytes())
    if path.suffix.lower() not in _JSON_SUFFIXES and not _JSON_START.match(text):
        lines = (line.lstrip("\ufeff").strip() for line in text.split("\n"))
        return [Prompt(content=line, line=number) for number, line in enumerate(lines, 1) if line]
    prompts, skipped = [], []
    for line, record in _Records(text):
        try:
            if content := _content(record):
                prompts.append(Prompt(content=content, category=_category(record), line=line))
                json.dumps([content, prompts[-1].category], ensure_ascii=False).encode()
            else:
                skipped.append(line)
        except UnicodeEncodeError as error:
            raise _BadLine(line, "a \\u escape in it is only half of a character") from error
        except ValueError as error:
            raise _BadLine(line, str(error)) from error
    if skipped:
        count = f"{len(skipped)} of {len(skipped) + len(prompts)}"
        click.echo(f"Skipped {count} conversations with no human turn, from line {skipped[0]}.", err=True)
    return prompts


def _decode(data: bytes) -> str:
    try:
        text = decode_text(data)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, errors="replace").count("\n") + 1
        raise _BadLine(line, f"not valid {error.encoding.upper()}. Save the file as UTF-8.") from error
    if (place := text.find("\0")) >= 0:
        raise _BadLine(text.count("\n", 0, place) + 1, "not text. Save the file as UTF-8.")
    return text


class _Records:
    """The items of a JSON list, or values one after another, each with the line on which it starts."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._decoder = json.JSONDecoder()
        self._place = 0
        self._line = 1

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        if not self._take("["):
            while self._peek():
                yield self._line, self._value()
            return
        while not self._take("]"):
            if not self._peek():
                raise _BadLine(self._line, "the file ends before the list's closing ]")
            yield self._line, self._value()
            if not self._take(",") and self._peek() not in ("]", ""):
                raise _BadLine(self._line, "not valid JSON: a comma is missing, or a quote is not escaped")
        if self._peek():
            raise _BadLine(self._line, "more follows the list. In JSON Lines, make each line an object.")

    def _move(self, place: int) -> None:
        self._line += self._text.count("\n", self._place, place)
        self._place = place

    def _peek(self) -> str:
        if space := _SPACE.match(self._text, self._place):
            self._move(space.end())
        return self._text[self._place : self._place + 1]

    def _take(self, mark: str) -> bool:
        if found := self._peek() == mark:
            self._place += 1
        return found

    def _value(self) -> Any:
        try:
            value, end = self._decoder.raw_decode(self._text, self._place)
        except json.JSONDecodeError as error:
            where = f"line {error.lineno}, " if error.lineno != self._line else ""
            cause = f"{error.msg.removesuffix(' at')} at {where}column {error.colno}"
            found = self._text[error.pos : error.pos + 20].partition("\n")[0]
            cause += f", found {found!r}" if found else ""
            raise _BadLine(self._line, f"not valid JSON: {cause}") from error
        except (ValueError, RecursionError) as error:
            raise _BadLine(self._line, f"cannot be read as JSON: {error}") from error
        self._move(end)
        return value


def _content(record: Any) -> str | Messages:
    """Empty only for a ShareGPT conversation that has no prompt, as some in the public dumps do not."""
    match record:
        case {"messages": messages} if messages is not None:
            return _messages(messages, "messages")
        case {"turns": turns} if turns is not None:
            if not isinstance(turns, list) or not turns:
                raise ValueError(f'"turns" must be a list of texts, not {_shown(turns)}')
            return _text(turns[0], "the first turn")
        case {"prompt": [{}, *_] as messages}:
            return _messages(messages, "prompt")
        case {"prompt": prompt}:
            return _text(prompt, '"prompt"')
        case {"conversations": turns} | {"conversation": turns}:
            return _first_exchange(turns)
        case dict():
            raise ValueError(
                'an object needs "prompt", "turns", "messages" or "conversations"; '
                f"this one has {_shown(list(record))}"
            )
    return _text(record, "a prompt")


def _text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{name} must be text, not {_shown(value)}")
    if not value.strip():
        raise ValueError(f"{name} is empty")
    return value


def _messages(messages: Any, key: str) -> Messages:
    """Drops trailing assistant messages, which training data sets have."""
    if not isinstance(messages, list):
        raise ValueError(f'"{key}" must be a list of messages, not {_shown(messages)}')
    for number, message in enumerate(messages, 1):
        match message:
            case {"role": str(), "content": str() | list()} | {"role": str(), "tool_calls": list()}:
                pass
            case _:
                raise ValueError(f'message {number} needs a "role" and a "content", but is {_shown(message)}')
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not any(message["role"] == "user" for message in messages):
        raise ValueError(f'"{key}" has no message with the role "user"')
    return messages


def _first_exchange(turns: Any) -> str | Messages:
    """The first human turn of a ShareGPT conversation, after any system message."""
    if not isinstance(turns, list):
        raise ValueError(f"a conversation must be a list of turns, not {_shown(turns)}")
    system: Messages = []
    for number, turn in enumerate(turns, 1):
        match turn:
            case {"from": str(speaker), "value": str(text)} | {"role": str(speaker), "content": str(text)}:
                role = _SHAREGPT_ROLES.get(speaker.strip().lower())
            case _:
                raise ValueError(f'turn {number} needs "from" and "value" as text, but is {_shown(turn)}')
        if role == "system":
            system = [{"role": role, "content": text}]
        elif role == "user" and text.strip():
            return [*system, {"role": role, "content": text}] if system else text
    return ""


def _category(record: Any) -> str:
    category = record.get("category") if isinstance(record, dict) else None
    if isinstance(category, list | dict):
        raise ValueError(f'"category" must be a name, not {_shown(category)}')
    return "" if category is None else " ".join(str(category).split())


def _shown(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) <= 80 else f"{text[:77]}..."
