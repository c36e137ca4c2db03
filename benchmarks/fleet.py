"""What sizes a fleet: how fast one proposer serves many verifiers, and what an idle link costs."""

import asyncio
import statistics
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import click
import grpc
import psutil
from prometheus_client import CollectorRegistry

from benchmarks import workloads
from benchmarks.processes import services
from benchmarks.tables import header, row
from paceline.internal.v1 import draft_pb2, verifier_pb2, verifier_pb2_grpc
from paceline.v1 import generation_pb2 as pb
from paceline_cli.commands.up import DEFAULT_DRAFT
from paceline_engine.loading.checkpoint import Checkpoint
from paceline_engine.settings import EngineSettings
from paceline_verifier.metrics import VerifierMetrics
from paceline_verifier.speculation.remote.handshake import Target
from paceline_verifier.speculation.remote.link import ProposerLink
from paceline_verifier.speculation.remote.proposers import Proposers

_SESSIONS = (1, 2, 4, 8, 16)
# About what a verifier on two cores asks for, and commits, in a round.
_TREE = draft_pb2.TreeLimits(max_depth=4, max_nodes=5, max_children=3)
_CONTEXT, _COMMITTED, _ROUNDS = 256, 3, 40
_IDLE_SECONDS = 10


@asynccontextmanager
async def draft_streams(address: str, target: Target, count: int) -> AsyncIterator[list[ProposerLink]]:
    """The verifier's own end of that many streams, past their handshakes."""
    metrics = VerifierMetrics(CollectorRegistry(), target.name)
    pools = [Proposers(target, 2.0, metrics) for _ in range(count)]
    tasks = [asyncio.create_task(pool.follow(address, "")) for pool in pools]
    try:
        while len(links := [link for pool in pools if (link := pool.choose(DEFAULT_DRAFT))]) < count:  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        yield links
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


async def tree_seconds(link: ProposerLink, text: list[int]) -> list[float]:
    """Asks for one tree after another. The first, which includes the prefill, does not count."""
    replies: asyncio.Queue[draft_pb2.TreeReply | None] = asyncio.Queue()
    session, known, seconds = link.open(replies.put_nowait), 0, []
    for length in range(_CONTEXT, _CONTEXT + _COMMITTED * _ROUNDS, _COMMITTED):
        request = draft_pb2.TreeRequest(
            session=session, known_length=known, tokens=text[known:length], limits=_TREE
        )
        if not known:
            request.open.CopyFrom(draft_pb2.SessionOptions(draft=DEFAULT_DRAFT, top_p=1))
        start, known = time.perf_counter(), length
        link.send(request)
        if not (reply := await replies.get()) or reply.outcome != draft_pb2.TREE_OUTCOME_OK:
            raise RuntimeError("the proposer dropped a session")
        seconds.append(time.perf_counter() - start)
    link.close(session)
    return seconds[1:]


async def idle_use(*processes: psutil.Process) -> list[tuple[float, int]]:
    """For each, the part of a core that it uses, and its resident bytes."""
    await asyncio.sleep(2)
    before = [sum(each.cpu_times()[:2]) for each in processes]
    await asyncio.sleep(_IDLE_SECONDS)
    return [
        ((sum(each.cpu_times()[:2]) - start) / _IDLE_SECONDS, each.memory_info().rss)
        for each, start in zip(processes, before, strict=True)
    ]


def report(name: str, count: int, one: tuple[float, int], many: tuple[float, int]) -> None:
    row(name, count, f"{many[0] - one[0]:.0%}", f"{(many[1] - one[1]) / 1e6:.0f}")


class IdleVerifier:
    async def GetStatus(self, request: object, context: object) -> verifier_pb2.GetStatusResponse:
        proposer = pb.ProposerStatus(
            address="127.0.0.1:50053", state=pb.PROPOSER_STATE_READY, drafts=[DEFAULT_DRAFT]
        )
        status = pb.VerifierStatus(model="idle", ready=True, proposers=[proposer] * 16)
        return verifier_pb2.GetStatusResponse(status=status)

    Generate = Tokenize = Detokenize = None


async def gateway_use(count: int) -> tuple[float, int]:
    server = grpc.aio.server()
    verifier_pb2_grpc.add_VerifierServiceServicer_to_server(IdleVerifier(), server)  # type: ignore[arg-type]
    addresses = [f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}" for _ in range(count)]
    await server.start()
    async with services() as fleet:
        await fleet.gateway(addresses)
        (use,) = await idle_use(*psutil.Process().children())
    await server.stop(None)
    return use


async def measure(links: int) -> None:
    checkpoint = Checkpoint(DEFAULT_DRAFT, EngineSettings())
    vocabulary, text = checkpoint.vocabulary, checkpoint.tokenizer.encode(workloads.long_text(2000))
    target = Target(DEFAULT_DRAFT, vocabulary, len(vocabulary.tokens), draft_pb2.Placement(), ())
    async with services() as fleet:
        address = fleet.start("proposer", DEFAULT_DRAFT)
        ends = psutil.Process(), *psutil.Process().children()
        async with draft_streams(address, target, 1):
            one = await idle_use(*ends)
        async with draft_streams(address, target, links):
            many = await idle_use(*ends)
        header("Sessions", "A tree, ms", "Trees a second")
        for count in _SESSIONS:
            async with draft_streams(address, target, count) as streams:
                runs = await asyncio.gather(
                    *(tree_seconds(link, text[64 * n :]) for n, link in enumerate(streams))
                )
            seconds = statistics.median(each for run in runs for each in run)
            row(count, f"{seconds * 1000:.0f}", f"{count / seconds:.0f}")
    print("\nIdle links, beyond what one costs.")
    header("Process", "Links", "Of a core", "MB")
    report("A verifier, to proposers", links, one[0], many[0])
    report("A proposer, from verifiers", links, one[1], many[1])
    alone = await gateway_use(1)
    for count in (100, links):
        report("A gateway, to verifiers", count, alone, await gateway_use(count))


@click.command(help=__doc__)
@click.option("--links", type=click.IntRange(min=2), default=1000, show_default=True)
def main(links: int) -> None:
    asyncio.run(measure(links))


if __name__ == "__main__":
    main()
