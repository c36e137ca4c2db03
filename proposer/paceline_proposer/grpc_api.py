"""ProposerService: a handshake, then one reader and one writer for each verifier."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial

from paceline.internal.v1 import draft_pb2 as pb
from paceline_proposer.drafter import Drafter
from paceline_proposer.handshake import Call, Terms, negotiate
from paceline_proposer.metrics import ProposerMetrics
from paceline_proposer.stream import Stream
from paceline_proposer.translators import Translators
from paceline_proposer.worker import Worker
from paceline_services.errors import RequestError, abort, unavailable
from paceline_services.serving.lifecycle import Lifecycle

log = logging.getLogger(__name__)

_REPORT_SECONDS = 1.0


class ProposerApi:
    def __init__(
        self,
        worker: Worker,
        lifecycle: Lifecycle,
        metrics: ProposerMetrics,
        translators: Translators | None = None,
    ) -> None:
        self._translators = translators or Translators()
        self._worker = worker
        self._lifecycle = lifecycle
        self._metrics = metrics

    async def Draft(self, requests: AsyncIterator[pb.DraftRequest], call: Call) -> None:
        """Streams do not hold up a drain: a verifier loses nothing but a cache when one ends."""
        if not self._lifecycle.ready:
            await abort(
                call, unavailable("shutting down" if self._lifecycle.draining else "loading its models")
            )
        try:
            terms = await negotiate(call, self._worker.drafters, self._translators)
        except RequestError as error:
            self._metrics.handshakes.labels("refused").inc()
            log.warning("refused the verifier at %s: %s", call.peer(), error.message)
            await abort(call, error)
        self._metrics.handshakes.labels("accepted").inc()
        log.info("drafting for %s at %s with %s", terms.target, call.peer(), ", ".join(terms.drafters))
        agreement = pb.Agreement(
            drafts=terms.drafters,
            warnings=terms.warnings,
            load=self._load(terms),
            translated=terms.translators,
        )
        await call.write(pb.DraftResponse(agreement=agreement))

        stream = Stream(terms, self._metrics, self._worker.between_steps)
        writer = asyncio.create_task(self._write(call, stream, terms))
        try:
            with self._metrics.streams.track_inprogress():
                while isinstance(message := await call.read(), pb.DraftRequest):
                    self._worker.between_steps(partial(stream.apply, message.work))
        finally:
            writer.cancel()
            self._worker.between_steps(stream.close)
            await asyncio.gather(writer, return_exceptions=True)

    async def _write(self, call: Call, stream: Stream, terms: Terms) -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_REPORT_SECONDS):
                    await stream.has_replies.wait()
            stream.has_replies.clear()
            results = pb.Results(replies=stream.outbox.values(), load=self._load(terms))
            stream.outbox.clear()
            await call.write(pb.DraftResponse(results=results))

    def _load(self, terms: Terms) -> pb.Load:
        steps = {name: each.steps_per_token for name, each in terms.translators.items()}
        drafters = self._worker.drafters.values()
        return pb.Load(
            sessions=sum(len(drafter.sessions) for drafter in drafters),
            costs={drafter.name: _step_cost(drafter, steps.get(drafter.name, 1.0)) for drafter in drafters},
        )


def _step_cost(drafter: Drafter, steps: float) -> pb.StepCost:
    """For one of the target's tokens, which is `steps` of the draft's, in a step and in the context alike."""
    cost = drafter.cost.at([each.session.slots_needed for each in drafter.sessions])
    terms = pb.StepCostTerms(
        weights_seconds=steps * cost.floor,
        row_seconds=steps * cost.per_row,
        cached_token_seconds=steps**2 * cost.per_cached,
        attended_token_seconds=steps**2 * cost.per_attended,
    )
    floor = cost.floor + cost.cached * cost.per_cached
    return pb.StepCost(floor_seconds=steps * floor, row_seconds=steps * cost.row_seconds, terms=terms)
