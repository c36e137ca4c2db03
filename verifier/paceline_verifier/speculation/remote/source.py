"""A draft model on some proposer, as a draft source. It moves to another replica when its own fails."""

import asyncio
import time
from functools import partial

from paceline_engine.drafting.calibration import Calibration
from paceline_engine.tree import Tree
from paceline_verifier.request import Request
from paceline_verifier.sequence import Sequence
from paceline_verifier.speculation.draft import Guess
from paceline_verifier.speculation.remote.drawn import DrawnSession
from paceline_verifier.speculation.remote.link import ProposerLink
from paceline_verifier.speculation.remote.opening import Opening
from paceline_verifier.speculation.remote.proposers import Proposers
from paceline_verifier.speculation.remote.session import Session
from paceline_verifier.speculation.snapshot import Order, Quote
from paceline_verifier.speculation.source import ModelSource, Provider, SourceFactory


class RemoteDraft(ModelSource):
    def __init__(
        self, proposers: Proposers, opening: Opening, name: str, sequence: Sequence, calibration: Calibration
    ) -> None:
        super().__init__(name, sequence, calibration)
        self._proposers = proposers
        self._opening = opening
        self._session: Session | None = None

    def propose(self) -> Guess:
        return self._session.guess(self.calibration) if self._session else Guess(self.name, Tree(), ())

    def on_commit(self, committed: list[int]) -> None:
        if self._session:
            self.calibration.observe(self._session.tree, committed)
            self._session.follow(committed)

    def quote(self) -> Quote | None:
        session = self._live_session()
        link = session.link if session else self._proposers.choose(self.name)
        if not link or (session and session.question):
            return None
        if self.sequence.decoding:
            link.health.wanted(time.monotonic())
        length, skipped = len(self.sequence.tokens), session.skipped if session else 0
        backlog = length - (session.confirmed if session else 0)
        return Quote(
            host=link,
            cost=link.costs[self.name],
            overhead=link.health.overhead,
            competes=link.competes,
            works_ahead=self._session_type(link).works_ahead,
            backlog=backlog,
            context=link.window(self.name, length - skipped),
            has_tree_ahead=bool(session and session.drafted_ahead and session.tree),
        )

    def request(self, order: Order) -> asyncio.Future[None]:
        session = self._session_for(order)
        return session.ask(session.limits_of(order), order.max_catch_up)

    def request_ahead(self, order: Order, verifying: Tree) -> None:
        self._session_for(order).ask_ahead(order.limits, verifying, order.seconds)

    def on_wait_over(self) -> None:
        assert self._session
        if self._session.question:
            self._session.give_up_waiting()
        elif not (self._session.tree or self._session.ended):
            self.calibration.observe_nothing()

    def close(self) -> None:
        if self._session:
            self._session.end()

    def _session_type(self, link: ProposerLink) -> type[Session]:
        """A translated tree has no exact distribution, so rejection sampling treats it like a lookup's."""
        drawn = self.sequence.request.rejection and self.name not in link.translated
        return DrawnSession if drawn else Session

    def _live_session(self) -> Session | None:
        """A session stays on its replica for as long as that answers in time."""
        if session := self._session:
            session.end_if_lost()
        return session if session and not session.ended and session.link.health.responsive else None

    def _session_for(self, order: Order) -> Session:
        if session := self._live_session():
            return session
        self.close()
        # Chosen again, because the batch's earlier sessions have changed the loads.
        link = self._proposers.choose(self.name) or order.candidate.quote.host
        assert isinstance(link, ProposerLink)
        self._session = self._session_type(link)(link, self.name, self.sequence, self._opening)
        return self._session


def remote_provider(proposers: Proposers) -> Provider:
    def prepare(request: Request) -> SourceFactory:
        return partial(RemoteDraft, proposers, Opening(request.prompt, request.penalties, request.end_tokens))

    return Provider(proposers.drafts, prepare)
