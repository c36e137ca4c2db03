"""`paceline status` and `paceline health`."""

import asyncio
import json
from collections.abc import Iterator

import click
import grpc
from google.protobuf.json_format import MessageToDict
from grpc_health.v1 import health_pb2, health_pb2_grpc
from rich.filesize import decimal

from paceline import PacelineError
from paceline.v1 import generation_pb2 as pb
from paceline_cli.client.connection import QUERY_TIMEOUT, Endpoint, connect, endpoint_options, explain
from paceline_cli.client.sources import draft_labels, source_labels
from paceline_cli.flags.options import option, seconds
from paceline_services.network.transport import open_channel
from paceline_services.serving.lifecycle import LIVENESS
from paceline_services.telemetry.logs import printable


@click.command()
@endpoint_options
@option("--json", "as_json", is_flag=True, help="Print the GetStatus response as JSON.")
def status(endpoint: Endpoint, as_json: bool) -> None:
    """Show the verifiers and proposers as a gateway sees them, and what each draft source gains."""
    with connect(endpoint) as client:
        fleet = client.status(timeout=QUERY_TIMEOUT)
    if as_json:
        fields = MessageToDict(
            fleet, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
        )
        click.echo(json.dumps(fields, indent=2))
        return
    ready = sum(verifier.ready for verifier in fleet.verifiers)
    click.echo(f"gateway {endpoint.address}: {ready} of {len(fleet.verifiers)} verifiers ready")
    for verifier in fleet.verifiers:
        click.echo(printable("\n" + "\n".join(_describe(verifier))))


@click.command()
@endpoint_options
@option("--timeout", type=seconds, default=5.0, show_default=True, help="How long to wait for an answer.")
@option("--liveness", is_flag=True, help="Ask whether it is alive, not whether it is ready.")
def health(endpoint: Endpoint, timeout: float, liveness: bool) -> None:
    """Exit with 0 if a service is ready, else with 1. Works on all three services."""
    serving = asyncio.run(_is_serving(endpoint, LIVENESS if liveness else "", timeout))
    click.echo("SERVING" if serving else "NOT_SERVING")
    raise SystemExit(0 if serving else 1)


async def _is_serving(endpoint: Endpoint, service: str, wait: float) -> bool:
    async with open_channel(endpoint.address, endpoint.credentials) as channel:
        try:
            reply = await health_pb2_grpc.HealthStub(channel).Check(
                health_pb2.HealthCheckRequest(service=service), timeout=wait
            )
        except grpc.aio.AioRpcError as error:
            refusal = PacelineError(error.code(), error.details() or "")
            raise explain(refusal, endpoint.address) from error
    return bool(reply.status == health_pb2.HealthCheckResponse.SERVING)


def _describe(verifier: pb.VerifierStatus) -> Iterator[str]:
    yield f"verifier {verifier.address}: " + ("ready" if verifier.ready else f"not ready: {verifier.detail}")
    if verifier.model:
        context = f", context {verifier.max_model_len} tokens" if verifier.max_model_len else ""
        yield f"  model     {verifier.model}{context}"
    if verifier.backend:
        yield f"  backend   {verifier.backend}"
        if verifier.fingerprint:
            yield f"  computes  fingerprint {verifier.fingerprint}"
        yield f"  requests  {verifier.running_requests} running, {verifier.waiting_requests} waiting"
        yield (
            f"  KV cache  {verifier.kv_pages_used} of {verifier.kv_pages_total} pages in use, "
            f"{verifier.kv_pages_cached} more with cached prefixes"
        )
        if total := verifier.sliding_pages_total:
            yield f"            {verifier.sliding_pages_used} of {total} sliding-window pages in use"
        if total := verifier.recurrent_states_total:
            yield f"            {verifier.recurrent_states_used} of {total} recurrent states in use"
        yield (
            f"  memory    {decimal(verifier.resident_memory_bytes)} resident; "
            f"weights {decimal(verifier.weight_bytes)}, KV in use {decimal(verifier.kv_bytes_used)}"
        )
    for proposer in verifier.proposers:
        state = pb.ProposerState.Name(proposer.state).removeprefix("PROPOSER_STATE_").lower()
        drafts = f", with {', '.join(draft_labels(proposer))}" if proposer.drafts else ""
        yield f"  proposer  {proposer.address}: {state}{drafts}"
        for line in proposer.detail.splitlines():
            yield f"            {line}"
    if sources := source_labels(verifier):
        yield f"  sources   {', '.join(sources.values())}"
    if verifier.HasField("speculation"):
        yield from _describe_speculation(verifier.speculation)


def _describe_speculation(speculation: pb.SpeculationStatus) -> Iterator[str]:
    if not speculation.total.HasField("estimated_speedup"):
        yield "  drafting  no figures until a request with speculation has ended"
        return
    yield "  drafting  rounds  accepted  tokens a round  estimated speed-up  source"
    for source in (*speculation.sources, speculation.total):
        accepted = f"{source.acceptance_rate:.0%}" if source.rounds else "-"
        tokens = f"{source.tokens_per_round:.2f}" if source.rounds else "-"
        name = source.name or "all together"
        yield f"{source.rounds:18}{accepted:>10}{tokens:>16}{source.estimated_speedup:19.2f}x  {name}"
