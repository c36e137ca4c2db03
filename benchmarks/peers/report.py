"""The comparison's tables. Every task has the same number of prompts, and so the same weight."""

from collections.abc import Callable, Mapping, Sequence
from itertools import takewhile
from operator import attrgetter

import numpy as np

from benchmarks.peers.entrant import PLAIN, Answer, Setting
from benchmarks.peers.heats import Pair
from benchmarks.peers.ours import SPECULATION
from benchmarks.tables import header, row, spread

Run = tuple[str, Setting]  # an entrant's name, and how it decodes
Answers = Mapping[Run, Sequence[Answer]]  # to the same prompts, in the same order


def print_speeds(answers: Answers, peaks: Mapping[str, int], ours: str) -> None:
    header(
        "Engine",
        "Decoding",
        "Decode, tokens/s",
        "First token, s",
        "End to end, tokens/s",
        "Peak GB, with the draft",
        "Common start with the first row",
    )
    for (name, setting), each in answers.items():
        row(
            name,
            setting,
            spread([answer.decode_speed for answer in each if answer.decode_speed], ".1f"),
            spread([answer.first_seconds for answer in each], ".1f"),
            spread([answer.end_to_end_speed for answer in each], ".1f"),
            f"{peaks[name] / 1e9:.2f}",
            f"{_agreement(each, answers[ours, PLAIN]):.0%}",
        )


def print_ratios(answers: Answers, pairs: Sequence[Pair]) -> None:
    """Of each prompt's speeds. In each column a peer has the mode that did best on these very prompts."""
    header("Speculating", "Against", "Decode", "Its mean", "Prefill", "End to end")
    for pair in pairs:
        mine = answers[pair.ours, SPECULATION]
        rivals = [
            each
            for (name, how), each in answers.items()
            if name == pair.peer and (pair.at_best or how == PLAIN)
        ]
        decode, prefill, end_to_end = (
            min((_ratios(mine, rival, attrgetter(speed)) for rival in rivals), key=np.median)
            for speed in ("decode_speed", "prefill_speed", "end_to_end_speed")
        )
        against = f"{pair.peer}, {'at its best' if pair.at_best else 'plain'}"
        spreads = (spread(each, ".2f") for each in (prefill, end_to_end))
        row(pair.ours, against, spread(decode, ".2f"), f"{np.mean(decode):.2f}", *spreads)


def print_tasks(answers: Answers, tasks: Sequence[str], ours: str) -> None:
    """`tasks` has each prompt's."""
    header("Task", "Decode speed with speculation, against without")
    for task in dict.fromkeys(tasks):
        on, off = (
            [answer for answer, its in zip(answers[ours, how], tasks, strict=True) if its == task]
            for how in (SPECULATION, PLAIN)
        )
        row(task, ", ".join(f"{ratio:.2f}" for ratio in _ratios(on, off, attrgetter("decode_speed"))))


def _ratios(
    ours: Sequence[Answer], theirs: Sequence[Answer], speed: Callable[[Answer], float | None]
) -> list[float]:
    pairs = zip(map(speed, ours), map(speed, theirs), strict=True)
    return [one / other for one, other in pairs if one and other]


def _agreement(answers: Sequence[Answer], reference: Sequence[Answer]) -> float:
    """How far an answer goes, on average, before it first differs from the reference."""
    return np.mean(
        [
            sum(takewhile(bool, map(int.__eq__, one.tokens, other.tokens))) / len(other.tokens)
            for one, other in zip(answers, reference, strict=True)
        ]
    )
