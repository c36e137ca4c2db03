"""What the jobs find. Each entry is printed and written at once, so it outlives a job that is killed."""

import json
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

Kind = Literal["machine", "passed", "measured", "failed", "dropped"]

_FRAMES, _CHARACTERS = 4, 1500  # of an error


@dataclass(frozen=True)
class Journal:
    folder: Path
    started: float  # on time.monotonic's clock, which processes share
    job: str = ""
    deadline: float = float("inf")

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def say(self, text: str) -> None:
        print(f"[{time.monotonic() - self.started:3.0f} s] {self.job}: {text}\n", end="", flush=True)

    def write(self, kind: Kind, text: str, **fields: Any) -> None:
        with (self.folder / "journal").open("a") as file:
            file.write(json.dumps({"kind": kind, "job": self.job, "text": text, **fields}) + "\n")
        self.say(text if kind in ("machine", "measured") else f"{kind.upper()}: {text}")

    def entries(self, kind: Kind) -> list[dict[str, Any]]:
        path = self.folder / "journal"
        lines = path.read_text().splitlines() if path.exists() else []
        return [entry for entry in map(json.loads, lines) if entry["kind"] == kind]

    @contextmanager
    def section(self, name: str) -> Iterator[None]:
        """Reports an error in the block, and carries on after it."""
        try:
            yield
        except Exception as error:
            summary = " ".join(str(error).split())[:300]
            self.write("failed", f"{name}: {type(error).__name__}: {summary}")
            cause: BaseException = error
            while cause.__cause__:
                cause = cause.__cause__
            frames = "".join(traceback.format_tb(cause.__traceback__)[-_FRAMES:])
            print(f"{frames}{type(cause).__name__}: {str(cause)[-_CHARACTERS:]}", flush=True)
