"""Real gateways, verifiers and proposers, inside the test's own process and on free ports."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from unittest.mock import patch

import grpc
import pytest

from paceline.v1 import generation_pb2 as pb
from paceline.v1 import generation_pb2_grpc
from paceline_engine.cost import StepCost
from paceline_engine.settings import EngineSettings
from paceline_gateway.app import Gateway
from paceline_gateway.settings import GatewaySettings
from paceline_proposer.app import Proposer
from paceline_proposer.settings import ProposerSettings
from paceline_services.network.transport import open_channel
from paceline_services.serving.server import serving
from paceline_services.settings import ServerSettings
from paceline_verifier.app import Verifier
from paceline_verifier.settings import VerifierSettings
from tests.services.eventually import eventually


class PinnedCost(StepCost):
    """A cost model that learns nothing, so that the machine's speed and load decide nothing."""

    def observe(self, *step, **details):
        pass


# Drafting does not pay with tiny models, so services report the costs of a pair for which it does. Nothing
# runs slower. The seconds are this many so that real delays are negligible, and no draft misses its deadline.
LARGE_TARGET = PinnedCost(floor=1000.0, per_row=1000.0 / 64)
SMALL_DRAFT = PinnedCost(floor=2.0, per_row=2.0 / 16)

_ONLY_AWAITED_DRAFTS = {"prompt_lookup": False, "speculate_ahead": "off", "num_speculative_tokens": 4}
DRAFTS_PAY = {"step_cost": LARGE_TARGET, "max_draft_wait": 600.0}
ADAPTIVE_POLICY = _ONLY_AWAITED_DRAFTS | DRAFTS_PAY
FIXED_POLICY = _ONLY_AWAITED_DRAFTS | {"speculation_budget": "fixed", "max_draft_wait": 20.0}
# One KV page of a tiny Llama in fp32.
TINY_PAGE_BYTES = 2 * 2 * (16 + 16) * 32 * 4


def engine(**changes):
    """One thread, so that services do not compete; unrounded drafts, so that a model agrees with itself."""
    return replace(EngineSettings(device="cpu", threads=1, quantization="none"), **changes)


@asynccontextmanager
async def _started(service, settings, port=0, step_cost=None):
    """`step_cost` replaces the cost that the service would measure."""
    pinned = patch(f"{service.__module__}.measure_cost", return_value=step_cost)
    async with AsyncExitStack() as exits:
        with pinned if step_cost else nullcontext():
            server = ServerSettings(grpc_port=port, drain_timeout=0)
            running = await exits.enter_async_context(serving(partial(service, settings), server))
            await running.wait_ready()
        yield running


def proposer(*models, port=0, step_cost=None, **engine_changes):
    settings = ProposerSettings(models=models, engine=engine(**engine_changes))
    return _started(Proposer, settings, port, step_cost)


@asynccontextmanager
async def verifier(model, *proposers, wait_for=pb.PROPOSER_STATE_READY, step_cost=None, **settings):
    """`proposers` are addresses, or have one. Yields once all are in the state `wait_for`, if any."""
    addresses = tuple(getattr(each, "address", each) for each in proposers)
    settings = VerifierSettings(model=model, proposers=addresses, **({"engine": engine()} | settings))
    async with _started(Verifier, settings, step_cost=step_cost) as running:
        if wait_for is not None:
            await eventually(lambda: proposer_states(running) == [wait_for] * len(addresses))
        yield running


def proposer_states(running):
    return [status.state for status in running.service.api.loaded.proposers.statuses()]


