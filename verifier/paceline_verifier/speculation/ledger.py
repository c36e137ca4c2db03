"""What each draft source has gained and cost since the verifier started. Only the status reads it."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field


@dataclass(slots=True)
class Account:
    """Of one source, or of all together."""

    rounds: int = 0
    drafted: int = 0
    accepted: int = 0
    missed_deadlines: int = 0
    saved: float = 0.0  # seconds that its accepted tokens would have taken to decode
    spent: float = 0.0  # seconds of waiting for it, and of verifying its tokens

    def add(self, other: "Account") -> None:
        self.rounds += other.rounds
        self.drafted += other.drafted
        self.accepted += other.accepted
        self.missed_deadlines += other.missed_deadlines
        self.saved += other.saved
        self.spent += other.spent


@dataclass(slots=True)
class Totals:
    """Of one sequence, or of all that have ended."""

    plain_seconds: float = 0.0  # what the decode steps would have taken without their drafts
    rounds: int = 0  # not the sum of the sources' rounds, as several sources can share one
    sources: defaultdict[str, Account] = field(default_factory=lambda: defaultdict(Account))

    def add(self, other: "Totals") -> None:
        self.plain_seconds += other.plain_seconds
        self.rounds += other.rounds
        for name, account in other.sources.items():
            self.sources[name].add(account)

    def together(self) -> Account:
        total = Account()
        for account in self.sources.values():
            total.add(account)
        total.rounds = self.rounds
        return total

    def speedup(self, account: Account) -> float | None:
        """The time that the tokens would have taken without drafts, over the time that they took."""
        if not self.plain_seconds:
            return None
        return (self.plain_seconds + account.saved) / (self.plain_seconds + account.spent)


class Ledger:
    """A sequence joins `ended` only when it ends.

    Every team can poll the status, and the tokens accepted in each round would hint at another team's text.
    """

    def __init__(self) -> None:
        self.ended = Totals()
        # Each draft model's latest step and delay, in seconds.
        self.quotes: dict[str, tuple[float, float]] = {}
        self._running: defaultdict[Hashable, Totals] = defaultdict(Totals)
        self._token_seconds = self._node_seconds = 0.0

    def quoted(self, source: str, step_seconds: float, delay_seconds: float) -> None:
        self.quotes[source] = step_seconds, delay_seconds

    def waited(self, sequence: Hashable, source: str, seconds: float, *, in_vain: bool) -> None:
        account = self._running[sequence].sources[source]
        account.spent += seconds
        account.missed_deadlines += in_vain

    def step_started(self, sequences: Iterable[Hashable], token_seconds: float, node_seconds: float) -> None:
        """`token_seconds` is a sequence's share of the step without drafts. Each node adds `node_seconds`."""
        self._token_seconds, self._node_seconds = token_seconds, node_seconds
        for sequence in sequences:
            self._running[sequence].plain_seconds += token_seconds

    def verified(self, sequence: Hashable, sources: tuple[str, ...], path: Iterable[int]) -> None:
        """`sources` has the source of each node of the latest step, and `path` the accepted nodes."""
        totals = self._running[sequence]
        totals.rounds += 1
        for source in set(sources):
            account, nodes = totals.sources[source], sources.count(source)
            account.rounds += 1
            account.drafted += nodes
            account.spent += nodes * self._node_seconds
        for node in path:
            account = totals.sources[sources[node]]
            account.accepted += 1
            account.saved += self._token_seconds

    def close(self, sequence: Hashable) -> None:
        if totals := self._running.pop(sequence, None):
            self.ended.add(totals)
