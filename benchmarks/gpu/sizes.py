"""How large a run is."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Sizes:
    rehearsal: bool
    contexts: tuple[int, ...]
    repeats: int
    rounds: int  # in a repeat
    draft_depth: int
    prefill_rows: int  # also the largest step
    checked_layers: int
    checked_prompt: int

    @property
    def slots(self) -> int:
        """For the longest context, and for what a prefill or the rounds add to it."""
        return max(self.contexts) + max(self.prefill_rows, self.rounds * (self.draft_depth + 1) + 64)


TREE_ROWS = 16
FULL = Sizes(False, (1024, 32768), 15, 8, 4, 512, 2, 1200)
TINY = Sizes(True, (40,), 1, 1, 2, 16, 1, 20)
