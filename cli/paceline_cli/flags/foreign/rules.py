"""What can become of another server's flag."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Ignored:
    """It cannot change an answer here."""


@dataclass(frozen=True)
class Refused:
    advice: str
    harmless: tuple[str, ...] = ()  # values with which it is only ignored


@dataclass(frozen=True)
class Translated:
    # From its value to our own flags, each as --flag or --flag=value. None ignores it. May raise ValueError.
    to: Callable[[str], list[str] | None]


Rule = Ignored | Refused | Translated


def renamed(flag: str, *ignored_values: str) -> Translated:
    return Translated(lambda value: None if value in ignored_values else [f"{flag}={value}"])


def table(*groups: tuple[Rule, str]) -> dict[str, tuple[Rule, bool]]:
    """Each flag's rule, and whether it takes a value. A group lists flags, which may be patterns with *.

    One that ends in = takes a value.
    """
    return {name.rstrip("="): (rule, name.endswith("=")) for rule, names in groups for name in names.split()}
