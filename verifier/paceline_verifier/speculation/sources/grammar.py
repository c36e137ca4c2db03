"""The tokens that a request's grammar forces, such as a schema's keys."""

from paceline_engine.tree import Tree
from paceline_verifier.settings import VerifierSettings
from paceline_verifier.speculation.draft import Guess
from paceline_verifier.speculation.source import DraftSource, Provider


class Forced(DraftSource):
    def propose(self) -> Guess:
        """These are certain, so they need no calibration."""
        assert self.sequence.request.grammar
        forced = self.sequence.request.grammar.forced[: self.sequence.max_depth]
        chain = Tree.chain(forced, [1.0] * len(forced))
        return Guess(self.name, chain, chain.probabilities)


def provider(settings: VerifierSettings) -> Provider:
    return Provider(lambda: ["grammar"], lambda request: Forced if request.grammar else None)