def metric(running, name, **labels):
    """The sum of a service's samples `paceline_<name>` that have these labels. The name must exist."""
    samples = [
        sample
        for family in running.registry.collect()
        for sample in family.samples
        if sample.name == f"paceline_{name}"
    ]
    assert samples, f"no metric is named paceline_{name}"
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def request(prompt, kind=pb.GenerateRequest, *, speculation=None, **options):
    """Greedy and 24 tokens, unless `options` say otherwise; None leaves an option unset.

    `prompt` is text, ids or a Chat. `speculation` is False for none, or a dict of SpeculationOptions.
    """
    sampling = {"temperature": 0, "max_tokens": 24}
    sampling |= {
        name: options.pop(name) for name in [*options] if name in pb.SamplingOptions.DESCRIPTOR.fields_by_name
    }
    if isinstance(prompt, str):
        options["prompt"] = prompt
    elif isinstance(prompt, pb.Chat):
        options["chat"] = prompt
    else:
        options["tokens"] = pb.TokenIds(ids=prompt)
    if "prediction" in options:
        options["prediction"] = pb.Prediction(content=options["prediction"])
    return kind(
        sampling=sampling, speculation={"enabled": False} if speculation is False else speculation, **options
    )


@dataclass(frozen=True)
class Answer:
    tokens: list
    text: str
    finish_reason: int
    usage: pb.Usage
    speculation: pb.SpeculationStats

    @property
    def output(self):
        """All that speculation must leave as it is."""
        return (
            self.tokens,
            self.text,
            self.finish_reason,
            self.usage.prompt_tokens,
            self.usage.completion_tokens,
        )


class Client:
    """Its methods take the arguments of `request`."""

    def __init__(self, channel):
        self.stub = generation_pb2_grpc.GenerationServiceStub(channel)

    async def generate(self, prompt, **options):
        whole = await self.stub.Generate(request(prompt, **options))
        (choice,) = whole.choices
        return Answer(
            list(choice.token_ids), choice.text, choice.finish_reason, whole.usage, whole.speculation
        )

    async def plain(self, prompt, **options):
        return await self.generate(prompt, **(options | {"speculation": False}))

    async def together(self, prompts, **options):
        return await asyncio.gather(*(self.generate(prompt, **options) for prompt in prompts))

    def stream(self, prompt, **options):
        return self.stub.GenerateStream(request(prompt, pb.GenerateStreamRequest, **options))

    async def status(self):
        """That of each verifier."""
        return list((await self.stub.GetStatus(pb.GetStatusRequest())).verifiers)


class Stack(Client):
    def __init__(self, channel, gateway, verifiers):
        super().__init__(channel)
        self.gateway = gateway
        self.verifiers = verifiers
        self.verifier = verifiers[0]
        self.proposer = None  # set by `serve`

    def metric(self, name, **labels):
        """Of the first verifier."""
        return metric(self.verifier, name, **labels)


@asynccontextmanager
async def gateway(*verifiers, **settings):
    settings = GatewaySettings(
        verifiers=tuple(each.address for each in verifiers), poll_interval=0.1, **settings
    )
    async with _started(Gateway, settings) as running, open_channel(running.address) as channel:
        await eventually(
            lambda: sum(each.ready for each in running.service.fleet.statuses()) == len(verifiers)
        )
        yield Stack(channel, running, verifiers)


@asynccontextmanager
async def serve(target, *drafts, proposers=(), draft_engine=None, **settings):
    """A gateway, a verifier with these settings, and one proposer for `drafts` beside any `proposers`."""
    async with AsyncExitStack() as exits:
        options = {"step_cost": SMALL_DRAFT if settings.get("step_cost") else None} | (draft_engine or {})
        own = [await exits.enter_async_context(proposer(*drafts, **options))] if drafts else []
        running = await exits.enter_async_context(verifier(target, *own, *proposers, **settings))
        stack = await exits.enter_async_context(gateway(running))
        stack.proposer = own[0] if own else None
        yield stack


def drafting(target, *drafts, **settings):
    """`serve`, with the adaptive policy that users run, at step costs that make drafting pay."""
    return serve(target, *drafts, **(ADAPTIVE_POLICY | settings))


def fixed_drafting(target, *drafts, **settings):
    """`serve`, with a full tree from every source in every round, right or wrong.

    For tests that count rounds or nodes, or that need a poor draft to be asked again and again.
    """
    return serve(target, *drafts, **(FIXED_POLICY | settings))


async def failure(call):
    with pytest.raises(grpc.aio.AioRpcError) as raised:
        await call
    return raised.value
