"""One sequence's guesses from the draft head."""

import asyncio
from functools import partial

from paceline_engine.drafting.calibration import Calibration
from paceline_engine.tree import Tree
from paceline_verifier.sequence import Sequence
from paceline_verifier.speculation.heads.drafter import HeadDrafter
from paceline_verifier.speculation.snapshot import Order, Quote
from paceline_verifier.speculation.source import ModelSource, Provider


class HeadDraft(ModelSource):
    """Rejection sampling treats its tree like a lookup's: as guesses, and not as draws."""

    secondary = False
    uses_pages = True

    def __init__(self, drafter: HeadDrafter, name: str, sequence: Sequence, calibration: Calibration) -> None:
        super().__init__(name, sequence, calibration)
        self._drafter = drafter

    def quote(self) -> Quote | None:
        return self._drafter.quote(self.sequence)

    def request(self, order: Order) -> asyncio.Future[None]:
        done: asyncio.Future[None] = asyncio.get_running_loop().create_future()

        def deliver(tree: Tree) -> None:
            self._tree = tree
            if not tree:
                self.calibration.observe_nothing()
            done.set_result(None)

        self._drafter.request(self.sequence, order.limits, deliver)
        return done

    def request_ahead(self, order: Order, verifying: Tree) -> None:
        raise NotImplementedError("a head needs the hidden states of the step that is running")

    def on_wait_over(self) -> None:
        """Its tree has come by now."""


def head_provider(drafter: HeadDrafter) -> Provider:
    return Provider(lambda: [drafter.name], lambda request: partial(HeadDraft, drafter))
