"""Gets each step's drafts: shows the policy a snapshot, carries out its orders, and merges the guesses."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from paceline_engine.cost import StepCost
from paceline_engine.drafting.calibration import Calibration
from paceline_verifier.metrics import VerifierMetrics
from paceline_verifier.request import Request
from paceline_verifier.sequence import Sequence
from paceline_verifier.settings import VerifierSettings
from paceline_verifier.speculation import budget, policy
from paceline_verifier.speculation.draft import Draft, merge
from paceline_verifier.speculation.ledger import Ledger
from paceline_verifier.speculation.snapshot import Candidate, Quote, SequenceState, Snapshot
from paceline_verifier.speculation.source import DraftSource, ModelSource, Provider, SourceFactory

log = logging.getLogger(__name__)

SourceFactories = Mapping[Provider, SourceFactory]
_Quotes = dict[tuple[int, str], tuple[ModelSource, Quote]]  # by the sequence's index and the source's name


@dataclass
class _Sources:
    """Of one sequence."""

    factories: SourceFactories
    opened: dict[str, DraftSource] = field(default_factory=dict)


class Speculator:
    """Each round, the loop calls `gather`, `choose`, `step_started`, `step_ended` and `committed`."""

    def __init__(
        self,
        providers: list[Provider],
        cost: StepCost,
        vocabulary_size: int,
        settings: VerifierSettings,
        metrics: VerifierMetrics,
    ) -> None:
        self._providers = providers
        self._cost = cost
        self._vocabulary_size = vocabulary_size
        self._settings = settings
        self._metrics = metrics
        self._fixed = settings.speculation_budget == "fixed"
        self._state = policy.State.at_start(settings.max_draft_wait)
        self._calibrations: defaultdict[policy.Kind, Calibration] = defaultdict(Calibration)
        self._sources: dict[Sequence, _Sources] = {}
        self._drafts: dict[Sequence, Draft] = {}  # this round's, as far as they have been merged
        self._waited = 0.0  # seconds, for this round's drafts
        self._token_seconds = 0.0  # what a token would cost without drafts, in the latest step
        self.ledger = Ledger()

    def source_names(self) -> set[str]:
        return {name for provider in self._providers for name in provider.names()}

    def prepare(self, request: Request) -> SourceFactories:
        """The work that a request's choices share. It can be long, and may run in any thread."""
        providers = self._providers if request.max_depth else []
        return {provider: factory for provider in providers if (factory := provider.prepare(request))}

    def add(self, sequence: Sequence, factories: SourceFactories) -> None:
        self._sources[sequence] = _Sources(factories)

    def remove(self, sequence: Sequence) -> None:
        if sequence.request.counted:
            cut = sequence.finish_reason not in ("stop", "tool_calls")
            self._state = self._state.after_answer(sequence.produced, cut=cut)
        self._drafts.pop(sequence, None)
        self.ledger.close(sequence)
        for source in self._sources.pop(sequence).opened.values():
            source.close()

    async def gather(self, decoding: list[Sequence], prefill_rows: int) -> None:
        """Requests the next step's drafts from draft models, and waits for them."""
        self._waited, self._drafts = 0.0, {}
        self._open_sources(decoding)
        if not (quotes := self._quotes(decoding)):
            return
        for (_, name), (_, quote) in quotes.items():
            self.ledger.quoted(name, quote.cost.floor, quote.overhead)
        self._drafts = {each: self._merged(each) for each in decoding}
        states = [_state_of(each, draft.values) for each, draft in self._drafts.items()]
        snapshot, before = self._snapshot(decoding, states, quotes, prefill_rows), self._state
        orders, self._state = policy.plan(snapshot, before)
        _log_changes(snapshot, before, self._state)
        if not orders:
            return

        awaited = {}
        for order in orders:
            source, _ = quotes[order.candidate.index, order.candidate.draft]
            if order.probe:
                source.calibration.age()
            awaited[source] = source.request(order)
        start = time.monotonic()
        await asyncio.wait(awaited.values(), timeout=max(order.seconds for order in orders))
        for source, reply in awaited.items():
            if source.uses_pages:
                await reply
        self._waited, self._drafts = time.monotonic() - start, {}
        self._metrics.draft_wait.observe(self._waited)
        self._metrics.spent.inc(self._waited)
        share = self._waited / len(awaited)
        for source, reply in awaited.items():
            self.ledger.waited(source.sequence, source.name, share, in_vain=not reply.done())
            source.on_wait_over()

    def choose(self, plan: Mapping[Sequence, int], spare_rows: int) -> dict[Sequence, Draft]:
        """The nodes that are worth verifying beside the plan's rows, at most `spare_rows` in all."""
        decoding = [each for each in plan if each.decoding]
        drafts = [self._drafts.get(each) or self._merged(each) for each in decoding]
        values = [draft.values for draft in drafts]
        if not any(values):
            return {}
        cost, rows = self._cost_at(plan), sum(plan.values())
        batch = [*values, *[()] * (rows - len(values))]
        rate = 0.0 if self._fixed else budget.best_yield(batch, cost, self._waited).rate
        counts = budget.share_rows(values, cost, rate, rows, spare_rows)
        return {each: draft.first(count) for each, draft, count in zip(decoding, drafts, counts, strict=True)}

    def step_started(
        self, plan: Mapping[Sequence, int], drafts: Mapping[Sequence, Draft], seconds: float
    ) -> None:
        """Sets draft models to work while the step runs, which should take `seconds`."""
        self._price_step(plan, drafts)
        running = list(plan)
        self._open_sources(running)
        quotes = self._quotes(running)
        if not any(policy.may_work_ahead(quote, self._settings) for _, quote in quotes.values()):
            return
        states = [_state_of(each, gets_token=plan[each] == each.uncached) for each in running]
        for order in policy.plan_ahead(self._snapshot(running, states, quotes), self._state, seconds):
            source, _ = quotes[order.candidate.index, order.candidate.draft]
            source.request_ahead(order, drafts.get(source.sequence, Draft()).tree)

    def step_ended(self, seconds: float) -> None:
        self._state = self._state.after_step(seconds, self._settings.max_draft_wait)

    def committed(self, sequence: Sequence, tokens: list[int]) -> None:
        for source in self._sources[sequence].opened.values():
            try:
                source.on_commit(tokens)
            except Exception:
                self._drop(source)
        self._metrics.saved.inc((len(tokens) - 1) * self._token_seconds)

    def _price_step(self, plan: Mapping[Sequence, int], drafts: Mapping[Sequence, Draft]) -> None:
        """Estimates what a token of this step would cost without drafts, and what the drafts' rows add."""
        decoding = [each for each in plan if each.decoding]
        if not (speculating := [each for each in decoding if each.request.max_depth]):
            return
        self._token_seconds = self._cost_at(decoding).seconds(len(decoding)) / len(decoding)
        node_seconds = 0.0
        if nodes := sum(len(draft.tree) for draft in drafts.values()):
            cost, rows = self._cost_at(plan), sum(plan.values())
            added = max(0.0, cost.seconds(rows + nodes) - cost.seconds(rows))
            self._metrics.spent.inc(added)
            node_seconds = added / nodes
        self.ledger.step_started(speculating, self._token_seconds, node_seconds)

    def _open_sources(self, sequences: list[Sequence]) -> None:
        """Every round, because a proposer may bring a new draft at any time."""
        names = {provider: provider.names() for provider in self._providers}
        for sequence in sequences:
            request, sources = sequence.request, self._sources[sequence]
            for provider, factory in sources.factories.items():
                for name in names[provider]:
                    if name not in sources.opened and request.may_use(name):
                        calibration = self._calibrations[name, request.sampling.greedy]
                        sources.opened[name] = factory(name, sequence, calibration)

    def _usable(self, sequence: Sequence) -> Collection[DraftSource]:
        return self._sources[sequence].opened.values() if sequence.max_depth else ()

    def _merged(self, sequence: Sequence) -> Draft:
        guesses = []
        for source in self._usable(sequence):
            try:
                guess = source.propose()
                if not all(0 <= token < self._vocabulary_size for token in guess.tree.tokens):
                    raise ValueError("it guessed a token that the model lacks")
                guesses.append(guess)
            except Exception:
                self._drop(source)
        return merge(guesses, sequence.max_depth, keep_all=self._fixed) if guesses else Draft()

    def _drop(self, source: DraftSource) -> None:
        """Replaces a source that has raised with one that never guesses."""
        log.exception(
            "request %s goes on without the draft source %s", source.sequence.request.id, source.name
        )
        source.close()
        idle = DraftSource(source.name, source.sequence, source.calibration)
        self._sources[source.sequence].opened[source.name] = idle

    def _quotes(self, sequences: list[Sequence]) -> _Quotes:
        return {
            (index, source.name): (source, quote)
            for index, sequence in enumerate(sequences)
            for source in self._usable(sequence)
            if isinstance(source, ModelSource) and (quote := source.quote())
        }

    def _snapshot(
        self, sequences: list[Sequence], states: list[SequenceState], quotes: _Quotes, prefill_rows: int = 0
    ) -> Snapshot:
        candidates = [
            Candidate(
                index=index,
                sequence=states[index],
                draft=source.name,
                quote=quote,
                acceptance=source.calibration.first_child_rate,
                lasting_acceptance=source.calibration.lasting_rate,
                calibration=source.calibration.table,
            )
            for (index, _), (source, quote) in quotes.items()
        ]
        return Snapshot(self._settings, self._cost_at(sequences), states, candidates, prefill_rows)

    def _cost_at(self, sequences: Collection[Sequence]) -> StepCost:
        return self._cost.at([each.table.cached for each in sequences])


def _state_of(sequence: Sequence, values: tuple[float, ...] = (), gets_token: bool = True) -> SequenceState:
    return SequenceState(
        produced=sequence.produced,
        remaining=sequence.remaining,
        max_depth=sequence.max_depth,
        greedy=sequence.request.sampling.greedy,
        gets_token=gets_token,
        values=values,
    )


def _log_changes(snapshot: Snapshot, before: policy.State, after: policy.State) -> None:
    for kind in before.useless ^ after.useless:
        draft, requests = kind[0], "greedy requests" if kind[1] else "sampled requests"
        if kind in after.useless:
            percent = 100 * next(each.acceptance for each in snapshot.candidates if each.kind == kind)
            message = "the draft %s is rarely right (%.0f%%) for %s; drafting backs off until it improves"
            log.warning(message, draft, percent, requests)
        else:
            log.info("the draft %s has improved for %s; drafting resumes", draft, requests)
