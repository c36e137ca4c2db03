"""What a chunk costs over HTTP against gRPC, through a gateway process in front of a verifier with no model.

The verifier sends each token once the client has the last, so a chunk's time is its whole way and nothing is
batched. The HTTP client is a plain socket, so that its own cost stays out of the figure.
"""

import asyncio
import json
import statistics
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

import click

from benchmarks.processes import services
from benchmarks.tables import header, row
from paceline.internal.v1 import verifier_pb2, verifier_pb2_grpc
from paceline.v1 import generation_pb2 as pb
from paceline_services.serving.server import Server, serving
from paceline_services.settings import ServerSettings

_ROUNDS = 5
_ALTERNATIVES = 5
_MESSAGES = [{"role": "user", "content": "Count."}]


class LockstepVerifier:
    def __init__(self, server: Server) -> None:
        self.received = asyncio.Semaphore(0)
        self.sent_at = 0.0
        server.add_servicer(
            self,
            verifier_pb2_grpc.add_VerifierServiceServicer_to_server,
            verifier_pb2.DESCRIPTOR.services_by_name["VerifierService"],
        )

    async def run(self) -> None:
        pass

    async def Generate(self, call: verifier_pb2.GenerateRequest, context: Any) -> None:
        choice = pb.Choice(text=" word", token_ids=[1])
        if call.request.sampling.logprobs:
            token = partial(pb.TokenLogprob, token=" word", token_bytes=b" word", logprob=-1.234)
            choice.logprobs.append(token(alternatives=[token()] * call.request.sampling.logprobs))
        part = verifier_pb2.GenerateResponse(response=pb.GenerateStreamResponse(choices=[choice]))
        for _ in range(call.request.sampling.max_tokens):
            self.sent_at = time.perf_counter()
            await context.write(part)
            await self.received.acquire()

    async def Tokenize(self, call: verifier_pb2.TokenizeRequest, context: Any) -> None:
        raise NotImplementedError

    Detokenize = Tokenize

    async def GetStatus(self, call: Any, context: Any) -> verifier_pb2.GetStatusResponse:
        return verifier_pb2.GetStatusResponse(status=pb.VerifierStatus(model="none", ready=True))


async def over_grpc(stub: Any, chunks: int, logprobs: int | None) -> AsyncIterator[None]:
    sampling = pb.SamplingOptions(max_tokens=chunks, logprobs=logprobs)
    async for _ in stub.GenerateStream(
        pb.GenerateStreamRequest(chat={"messages": _MESSAGES}, sampling=sampling)
    ):
        yield


async def over_http(port: int, chunks: int, logprobs: int | None) -> AsyncIterator[None]:
    options = {"max_tokens": chunks, "logprobs": bool(logprobs), "top_logprobs": logprobs}
    body = json.dumps({"messages": _MESSAGES, "stream": True, **options})
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(f"{head}\r\nConnection: close\r\n\r\n{body}".encode())
    async for line in reader:
        if line.startswith(b"data: {") and b" word" in line:
            json.loads(line.removeprefix(b"data: "))
            yield
    writer.close()


async def measure(chunks: int) -> dict[tuple[int | None, str], list[float]]:
    """Milliseconds for each chunk, by the number of logprobs and the API."""
    times: dict[tuple[int | None, str], list[float]] = defaultdict(list)
    async with serving(LockstepVerifier, ServerSettings()) as running, services() as processes:
        verifier, port = running.service, processes.new_port()
        stub = await processes.gateway([running.address], port)
        apis = {"gRPC": partial(over_grpc, stub), "HTTP": partial(over_http, port)}
        for logprobs in (None, _ALTERNATIVES) * _ROUNDS:
            for name, stream in apis.items():
                async for _ in stream(chunks // _ROUNDS, logprobs):
                    times[logprobs, name].append(1000 * (time.perf_counter() - verifier.sent_at))
                    verifier.received.release()
    return times


@click.command(help=__doc__)
@click.option("--chunks", default=2000, show_default=True)
def main(chunks: int) -> None:
    times = asyncio.run(measure(chunks))
    header("Chat chunk", "gRPC, ms", "HTTP, ms", "Added, ms", "gRPC p99, ms", "HTTP p99, ms")
    for logprobs, name in ((None, "One token"), (_ALTERNATIVES, f"With {_ALTERNATIVES} top logprobs")):
        samples = times[logprobs, "gRPC"], times[logprobs, "HTTP"]
        grpc, http = map(statistics.median, samples)
        tails = (statistics.quantiles(each, n=100)[-1] for each in samples)
        row(name, *(f"{value:.3f}" for value in (grpc, http, http - grpc, *tails)))


if __name__ == "__main__":
    main()
