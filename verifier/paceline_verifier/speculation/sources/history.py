"""What followed the same tokens in earlier prompts and answers under the request's cache salt."""

from dataclasses import dataclass, field
from functools import partial

from paceline_engine.drafting.calibration import Calibration
from paceline_engine.tree import Tree
from paceline_verifier.request import HISTORY, Request
from paceline_verifier.sequence import Sequence
from paceline_verifier.settings import VerifierSettings
from paceline_verifier.speculation.history.recorder import Recorder
from paceline_verifier.speculation.history.rejoining import REACH, Follower
from paceline_verifier.speculation.history.segment import Match, search
from paceline_verifier.speculation.history.store import Exchange, Store, salt_key
from paceline_verifier.speculation.history.voting import vote
from paceline_verifier.speculation.source import DraftSource, Provider, SourceFactory

_MATCHES = 12  # that vote on a tree


@dataclass(frozen=True)
class _Shared:
    """By a request's choices."""

    store: Store
    recorder: Recorder
    salt: bytes
    answers: set[tuple[int, ...]] = field(default_factory=set)  # those recorded


class History(DraftSource):
    secondary = False  # no draft model has read this text

    def __init__(self, shared: _Shared, name: str, sequence: Sequence, calibration: Calibration) -> None:
        super().__init__(name, sequence, calibration)
        self._shared = shared
        self._follower = Follower()

    def tree(self) -> Tree:
        tokens, depth = self.sequence.tokens, self.sequence.max_depth
        segments = self._shared.store.segments(self._shared.salt)
        matches = self._follower.extend(tokens, search(segments, tokens, depth + REACH, _MATCHES))
        return vote(matches, depth) if matches and not self._lookup_knows(matches) else Tree()

    def close(self) -> None:
        """A cancelled answer is recorded as far as it got. One that failed is not: it may be resumed."""
        sequence, request, shared = self.sequence, self.sequence.request, self._shared
        answer = tuple(sequence.tokens[len(request.prompt) :])
        if answer and sequence.finish_reason and not sequence.failure and answer not in shared.answers:
            known = bool(shared.answers)
            shared.answers.add(answer)
            shared.recorder.record(Exchange(request.tenant, shared.salt, request.prompt, answer, known))

    def _lookup_knows(self, matches: list[Match]) -> bool:
        """Whether the best matches are text that this request has too, such as its system prompt.

        The merge would take the same guess from both sources for two pieces of evidence.
        """
        if not self.sequence.lookup:
            return False
        length, chain = self.sequence.lookup.continuation(self.sequence.tokens, self.sequence.max_depth)
        longest = matches[0].length
        best = (each.continuation for each in matches if each.length == longest)
        return (
            bool(chain)
            and length >= longest
            and all(tokens[: len(chain)] == chain[: len(tokens)] for tokens in best)
        )


def provider(settings: VerifierSettings) -> Provider | None:
    if not settings.draft_history:
        return None
    store = Store(settings.draft_history_tokens)
    recorder = Recorder(store)

    def prepare(request: Request) -> SourceFactory:
        return partial(History, _Shared(store, recorder, salt_key(request.cache_salt)))

    return Provider(lambda: [HISTORY], prepare)
