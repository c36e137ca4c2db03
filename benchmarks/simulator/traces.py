"""A trace: the target's answer to one prompt, and what each draft guessed at every position of it."""

import gzip
import json
from dataclasses import asdict, dataclass
from pathlib import Path

BUILT_IN = Path(__file__).with_name("traces.jsonl.gz")

Guesses = list[list[tuple[int, float]]]  # for each token of the answer: the best few, with probabilities


@dataclass(frozen=True)
class Trace:
    task: str
    temperature: float
    prompt: list[int]
    answer: list[int]
    # By draft. Each entry has how many of the prompt's last tokens the draft read, most first.
    guesses: dict[str, list[tuple[int, Guesses]]]

    def guessed(self, draft: str, position: int, skipped: int) -> list[tuple[int, float]]:
        """From the recording nearest to a draft that did not read the first `skipped` tokens."""
        read = len(self.prompt) - skipped
        _, guesses = min(self.guesses[draft], key=lambda entry: abs(entry[0] - read))
        return guesses[min(max(0, position - len(self.prompt)), len(guesses) - 1)]


def read_traces(path: Path) -> list[Trace]:
    with gzip.open(path, "rt", encoding="utf-8") as lines:
        return [Trace(**json.loads(line)) for line in lines]


def write_traces(path: Path, traces: list[Trace]) -> None:
    text = "".join(json.dumps(asdict(trace), separators=(",", ":")) + "\n" for trace in traces)
    path.write_bytes(gzip.compress(text.encode(), mtime=0))
