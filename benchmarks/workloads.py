"""The benchmarks' prompts, and requests made of them."""

from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import wraps
from itertools import zip_longest
from pathlib import Path

import click

from paceline.v1 import generation_pb2 as pb
from paceline_cli.bench.prompt_files import read_prompts
from paceline_cli.bench.prompts import PROMPTS

# Spec-Bench's other categories are MT-Bench's, and form its conversation task.
_SPEC_BENCH_TASKS = ("translation", "summarization", "qa", "math_reasoning", "rag")
_FOR_TUNING = 2

_CODE = '''def load_orders(path):
    """Read one order a line, and skip the empty lines."""
    result = []
    with open(path, encoding="utf-8") as source:
        for number, line in enumerate(source, start=1):
            if not line.strip():
                continue
            customer, item, quantity = line.strip().split(",")
            if int(quantity) <= 0:
                raise ValueError(f"line {number}: the quantity must be positive")
            result.append({"customer": customer, "item": item, "quantity": int(quantity)})
    return result
'''
_LETTER = (
    "Dear Ms Okafor, thank you for your order of twelve oak chairs, which we recieved on Monday. Our "
    "workshop has begun cutting the timber, and we expect to finish the frames within three weeks. The "
    "seats will be woven by hand from the dark green cord that you chose, and each chair will get two "
    "coats of oil before it is packed. We will call you a few days before delivery to agree on a time. If"
    " you would like to change anything, please let us know before the end of the month, as we cannot "
    "alter the frames once they are glued."
)
EDITS = [
    "Rename the variable result to orders in this function. Reply with the code only."
    f"\n\n```python\n{_CODE}```",
    f"Correct the spelling in this letter, and reply with the whole letter.\n\n{_LETTER}",
]


@dataclass(frozen=True)
class Workload:
    prompts: dict[str, list[str]]  # by task
    for_tuning: dict[str, list[str]]
    max_tokens: int


def tasks(path: Path | None, count: int, skip: int, only: Collection[str] = ()) -> dict[str, list[str]]:
    """`count` prompts of each task, evenly spaced from `skip`. Without a file, the built-in ones.

    `only` chooses tasks. A category of the conversation task, such as coding, is then a task of its own.
    """
    if path is None:
        return {task: [prompt] for task, prompt in PROMPTS.items()}
    prompts = defaultdict(list)
    for prompt in read_prompts(path):
        if not isinstance(prompt.content, str):
            raise click.ClickException(f"{path}, line {prompt.line}: a question must be text, not messages")
        task = prompt.category if prompt.category in (*_SPEC_BENCH_TASKS, *only) else "conversation"
        if task in only or not only:
            prompts[task].append(prompt.content)
    if missing := set(only) - set(prompts):
        raise click.ClickException(f"{path} has no questions for the task {missing.pop()}")
    if min(map(len, prompts.values())) <= skip:
        raise click.ClickException(f"{path} needs more than {skip} questions for each task")
    return {task: each[skip :: max(1, len(each) // count)][:count] for task, each in prompts.items()}


def in_turns(prompts: dict[str, list[str]]) -> list[tuple[str, str]]:
    """(task, prompt) pairs, one of each task at a time, so that the machine's drift falls on all alike."""
    turns = zip_longest(*([(task, prompt) for prompt in each] for task, each in prompts.items()))
    return [pair for turn in turns for pair in turn if pair]


def options(per_task: int) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """The flags that choose the prompts. The command gets them as a `Workload`."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @click.option(
            "--questions",
            type=click.Path(exists=True, dir_okay=False, path_type=Path),
            help="Spec-Bench's question.jsonl. Without it, six built-in prompts serve for tuning too.",
        )
        @click.option("--task", "only", multiple=True, help="Of --questions, such as qa or coding.")
        @click.option("--per-task", type=click.IntRange(1), default=per_task, show_default=True)
        @click.option(
            "--skip",
            type=click.IntRange(0),
            default=_FOR_TUNING,
            show_default=True,
            help="Start at this question of each task. Those before it are for tuning.",
        )
        @click.option("--max-tokens", type=click.IntRange(2), default=128, show_default=True)
        @wraps(command)
        def with_prompts(
            questions: Path | None,
            only: tuple[str, ...],
            per_task: int,
            skip: int,
            max_tokens: int,
            **others: object,
        ) -> None:
            prompts = tasks(questions, per_task, skip, only)
            command(Workload(prompts, tasks(questions, 1, 0, only), max_tokens), **others)

        return with_prompts

    return decorate


def long_text(words: int) -> str:
    """Numbered log entries, none of which repeats another."""
    stock = " ".join([*PROMPTS.values(), _LETTER]).split()
    entries = (
        f"Entry {entry}: "
        + " ".join(stock[(entry * 37 + place * (entry % 5 + 1)) % len(stock)] for place in range(18))
        for entry in range(words // 20)
    )
    return ".\n".join(entries)


def request(
    model: str,
    *turns: str,
    max_tokens: int,
    temperature: float = 0.0,
    seed: int | None = 0,
    salt: str = "",
    **speculation: object,
) -> pb.GenerateStreamRequest:
    roles = ("user", "assistant")
    return pb.GenerateStreamRequest(
        model=model,
        chat=pb.Chat(
            messages=[pb.ChatMessage(role=roles[index % 2], content=turn) for index, turn in enumerate(turns)]
        ),
        sampling=pb.SamplingOptions(max_tokens=max_tokens, temperature=temperature, seed=seed),
        speculation=speculation,
        cache_salt=salt,
    )
