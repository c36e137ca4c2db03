"""The comparison's tables. Every task has the same number of prompts, and so the same weight."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import takewhile

import numpy as np

from benchmarks.peers.entrant import PLAIN, Answer, Setting
from benchmarks.peers.ours import SPECULATION
from benchmarks.tables import header, row, spread

Run = tuple[str, Setting]  # an entrant's name, and how it decodes
Answers = Mapping[Run, Sequence[Answer]]  # to the same prompts, in the same order

OURS = "Paceline bf16"
# (ours, theirs, whether they may use their best speculation)
_PAIRS = (
    (OURS, OURS, False),
    (OURS, "llama.cpp F16", True),
    (OURS, "llama.cpp Q4_0", False),
    ("Paceline int8", "llama.cpp Q8_0", True),
    ("Paceline int4", "llama.cpp Q4_0", True),
    (OURS, "transformers", True),
)


def print_speeds(answers: Answers, peaks: Mapping[str, int]) -> None:
    header(
        "Engine",
        "Decoding",
        "Decode, tokens/s",
        "First token, s",
        "End to end, tokens/s",
        "Peak GB",
        "Same text",
    )
    for (name, setting), each in answers.items():
        row(
            name,
            setting,
            spread(_decode_speeds(each), ".1f"),
            spread([answer.first_seconds for answer in each], ".1f"),
            spread([answer.end_to_end_speed for answer in each], ".1f"),
            f"{peaks[name] / 1e9:.1f}",
            f"{_agreement(each, answers[OURS, PLAIN]):.0%}",
        )


def print_ratios(answers: Answers) -> None:
    """Of each prompt's speeds. A peer's best mode is chosen on these very prompts, in its favour."""
    header("Speculating", "Against", "Decode", "Its mean", "End to end")
    for ours, theirs, at_best in _PAIRS:
        rivals = [run for run in answers if run[0] == theirs and (at_best or run[1] == PLAIN)]
        if not rivals or (ours, SPECULATION) not in answers:
            continue
        mine = answers[ours, SPECULATION]
        rival = min(rivals, key=lambda run: np.median(_decode_ratios(mine, answers[run])))
        pairs, ratios = zip(mine, answers[rival], strict=True), _decode_ratios(mine, answers[rival])
        row(
            ours,
            f"{theirs}, {rival[1].mode}",
            spread(ratios, ".2f"),
            f"{np.mean(ratios):.2f}",
            spread([one.end_to_end_speed / other.end_to_end_speed for one, other in pairs], ".2f"),
        )


def _decode_speeds(answers: Iterable[Answer]) -> list[float]:
    return [answer.decode_speed for answer in answers if answer.decode_speed]


def _decode_ratios(ours: Sequence[Answer], theirs: Sequence[Answer]) -> list[float]:
    pairs = ((one.decode_speed, other.decode_speed) for one, other in zip(ours, theirs, strict=True))
    return [one / other for one, other in pairs if one and other]


def _agreement(answers: Sequence[Answer], reference: Sequence[Answer]) -> float:
    """How far an answer goes, on average, before it first differs from the reference."""
    return np.mean(
        [
            sum(takewhile(bool, map(int.__eq__, one.tokens, other.tokens))) / len(other.tokens)
            for one, other in zip(answers, reference, strict=True)
        ]
    )
