"""What every source currently guesses for one sequence."""

from collections import defaultdict
from collections.abc import Callable

from paceline_engine.drafting.calibration import Calibration
from paceline_engine.tree import Tree
from paceline_verifier.request import GRAMMAR, LOOKUP, PREDICTION
from paceline_verifier.sequence import Sequence
from paceline_verifier.speculation.budget import second_chance
from paceline_verifier.speculation.draft import Draft, Guess, merge
from paceline_verifier.speculation.remote.link import ProposerLink
from paceline_verifier.speculation.remote.session import Session
from paceline_verifier.speculation.sources.lookup import Lookup

# By source, and by whether sampling is greedy: a probability means something else with noise in it.
Calibrations = defaultdict[tuple[str, bool], Calibration]


class Guesses:
    def __init__(self, sequence: Sequence, calibrations: Calibrations, *, lookup: bool) -> None:
        self.sequence = sequence
        self._calibrations = calibrations
        request = sequence.request
        self._lookups: dict[str, Lookup] = {}
        if lookup and request.may_use(LOOKUP):
            self._lookups[LOOKUP] = Lookup(index=request.prompt_index)
        if request.prediction and request.may_use(PREDICTION):
            self._lookups[PREDICTION] = Lookup(
                request.prediction, len(request.prompt), request.prediction_index
            )
        self._found: dict[str, Tree] = {}
        self._forced: list[int] = []
        self.sessions: dict[str, Session] = {}
        self.rested = False  # it sat out the last step, to let its draft arrive

    def calibration(self, source: str) -> Calibration:
        return self._calibrations[source, self.sequence.request.sampling.greedy]

    def session(self, draft: str) -> Session | None:
        session = self.sessions.get(draft)
        return None if session is None or session.ended else session

    def session_on(self, draft: str, link: ProposerLink, open_session: Callable[[], Session]) -> Session:
        session = self.session(draft)
        if session and session.link is link:
            return session
        if session:
            session.end()
        self.sessions[draft] = open_session()
        return self.sessions[draft]

    def look_up(self) -> None:
        tokens, depth = self.sequence.tokens, self.sequence.max_depth
        self._found = {source: lookup.guess(tokens, depth) for source, lookup in self._lookups.items()}
        grammar = self.sequence.processors.grammar
        self._forced = (
            list(grammar.forced[:depth]) if grammar and self.sequence.request.may_use(GRAMMAR) else []
        )

    def merged(self, *, keep_all: bool) -> Draft:
        guesses = [
            Guess(source, tree, self.calibration(source).chances(tree), yields=True)
            for source, tree in self._found.items()
        ]
        if count := len(self._forced):
            chain = Tree(tuple(self._forced), tuple(range(-1, count - 1)), (1.0,) * count)
            guesses.insert(0, Guess(GRAMMAR, chain, chain.probabilities))
        for source, session in self.sessions.items():
            calibration, tree = self.calibration(source), session.tree
            if session.drawn_from:
                # From the shape alone. Ranking draws by what was drawn would bias the output.
                rate = calibration.first_child_rate
                chances = [
                    rate if tree.parents.index(parent) == node else second_chance(rate)
                    for node, parent in enumerate(tree.parents)
                ]
                guesses.append(Guess(source, tree, chances, session.drawn_from))
            else:
                guesses.append(Guess(source, tree, calibration.chances(tree)))
        return merge(guesses, self.sequence.max_depth, keep_all=keep_all)

    def follow(self, committed: list[int]) -> None:
        """Learns how right each source was, and moves its tree on."""
        for source, tree in self._found.items():
            self.calibration(source).observe(tree, committed)
        self._found, self._forced = {}, []
        for source, session in self.sessions.items():
            self.calibration(source).observe(session.tree, committed)
            session.follow(committed)

    def end(self) -> None:
        for session in self.sessions.values():
            session.end()
