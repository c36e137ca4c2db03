"""A verifier without a model, and a real gateway in front of some."""

import asyncio
import uuid
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from types import SimpleNamespace

from paceline.internal.v1 import verifier_pb2, verifier_pb2_grpc
from paceline.v1 import generation_pb2 as pb
from paceline.v1 import generation_pb2_grpc
from paceline_gateway.app import Gateway
from paceline_gateway.settings import GatewaySettings
from paceline_services.errors import abort
from paceline_services.network.transport import open_channel
from paceline_services.protocol.versions import REQUEST_VERSION
from paceline_services.serving.server import serving
from paceline_services.settings import ServerSettings
from tests.services.eventually import eventually

# What a FakeVerifier reports of its speculation.
STATS = {"rounds": 1, "drafted_tokens": 2, "accepted_tokens": 1}


class FakeVerifier:
    """Answers with `words`, texts or choices, one a message. After `pause_after` of them it waits for
    `resume`, and after `fail_after` of them it ends the call with `error`, if there is one.

    Only with a `fingerprint` does it report a request as admitted, and can it resume one.
    """

    def __init__(self, model="tiny", *, words=("one", " two", " three"), error=None, fail_after=0, **status):
        self.status = pb.VerifierStatus(**{"model": model, "ready": True, "max_model_len": 128, **status})
        self.words = words
        self.error = error
        self.fail_after = fail_after
        self.pause_after = None
        self.resume = asyncio.Event()
        self.requests = []
        self.deadlines = []
        self.open_calls = 0
        self.instance = uuid.uuid4().hex
        self.queued = False
        self.places = 0
        self.frozen = False
        self.request_version = REQUEST_VERSION

    def attach(self, server):
        server.add_servicer(
            self,
            verifier_pb2_grpc.add_VerifierServiceServicer_to_server,
            verifier_pb2.DESCRIPTOR.services_by_name["VerifierService"],
        )
        return self

    async def run(self):
        pass

    async def Generate(self, request, context):
        self.requests.append(request)
        self.deadlines.append(context.time_remaining())
        self.open_calls += 1
        try:
            if self.status.fingerprint:
                admitted = verifier_pb2.Admitted(fingerprint=self.status.fingerprint)
                await context.write(verifier_pb2.GenerateResponse(admitted=admitted, queued=self.queued))
            delivered = sum(len(each.token_ids) for each in request.resume.choices)
            for index, word in list(enumerate(self.words))[delivered:]:
                if index == self.pause_after:
                    await self.resume.wait()
                if self.error and index == self.fail_after:
                    await self.fail(context)
                choice = pb.Choice(text=word, token_ids=[index]) if isinstance(word, str) else word
                part = pb.GenerateStreamResponse(choices=[choice])
                if index == len(self.words) - 1:
                    self._finish(part, request.request.speculation)
                await context.write(verifier_pb2.GenerateResponse(response=part))
        finally:
            self.open_calls -= 1

    async def fail(self, context):
        await abort(context, self.error)

    def _finish(self, part, speculation):
        part.choices[0].finish_reason = part.choices[0].finish_reason or pb.FINISH_REASON_LENGTH
        part.usage.CopyFrom(pb.Usage(prompt_tokens=5, completion_tokens=len(self.words)))
        if speculation.enabled or not speculation.HasField("enabled"):
            part.speculation.CopyFrom(pb.SpeculationStats(**STATS))

    async def Tokenize(self, request, context):
        if self.frozen:
            await self.resume.wait()
        if self.error:
            await abort(context, self.error)
        ids = request.request.prompt.encode()
        return verifier_pb2.TokenizeResponse(response=pb.TokenizeResponse(token_ids=list(ids)))

    async def Detokenize(self, request, context):
        text = "".join(map(chr, request.request.token_ids))
        return verifier_pb2.DetokenizeResponse(response=pb.DetokenizeResponse(text=text))

    async def GetStatus(self, request, context):
        if self.frozen:
            await self.resume.wait()
        return verifier_pb2.GetStatusResponse(
            status=self.status,
            instance=self.instance,
            places=self.places,
            request_version=self.request_version,
        )


def paused():
    """A verifier that waits for `resume` after its first word."""
    fake = FakeVerifier()
    fake.pause_after = 1
    return fake


@asynccontextmanager
async def gateway_over(*fakes, poll_interval=0.02, drain_timeout=30, **settings):
    """Yields the running `gateway`, a `stub` to it, its `url` and `stop`, and the `addresses` and `stops` of
    the verifiers."""
    async with AsyncExitStack() as stack:
        addresses, stops = [], []
        for fake in fakes:
            own = await stack.enter_async_context(AsyncExitStack())
            addresses.append((await own.enter_async_context(serving(fake.attach, ServerSettings()))).address)
            stops.append(own.aclose)
        settings = GatewaySettings(verifiers=tuple(addresses), poll_interval=poll_interval, **settings)
        front = await stack.enter_async_context(AsyncExitStack())
        server = ServerSettings(drain_timeout=drain_timeout)
        gateway = await front.enter_async_context(serving(partial(Gateway, settings), server))
        channel = await stack.enter_async_context(open_channel(gateway.address))
        await eventually(
            lambda: sum(bool(each.model) for each in gateway.service.fleet.statuses()) == len(fakes)
        )
        stub = generation_pb2_grpc.GenerationServiceStub(channel)
        yield SimpleNamespace(
            gateway=gateway,
            stub=stub,
            url=gateway.service.http_url,
            stop=front.aclose,
            addresses=addresses,
            stops=stops,
        )
