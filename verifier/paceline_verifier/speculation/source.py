"""The interface of a draft source, whether it runs here or on a proposer."""

import asyncio
from collections.abc import Callable, Collection
from dataclasses import dataclass

from paceline_engine.drafting.calibration import Calibration
from paceline_engine.tree import Tree
from paceline_verifier.request import Request
from paceline_verifier.sequence import Sequence
from paceline_verifier.speculation.draft import Guess
from paceline_verifier.speculation.snapshot import Offer, Order


class DraftSource:
    """One source's guesses for one sequence. A source that costs next to nothing needs only `guess`.

    One that costs time also gives an `offer`, and then works only when the policy sends it a `request`.
    """

    # A draft model has read the same text as a secondary source, which so counts for little beside one.
    secondary = True

    def __init__(self, name: str, sequence: Sequence, calibration: Calibration) -> None:
        self.name = name
        self.sequence = sequence
        self.calibration = calibration
        self._tree: Tree | None = None

    def guess(self) -> Tree:
        """A tree under the sequence's last token. Its probabilities may be rough: they are calibrated."""
        raise NotImplementedError

    def propose(self) -> Guess:
        """What it has now. Never waits, and may be called several times a round."""
        if self._tree is None:
            self._tree = self.guess()
        return Guess(self.name, self._tree, self.calibration.chances(self._tree), secondary=self.secondary)

    def on_commit(self, committed: list[int]) -> None:
        """The sequence has just grown by these tokens."""
        if self._tree:
            self.calibration.observe(self._tree, committed)
        self._tree = None

    def offer(self) -> Offer | None:
        """What a request would cost now, or None if it takes none."""
        return None

    def request(self, order: Order) -> asyncio.Future[None]:
        """Starts on a tree. The future is done once `propose` has it, or it will not come."""
        raise NotImplementedError

    def request_ahead(self, order: Order, verifying: Tree) -> None:
        """Starts on trees for the round after the one that verifies this tree. Nobody waits for them."""
        raise NotImplementedError

    def on_wait_over(self) -> None:
        """The step goes ahead, whether the requested tree has come or not."""

    def close(self) -> None:
        """The sequence has ended."""


Opener = Callable[[str, Sequence, Calibration], DraftSource]


@dataclass(frozen=True)
class Provider:
    """One kind of source, for the whole verifier."""

    # The sources that it has now. Requests and metrics name them so.
    names: Callable[[], Collection[str]]
    # Called once for a request, off the event loop, to do the work that its choices share.
    # Returns what opens each choice's source, or None if it has nothing for this request.
    prepare: Callable[[Request], Opener | None]
