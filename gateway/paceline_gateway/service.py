"""What the gateway does with a request, whichever API it came through."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import aclosing, contextmanager
from functools import partial

import grpc

from paceline.internal.v1 import verifier_pb2
from paceline.v1 import generation_pb2 as pb
from paceline_gateway.access.keys import Key
from paceline_gateway.access.pacing import Pacer
from paceline_gateway.call import Call
from paceline_gateway.failover.progress import Progress
from paceline_gateway.failover.retry import Failover, RetryState
from paceline_gateway.fleet.link import VerifierLink
from paceline_gateway.fleet.registry import Fleet
from paceline_gateway.fleet.routing import prefix_key
from paceline_gateway.grpc_receivers import Deliver, StreamedMessages, WholeMessage
from paceline_gateway.metrics import GatewayMetrics
from paceline_gateway.receiver import Receiver
from paceline_gateway.verifier_request import prepare
from paceline_services.errors import RequestError, unavailable
from paceline_services.protocol.limits import check_stops
from paceline_services.protocol.validation import validate_detokenize, validate_generate, validate_tokenize
from paceline_services.protocol.versions import newer_field
from paceline_services.serving.lifecycle import Lifecycle
from paceline_services.telemetry.request_records import recording

# The only message that a client gets for an unexpected exception, on either API.
FAULT = "the gateway failed; its log has the cause"


class GatewayService:
    """Validates requests and runs them on verifiers. Raises RequestError; cancelling aborts the request."""

    def __init__(
        self, fleet: Fleet, failover: Failover, lifecycle: Lifecycle, metrics: GatewayMetrics
    ) -> None:
        self._fleet = fleet
        self._failover = failover
        self._lifecycle = lifecycle
        self._metrics = metrics
        self._pacer = Pacer()
        # Per tenant: how many prompts of HTTP prompt lists are running, not counting one for each list.
        self.extra_prompts: Counter[str] = Counter()

    @property
    def ready(self) -> bool:
        return self._lifecycle.ready

    async def generate(self, call: Call, request: pb.GenerateStreamRequest) -> bytes:
        """A serialised GenerateResponse."""
        receiver = WholeMessage(request.sampling, call.charge_answer)
        await self.run(call, request, receiver)
        return await receiver.response()

    async def stream(self, call: Call, request: pb.GenerateStreamRequest, deliver: Deliver) -> None:
        await self.run(call, request, StreamedMessages(request.sampling, call.charge_answer, deliver))

    async def tokenize(self, call: Call, request: pb.TokenizeRequest) -> pb.TokenizeResponse:
        with self._counted(call, request.model) as model:
            await self._pacer.run(request.ByteSize(), partial(validate_tokenize, request))
            prepared = verifier_pb2.TokenizeRequest(request=request, tenant=call.key.tenant)
            prepared.request.model = model
            state = RetryState(request_id=call.request_id, model=model, newer_field=newer_field(request))
            return await self._failover.run(state, lambda link: link.tokenize(prepared, call.seconds_left()))

    async def detokenize(self, call: Call, request: pb.DetokenizeRequest) -> pb.DetokenizeResponse:
        with self._counted(call, request.model) as model:
            await self._pacer.run(request.ByteSize(), partial(validate_detokenize, request))
            prepared = verifier_pb2.DetokenizeRequest(request=request, tenant=call.key.tenant)
            prepared.request.model = model
            state = RetryState(request_id=call.request_id, model=model, newer_field="token_ids")
            return await self._failover.run(
                state, lambda link: link.detokenize(prepared, call.seconds_left())
            )

    def models(self, key: Key) -> list[pb.Model]:
        ready = [status for status in self._fleet.statuses() if status.ready and key.allows(status.model)]
        models = {name: status.model for status in ready for name in status.aliases}
        models |= {status.model: status.model for status in ready}
        return [
            pb.Model(
                id=name,
                max_model_len=min(status.max_model_len for status in ready if status.model == model),
                has_chat_template=all(status.has_chat_template for status in ready if status.model == model),
            )
            for name, model in sorted(models.items())
        ]

    def context_lengths(self, model: str) -> set[int]:
        """Those of its verifiers, which may differ."""
        statuses = self._fleet.statuses()
        return {each.max_model_len for each in statuses if model == each.model or model in each.aliases}

    def model(self, requested: str, key: Key) -> pb.Model:
        name = self._fleet.resolve_model(requested, key)
        for model in self.models(key):
            if model.id == (requested or name):
                return model
        raise unavailable(f"no verifier of {name} is ready; `paceline status` says why")

    async def statuses(self, key: Key) -> list[pb.VerifierStatus]:
        await self._fleet.refresh()
        return [status for status in self._fleet.statuses() if key.allows(status.model)]

    async def run(
        self, call: Call, request: pb.GenerateStreamRequest, receiver: Receiver, prompts_at_once: int = 1
    ) -> None:
        """Generates into `receiver`. `prompts_at_once` is the concurrency of the request's prompt list."""
        arrival = None if receiver.whole else time.monotonic()
        with self._counted(call, request.model) as model:
            await self._pacer.run(request.ByteSize(), partial(validate_generate, request))
            check_stops(request.sampling, prompts_at_once)
            receiver.check(len(request.tokens.ids))  # checked again once a verifier has tokenized the text
            prepared = prepare(request, call.request_id, model, call.key.team)
            prepared.tenant = call.key.tenant
            prepared.prompts_at_once = prompts_at_once
            progress = Progress(prepared, receiver)
            state = RetryState(
                request_id=call.request_id,
                model=model,
                prefix=prefix_key(prepared.request),
                request=request,
                progress=progress,
                newer_field=newer_field(request),
            )
            await self._failover.run(state, partial(self._attempt, call, progress, arrival))

    async def _attempt(
        self, call: Call, progress: Progress, arrival: float | None, link: VerifierLink
    ) -> None:
        """Streams from one verifier until it finishes or fails. With `arrival`, records the TTFT."""
        asked = progress.request_for(link.status.fingerprint)
        try:
            async with aclosing(link.generate(asked, call.seconds_left())) as replies:
                async for reply in replies:
                    if reply.HasField("admitted") and asked.HasField("resume"):
                        self._metrics.resumes.labels(asked.request.model).inc()
                    if arrival is not None and not progress.begun and reply.HasField("response"):
                        seconds = time.monotonic() - arrival
                        self._metrics.time_to_first_token.labels(asked.request.model).observe(seconds)
                    await progress.take(reply)
        except grpc.aio.AioRpcError:
            if not progress.complete:  # a failure after the last message is harmless
                raise

    @contextmanager
    def _counted(self, call: Call, requested_model: str) -> Iterator[str]:
        """Resolves and yields the model's name, then records the outcome in metrics and the log."""
        arrival = time.monotonic()
        model, code = "", grpc.StatusCode.UNKNOWN
        with recording(call.method, call.request_id, call.traceparent) as record:
            try:
                model = self._fleet.resolve_model(requested_model, call.key)
                yield model
                code = grpc.StatusCode.OK
                self._metrics.e2e_latency.labels(call.method, model).observe(time.monotonic() - arrival)
            except RequestError as error:
                code = error.status
                raise
            except asyncio.CancelledError:
                expired = call.seconds_left() == 0
                code = grpc.StatusCode.DEADLINE_EXCEEDED if expired else grpc.StatusCode.CANCELLED
                raise
            finally:
                self._metrics.count_request(call.method, model, call.key.team, code)
                record.fields |= {"model": model, "team": call.key.team, "code": code.name}
