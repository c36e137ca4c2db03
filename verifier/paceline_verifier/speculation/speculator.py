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
from paceline_verifier.speculation.snapshot import Candidate, Order, Progress, Snapshot
from paceline_verifier.speculation.source import DraftSource, Opener, Provider

log = logging.getLogger(__name__)

Openers = Mapping[Provider, Opener]


@dataclass
class _Sources:
    """Of one sequence."""

    openers: Openers
    opened: dict[str, DraftSource] = field(default_factory=dict)


class Speculator:
    """Each round, the loop calls `gather`, `choose`, `step_started`, `step_ended` and `committed`."""

    def __init__(
        self, providers: list[Provider], cost: StepCost, settings: VerifierSettings, metrics: VerifierMetrics
    ) -> None:
        self._providers = providers
        self._cost = cost
        self._settings = settings
        self._metrics = metrics
        self._fixed = settings.speculation_budget == "fixed"
        self._state = policy.State()
        self._calibrations: defaultdict[policy.Kind, Calibration] = defaultdict(Calibration)
        self._sources: dict[Sequence, _Sources] = {}
        self._sat_out: set[Sequence] = set()
        self._waited = 0.0  # seconds, for this round's drafts
        self._token_seconds = 0.0  # what a token would cost without drafts, in the latest step

    def source_names(self) -> set[str]:
        return {name for provider in self._providers for name in provider.names()}

    def prepare(self, request: Request) -> Openers:
        """The work that a request's choices share. It can be long, and may run in any thread."""
        providers = self._providers if request.max_depth else []
        return {provider: opener for provider in providers if (opener := provider.prepare(request))}

    def add(self, sequence: Sequence, openers: Openers) -> None:
        self._sources[sequence] = _Sources(openers)

    def remove(self, sequence: Sequence) -> None:
        if sequence.request.counted:
            cut = sequence.finish_reason not in ("stop", "tool_calls")
            self._state = self._state.after_answer(sequence.produced, cut=cut)
        for source in self._sources.pop(sequence).opened.values():
            source.close()

    async def gather(self, decoding: list[Sequence], prefill_rows: int) -> Collection[Sequence]:
        """Requests the next step's drafts, and waits. Returns the sequences that sit the step out."""
        self._waited = 0.0
        self._open_sources(decoding)
        progress = [self._progress(each, self._merged(each).values) for each in decoding]
        snapshot = self._snapshot(decoding, progress, prefill_rows)
        if not snapshot.candidates:
            self._sat_out = set()
            return ()
        plan = policy.plan(snapshot, self._state)
        _log_changes(snapshot, self._state, plan.state)
        self._state, self._sat_out = plan.state, {decoding[index] for index in plan.sitting_out}

        awaited: dict[DraftSource, asyncio.Future[None]] = {}
        seconds = 0.0
        for order in plan.orders:
            source = self._source_for(order, decoding)
            if order.probe:
                source.calibration.age()
            answered = source.request(order)
            if source.sequence not in self._sat_out:
                awaited[source], seconds = answered, max(seconds, order.seconds)
        if awaited:
            await self._wait(awaited, seconds)
        return self._sat_out

    def choose(self, plan: Mapping[Sequence, int], spare_rows: int) -> dict[Sequence, Draft]:
        """The nodes that are worth verifying beside the plan's rows, at most `spare_rows` in all."""
        decoding = [each for each in plan if each.decoding]
        drafts = [self._merged(each) for each in decoding]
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
        if nodes := sum(len(draft.tree) for draft in drafts.values()):
            cost, rows = self._cost_at(plan), sum(plan.values())
            self._metrics.spent.inc(max(0.0, cost.seconds(rows + nodes) - cost.seconds(rows)))
            self._token_seconds = self._cost_at(drafts).seconds(len(drafts)) / len(drafts)
        running = list(plan)
        self._open_sources(running)
        progress = [self._progress(each, sampling=plan[each] == each.uncached) for each in running]
        for order in policy.plan_ahead(self._snapshot(running, progress), self._state, seconds):
            source = self._source_for(order, running)
            source.request_ahead(order, drafts.get(source.sequence, Draft()).tree)

    def step_ended(self, seconds: float) -> None:
        self._state = self._state.after_step(seconds, self._settings.max_draft_wait)

    def committed(self, sequence: Sequence, tokens: list[int]) -> None:
        for source in self._sources[sequence].opened.values():
            source.on_commit(tokens)
        self._metrics.saved.inc((len(tokens) - 1) * self._token_seconds)

    def _open_sources(self, sequences: list[Sequence]) -> None:
        """Every round, because a proposer may bring a new draft at any time."""
        names = {provider: provider.names() for provider in self._providers}
        for sequence in sequences:
            request, sources = sequence.request, self._sources[sequence]
            for provider, opener in sources.openers.items():
                for name in names[provider]:
                    if name not in sources.opened and request.may_use(name):
                        calibration = self._calibrations[name, request.sampling.greedy]
                        sources.opened[name] = opener(name, sequence, calibration)

    def _usable(self, sequence: Sequence) -> Collection[DraftSource]:
        return self._sources[sequence].opened.values() if sequence.max_depth else ()

    def _merged(self, sequence: Sequence) -> Draft:
        guesses = [source.propose() for source in self._usable(sequence)]
        return merge(guesses, sequence.max_depth, keep_all=self._fixed) if guesses else Draft()

    def _progress(
        self, sequence: Sequence, values: tuple[float, ...] = (), sampling: bool = True
    ) -> Progress:
        return Progress(
            length=len(sequence.tokens),
            produced=sequence.produced,
            remaining=sequence.remaining,
            max_depth=sequence.max_depth,
            prefilled=len(sequence.request.prompt) - (sequence.cached_tokens or 0),
            greedy=sequence.request.sampling.greedy,
            sampling=sampling,
            sat_out=sequence in self._sat_out,
            values=values,
        )

    def _snapshot(
        self, sequences: list[Sequence], progress: list[Progress], prefill_rows: int = 0
    ) -> Snapshot:
        candidates = [
            Candidate(
                index=index,
                sequence=progress[index],
                draft=source.name,
                offer=offer,
                acceptance=source.calibration.first_child_rate,
                lasting_acceptance=source.calibration.lasting_rate,
                calibration=source.calibration.table,
            )
            for index, sequence in enumerate(sequences)
            for source in self._usable(sequence)
            if (offer := source.offer())
        ]
        return Snapshot(self._settings, self._cost_at(sequences), progress, candidates, prefill_rows)

    def _cost_at(self, sequences: Collection[Sequence]) -> StepCost:
        return self._cost.at([each.table.cached for each in sequences])

    def _source_for(self, order: Order, sequences: list[Sequence]) -> DraftSource:
        return self._sources[sequences[order.candidate.index]].opened[order.candidate.draft]

    async def _wait(self, awaited: Mapping[DraftSource, asyncio.Future[None]], seconds: float) -> None:
        start = time.monotonic()
        await asyncio.wait(awaited.values(), timeout=seconds)
        self._waited = time.monotonic() - start
        self._metrics.draft_wait.observe(self._waited)
        self._metrics.spent.inc(self._waited)
        for source in awaited:
            source.on_wait_over()


def _log_changes(snapshot: Snapshot, before: policy.State, after: policy.State) -> None:
    for kind in before.useless ^ after.useless:
        draft, requests = kind[0], "greedy requests" if kind[1] else "sampled requests"
        if kind in after.useless:
            percent = 100 * next(each.acceptance for each in snapshot.candidates if each.kind == kind)
            message = "the draft %s is rarely right (%.0f%%) for %s; drafting backs off until it improves"
            log.warning(message, draft, percent, requests)
        else:
            log.info("the draft %s has improved for %s; drafting resumes", draft, requests)
