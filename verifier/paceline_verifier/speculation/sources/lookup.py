"""Prompt lookup: what followed the same tokens earlier in the request's own prompt or output."""

from functools import partial

from paceline_engine.drafting.calibration import Calibration
from paceline_engine.drafting.ngram import NgramIndex, NgramMatcher
from paceline_engine.tree import Tree
from paceline_verifier.request import Request
from paceline_verifier.sequence import Sequence
from paceline_verifier.settings import VerifierSettings
from paceline_verifier.speculation.source import DraftSource, Provider, SourceFactory


class Lookup(DraftSource):
    def __init__(self, index: NgramIndex, name: str, sequence: Sequence, calibration: Calibration) -> None:
        super().__init__(name, sequence, calibration)
        self._matcher = sequence.lookup = NgramMatcher(sequence.tokens, index)

    def tree(self) -> Tree:
        return self._matcher.guess(self.sequence.tokens, self.sequence.max_depth)


def _prepare(request: Request) -> SourceFactory | None:
    return partial(Lookup, NgramIndex(request.prompt)) if request.may_use("lookup") else None


def provider(settings: VerifierSettings) -> Provider | None:
    return Provider(lambda: ["lookup"], _prepare) if settings.prompt_lookup else None
