"""A benchmark's prompts: the built-in ones, and which to run."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, cycle, islice, zip_longest
from typing import Any, TypeAlias

Messages: TypeAlias = list[dict[str, Any]]


@dataclass(frozen=True, kw_only=True)
class Prompt:
    # A user's message, or a conversation in OpenAI's form.
    content: str | Messages
    category: str = ""
    # Where it starts in its file.
    line: int = 0


def select(prompts: Sequence[Prompt], count: int) -> list[Prompt]:
    """Round-robin over the categories, so that a small count covers them all. Prompts repeat as needed."""
    categories = defaultdict(list)
    for prompt in prompts:
        categories[prompt.category].append(prompt)
    return list(islice(cycle(filter(None, chain.from_iterable(zip_longest(*categories.values())))), count))


# One for each kind of task, because acceptance depends on the task.
PROMPTS = {
    "explanation": "Explain how a refrigerator keeps food cold, step by step, for a curious twelve-year-old.",
    "code": (
        "Write a Python function that merges two sorted lists into one sorted list without calling sort. "
        "Include a docstring and two examples."
    ),
    "summary": (
        "Summarize this report in one paragraph.\n\n"
        "The town council met on Tuesday to decide the future of the old stone bridge, which has been closed "
        "to cars since a flood damaged one of its arches last spring. Engineers said a repair would take "
        "fourteen months and cost about half as much as a new bridge. Shop owners on the east bank reported "
        "that their sales had fallen by a third, and asked for a temporary crossing. Several residents said "
        "that the streets were quieter and safer without the traffic. The council voted seven to two to "
        "repair the bridge, to run a ferry until the work ends, and to hold a public vote on keeping the "
        "bridge for walkers and cyclists only."
    ),
    "arithmetic": (
        "A bakery makes 240 rolls each morning. It sells three quarters of them at 50 cents each and the "
        "rest at half price. How much money does it take in six days? Show each step."
    ),
    "writing": "Write a short story about a lighthouse keeper who finds a letter to her in a bottle.",
    "translation": (
        "Translate into English: Am Samstag sind wir früh aufgestanden, um mit dem Zug in die Berge zu "
        "fahren. Das Wetter war zuerst schlecht, aber gegen Mittag kam die Sonne heraus. Nach einer langen "
        "Wanderung haben wir in einem kleinen Gasthaus Suppe gegessen und sind spät heimgekommen."
    ),
}
