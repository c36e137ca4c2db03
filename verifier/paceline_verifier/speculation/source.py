"""The interface of a draft source, whether it runs here or on a proposer."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass

from paceline_engine.drafting.calibration import Calibration
from paceline_engine.tree import Tree
from paceline_verifier.request import Request
from paceline_verifier.sequence import Sequence
from paceline_verifier.speculation.draft import Guess
from paceline_verifier.speculation.snapshot import Order, Quote


class DraftSource:
    """One source's guesses for one sequence. A source that costs next to nothing implements `tree` alone."""

    secondary = True  # see `Guess`

    def __init__(self, name: str, sequence: Sequence, calibration: Calibration) -> None:
        self.name = name
        self.sequence = sequence
        self.calibration = calibration
        self._tree: Tree | None = None

    def tree(self) -> Tree:
        """Guesses under the sequence's last token. Its probabilities may be rough: they are calibrated."""
        return Tree()

    def propose(self) -> Guess:
        """What it has now. Never waits, and may be called several times a round."""
        if self._tree is None:
            self._tree = self.tree()
        return Guess(self.name, self._tree, self.calibration.chances(self._tree), secondary=self.secondary)

    def on_commit(self, committed: list[int]) -> None:
        """The sequence has just grown by these tokens."""
        if self._tree:
            self.calibration.observe(self._tree, committed)
        self._tree = None

    def close(self) -> None:
        """The sequence has ended."""


class ModelSource(DraftSource, ABC):
    """A source that costs time, and so works only when the policy requests it."""

    # Whether it works in the sequence's KV pages. If so, the step waits for it without a deadline.
    uses_pages = False

    @abstractmethod
    def quote(self) -> Quote | None:
        """Brings its state up to date, and says what a request would cost. None if it takes none now."""

    @abstractmethod
    def request(self, order: Order) -> asyncio.Future[None]:
        """Starts on a tree. The future is done once `propose` has it, or it will not come."""

    @abstractmethod
    def request_ahead(self, order: Order, verifying: Tree) -> None:
        """Starts on trees for the round after the one that verifies this tree. Nobody waits for them."""

    @abstractmethod
    def on_wait_over(self) -> None:
        """The step goes ahead, whether the requested tree has come or not."""


SourceFactory = Callable[[str, Sequence, Calibration], DraftSource]


@dataclass(frozen=True)
class Provider:
    """One kind of source, for the whole verifier."""

    # The sources that it has now. Requests and metrics name them so.
    names: Callable[[], Collection[str]]
    # Called once for a request, off the event loop, to do the work that its choices share.
    # Returns what makes each choice's source, or None if it has nothing for this request.
    prepare: Callable[[Request], SourceFactory | None]
