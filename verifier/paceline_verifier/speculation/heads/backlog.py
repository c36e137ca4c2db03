"""The target's hidden states that a draft head has yet to read, for one sequence."""

import torch

from paceline_engine.cache.pages import PAGE_SIZE
from paceline_engine.head_runner import Context
from paceline_verifier.sequence import Sequence


class Backlog:
    """It always keeps the last row, which the head needs to guess the next token."""

    def __init__(self, sequence: Sequence, start: int) -> None:
        self._sequence = sequence
        self._parts: list[torch.Tensor] = []  # rows that end at `end`
        self._stored = self.end = start  # the head's slots are filled up to `_stored`

    @property
    def fills_page(self) -> bool:
        """If so, other requests can now share a page whose slots the head has not all filled."""
        return self.end // PAGE_SIZE > self._stored // PAGE_SIZE

    def extend(self, hidden: torch.Tensor) -> None:
        self._parts.append(hidden)
        self.end += len(hidden)

    def take(self) -> Context:
        """The head must then fill the context's slots."""
        start, tokens = min(self._stored, self.end - 1), self._sequence.tokens
        hidden = torch.cat(self._parts)[start - self.end :]
        self._parts, self._stored = [hidden[-1:].clone()], min(self.end, len(tokens) - 1)
        # If the last row's next token is not known yet, its own stands in, and the slot is filled again.
        next_tokens = tokens[start + 1 : self.end + 1] + tokens[-1:] * (self.end - self._stored)
        return Context(start, hidden, next_tokens, list(self._sequence.table.pages))
