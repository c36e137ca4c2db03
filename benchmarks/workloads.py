"""The benchmarks' prompts, and requests made of them."""

from collections import defaultdict
from pathlib import Path

import click

from paceline.v1 import generation_pb2 as pb
from paceline_cli.bench.prompt_files import read_prompts
from paceline_cli.bench.prompts import PROMPTS

# Spec-Bench's other categories are MT-Bench's, and form its conversation task.
_SPEC_BENCH_TASKS = ("translation", "summarization", "qa", "math_reasoning", "rag")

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


def tasks(path: Path | None, count: int, skip: int) -> dict[str, list[str]]:
    """`count` prompts of each task, evenly spaced from `skip`. Without a file, the built-in ones."""
    if path is None:
        return {task: [prompt] for task, prompt in PROMPTS.items()}
    prompts = defaultdict(list)
    for prompt in read_prompts(path):
        if not isinstance(prompt.content, str):
            raise click.ClickException(f"{path}, line {prompt.line}: a question must be text, not messages")
        prompts[prompt.category if prompt.category in _SPEC_BENCH_TASKS else "conversation"].append(
            prompt.content
        )
    if min(map(len, prompts.values())) <= skip:
        raise click.ClickException(f"{path} needs more than {skip} questions for each task")
    return {task: each[skip :: max(1, len(each) // count)][:count] for task, each in prompts.items()}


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
