"""A batch's input and output, in OpenAI's JSON Lines format."""

import fcntl
import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from pydantic_core import from_json

from paceline_cli.failures import Failure
from paceline_services.files import decode_text

ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages")


@dataclass(frozen=True)
class Line:
    id: str  # a hash of the request, by which a later run knows its answer
    custom_id: str | None
    url: str = ""
    body: str = ""
    problem: str = ""  # why it cannot be sent

    def record(self, response: dict[str, Any] | None, error: dict[str, Any] | None) -> dict[str, Any]:
        return {"id": self.id, "custom_id": self.custom_id, "response": response, "error": error}


def read_batch(path: Path) -> list[Line]:
    try:
        texts = decode_text(path.read_bytes(), errors="surrogateescape").split("\n")
    except (OSError, ValueError) as error:
        raise Failure(f"cannot read {path}: {getattr(error, 'strerror', error)}") from error
    taken: dict[str, int] = {}
    return [_line(text, number, taken) for number, text in enumerate(texts, 1) if text.strip()]


def _line(text: str, number: int, taken: dict[str, int]) -> Line:
    """`taken` has the line of each custom_id so far."""
    name = None
    try:
        try:
            fields = from_json(text.encode(), allow_inf_nan=False)
        except UnicodeError:
            raise ValueError("it is not UTF-8") from None
        except ValueError as error:
            raise ValueError(f"it is not JSON: {str(error).replace(' line 1', '')}") from None
        if not isinstance(fields, dict) or not isinstance(fields.get("custom_id"), str):
            raise ValueError("it must be an object whose custom_id is a string")
        name, url, body = fields["custom_id"], fields.get("url"), fields.get("body")
        if taken.setdefault(name, number) != number:
            raise ValueError(f"line {taken[name]} has the same custom_id")
        if fields.get("method", "POST") != "POST" or url not in ROUTES:
            raise ValueError(f"its method must be POST, and its url one of {', '.join(ROUTES)}")
        if not isinstance(body, dict) or body.get("stream"):
            raise ValueError("its body must be an object, without stream")
        digest = hashlib.sha256(json.dumps([name, url, body], sort_keys=True).encode()).hexdigest()
        return Line(f"batch_req_{digest[:24]}", name, url, json.dumps(body))
    except ValueError as error:
        return Line(f"batch_req_line_{number}", name, problem=f"line {number}: {error}")


class Output:
    """Each record is on the disk before the next one is written."""

    def __init__(self, file: TextIO, answered: dict[str, str], *, durable: bool) -> None:
        self._file, self._durable = file, durable
        self.answered = answered  # by an earlier run: the id for each custom_id

    def write(self, record: dict[str, Any]) -> None:
        self._file.write(json.dumps(record) + "\n")
        self._file.flush()
        if self._durable:
            os.fsync(self._file.fileno())


@contextmanager
def open_output(path: Path) -> Iterator[Output]:
    """Keeps the answers of an earlier run. Its failures are dropped, so that those lines are tried again."""
    try:
        with ExitStack() as files:
            if path.exists() and not path.is_file():  # a pipe or a terminal
                yield Output(files.enter_context(path.open("w")), {}, durable=False)
                return
            path = path.resolve()
            _lock(files.enter_context(path.open("a")), path)
            kept = list(_answers(path))
            # Written apart and then renamed, so that an interruption leaves one whole file or the other.
            file = files.enter_context((fresh := path.with_name(f".{path.name}.new")).open("w"))
            _lock(file, path)
            fresh.chmod(path.stat().st_mode)
            file.writelines(json.dumps(record) + "\n" for record in kept)
            file.flush()
            os.fsync(file.fileno())
            fresh.replace(path)
            yield Output(file, {record["custom_id"]: record["id"] for record in kept}, durable=True)
    except OSError as error:
        raise Failure(f"cannot write {path}: {error.strerror}") from error


def _lock(file: TextIO, path: Path) -> None:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise Failure(f"another run is writing {path}") from None


def _answers(path: Path) -> Iterator[dict[str, Any]]:
    foreign = "is not the output of a batch, and would be overwritten; choose another file"
    try:
        *lines, last = decode_text(path.read_bytes()).split("\n")
        try:
            json.loads(last)
        except ValueError:
            if '{"id": "batch_req_'.startswith(last[:18]):  # a run was killed while it wrote this
                last = ""
        for record in map(json.loads, filter(str.strip, [*lines, last])):
            if not record["error"] and record["response"]["status_code"] == 200:
                yield record | {"id": str(record["id"]), "custom_id": str(record["custom_id"])}
    except (ValueError, KeyError, TypeError):
        raise Failure(f"{path} {foreign}") from None
