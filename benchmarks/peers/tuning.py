"""Finds a peer's best settings."""

import json
import statistics
import zlib
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TypeVar

import click

from benchmarks.peers.entrant import PLAIN, Answer, Setting, peer
from benchmarks.peers.field import Contender

_TOKENS, _CONTEXT = 32, 256
_VARIANT_TOKENS, _VARIANT_TURNS = 6, 3

T = TypeVar("T")


@dataclass(frozen=True)
class Tuned:
    variant: str
    settings: tuple[Setting, ...]  # plain, and the best of each other mode


async def tuned(contender: Contender, prompts: list[list[int]], folder: Path) -> Tuned:
    """The result is kept in `folder`, for these prompts and candidates."""
    key = zlib.crc32(repr((prompts, list(contender.variants), contender.settings)).encode())
    file = folder / f"{contender.name} {key:08x}.json"
    if not file.exists():
        variant = await _best_variant(contender, max(prompts, key=len))
        file.write_text(json.dumps(asdict(Tuned(variant, await _best_settings(contender, variant, prompts)))))
    kept = json.loads(file.read_text())
    return Tuned(kept["variant"], tuple(Setting(**each) for each in kept["settings"]))


async def _best_variant(contender: Contender, prompt: list[int]) -> str:
    """By steps of one row and of four, after a long prompt, where attention matters."""
    settings = [PLAIN, Setting("lookup", 3, match=3)] if contender.settings else [PLAIN]
    answers: dict[str, list[Answer]] = {name: [] for name in contender.variants}
    async with AsyncExitStack() as stack:
        loaded = {
            name: await stack.enter_async_context(peer(load)) for name, load in contender.variants.items()
        }
        for name, entrant in [*loaded.items()] * _VARIANT_TURNS:
            answers[name] += await entrant.answer(prompt, settings, _VARIANT_TOKENS)
    speeds = _speeds(contender, answers)
    return max(speeds, key=speeds.__getitem__)


async def _best_settings(contender: Contender, variant: str, prompts: list[list[int]]) -> tuple[Setting, ...]:
    if not contender.settings:
        return (PLAIN,)
    async with peer(contender.variants[variant]) as entrant:
        await entrant.answer(prompts[0][:8], [Setting("draft", 1)], 3)  # touches the weights
        by_prompt = [
            await entrant.answer(prompt[-_CONTEXT:], contender.settings, _TOKENS) for prompt in prompts
        ]
    speeds = _speeds(contender, dict(zip(contender.settings, zip(*by_prompt, strict=True), strict=True)))
    fastest_last = sorted(speeds, key=speeds.__getitem__)
    best = {setting.mode: setting for setting in fastest_last}
    return PLAIN, best["lookup"], best["draft"]


def _speeds(contender: Contender, answers: Mapping[T, Sequence[Answer]]) -> dict[T, float]:
    speeds = {
        option: statistics.fmean(answer.decode_speed for answer in each if answer.decode_speed)
        for option, each in answers.items()
    }
    for option, speed in speeds.items():
        first = statistics.median(answer.first_seconds for answer in answers[option])
        click.echo(f"Tuning {contender.name}, {option}: {first:.1f} s, then {speed:.1f} tokens/s", err=True)
    return speeds
