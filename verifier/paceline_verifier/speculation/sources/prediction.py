"""The client's prediction of the answer. The output may leave that text, and rejoin it later."""

from functools import partial

from paceline_engine.drafting.calibration import Calibration
from paceline_engine.drafting.ngram import NgramIndex, NgramMatcher
from paceline_engine.tree import Tree
from paceline_verifier.request import Request
from paceline_verifier.sequence import Sequence
from paceline_verifier.settings import VerifierSettings
from paceline_verifier.speculation.source import DraftSource, Provider, SourceFactory


class Prediction(DraftSource):
    def __init__(self, index: NgramIndex, name: str, sequence: Sequence, calibration: Calibration) -> None:
        super().__init__(name, sequence, calibration)
        self._matcher = NgramMatcher(sequence.request.prediction, index, skip=len(sequence.request.prompt))

    def tree(self) -> Tree:
        return self._matcher.guess(self.sequence.tokens, self.sequence.max_depth)


def _prepare(request: Request) -> SourceFactory | None:
    return partial(Prediction, NgramIndex(request.prediction)) if request.prediction else None


def provider(settings: VerifierSettings) -> Provider:
    return Provider(lambda: ["prediction"], _prepare)
