"""The commands that run one service, and `check`. Only these import torch, and only when they run."""

import os
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from rich.filesize import decimal

from paceline_cli.failures import startup_errors
from paceline_cli.flags import vllm
from paceline_cli.flags.drafts import (
    check_names,
    drafts_to_check,
    explaining_a_head_as_target,
    naming_draft_flags,
    refuse_heads,
)
from paceline_cli.flags.heads import head_options, head_settings
from paceline_cli.flags.keys import gateway_settings, listed_keys_option
from paceline_cli.flags.launch_lines import LaunchCommand
from paceline_cli.flags.services import (
    CHECK_MODEL,
    CHECK_PAIR,
    DEFAULT_PORTS,
    ENGINE,
    ENGINE_SHARED,
    GATEWAY,
    GATEWAY_PEERS,
    PROPOSER,
    SERVER,
    VERIFIER,
    VERIFIER_PEERS,
)
from paceline_cli.launch.ranks import leave_signals_to_rank_0, local_ranks
from paceline_engine.parallel.config import config_from_environment
from paceline_engine.settings import EngineSettings
from paceline_proposer.settings import ProposerSettings
from paceline_services.network.addresses import check_port
from paceline_services.network.tls import mutual_identity
from paceline_services.settings import ServerSettings
from paceline_services.telemetry.logs import configure_logging, printable
from paceline_services.telemetry.tracing import exporting_spans
from paceline_verifier.settings import VerifierSettings

if TYPE_CHECKING:
    from paceline_engine.loading.pairing import Pairing


def server_settings(parameters: dict[str, Any]) -> ServerSettings:
    """Read the flags, and check the ports and certificates so that errors show before any slow import."""
    settings = ServerSettings(**SERVER.given(parameters))
    if "port" in parameters:
        check_port(settings.host, parameters["port"], "--port")
    check_port(settings.host, settings.grpc_port, "--grpc-port")
    check_port(settings.host, settings.metrics_port, "--metrics-port")
    if settings.health_port:
        check_port(settings.host, settings.health_port, "--health-port")
    mutual_identity(settings)
    return settings


def _report_as(service: str, server: ServerSettings) -> None:
    """Set up logs, and traces until the command ends."""
    as_json, requests = server.log_format == "json", server.enable_log_requests
    configure_logging(service, as_json=as_json, requests=as_json if requests is None else requests)
    if server.otlp_traces_endpoint:
        click.get_current_context().with_resource(exporting_spans(service, server.otlp_traces_endpoint))


@click.command(cls=LaunchCommand)
@vllm.config_option
@GATEWAY_PEERS.options()
@listed_keys_option
@GATEWAY.options(defaults=DEFAULT_PORTS["gateway"])
@SERVER.options(defaults=DEFAULT_PORTS["gateway"])
@startup_errors()
def gateway(**parameters: Any) -> None:
    """Run a gateway: the public APIs, gRPC and HTTP, in front of verifiers."""
    if not parameters["verifiers"]:
        raise click.UsageError("give at least one --verifier HOST:PORT")
    settings = gateway_settings(parameters, parameters["verifiers"])
    server = server_settings(parameters)
    _report_as("gateway", server)
    from paceline_gateway.app import run

    run(settings, server)


@click.command(cls=LaunchCommand)
@click.argument("model", required=False)
@vllm.config_option
@vllm.model_option
@VERIFIER_PEERS.options()
@head_options
@VERIFIER.options()
@ENGINE.options()
@SERVER.options(defaults=DEFAULT_PORTS["verifier"])
@startup_errors()
def verifier(model: str | None, **parameters: Any) -> None:
    """Run a verifier: the target model, which decides every token.

    MODEL is a Hugging Face id, id@revision or folder, or a GGUF model: a file, or id:QUANT.
    """
    if not (target := vllm.named_target(model)):
        raise click.UsageError("give the MODEL to serve")
    if parameters["drafts"] and not parameters["proposers"]:
        raise click.UsageError(
            "--draft picks among a proposer's drafts, so it needs --proposer HOST:PORT. "
            "To run a draft model on this machine, use `paceline up MODEL --draft MODEL`. "
            "For a trained head, use --draft-head HEAD."
        )
    check_names(parameters["drafts"], parameters["draft_heads"])
    settings = VerifierSettings(
        model=target,
        engine=EngineSettings(**ENGINE.given(parameters)),
        head=head_settings(parameters),
        **VERIFIER.given(parameters),
        **VERIFIER_PEERS.given(parameters),
    )
    if parameters["draft_history_tokens"] and not settings.draft_history:
        raise click.UsageError("--draft-history-tokens has no effect without --draft-history")
    tp_size, pp_size = settings.tensor_parallel_size, settings.pipeline_parallel_size
    given = config_from_environment(tp_size, pp_size, os.environ)
    follows = bool(given and given.rank)
    # Only rank 0 listens, so only it tries the ports.
    server = ServerSettings(**SERVER.given(parameters)) if follows else server_settings(parameters)
    _report_as(f"verifier rank {given.rank}" if given and follows else "verifier", server)
    if follows:
        leave_signals_to_rank_0()
    else:
        # A verifier needs no draft's files, so one that serves local files does not contact the Hub for them.
        drafts = [name for name in settings.drafts if Path(name).is_dir() or not Path(target).exists()]
        refuse_heads(drafts, settings.engine.download_dir)
    with nullcontext(given) if given else local_ranks(tp_size, pp_size) as parallel:
        from paceline_verifier.app import run

        with explaining_a_head_as_target(target, settings.engine):
            run(settings, server, parallel)


@click.command(cls=LaunchCommand)
@click.argument("models", metavar="MODEL...", nargs=-1)
@vllm.config_option
@vllm.model_option
@PROPOSER.options()
@ENGINE.options()
@SERVER.options(defaults=DEFAULT_PORTS["proposer"])
@startup_errors()
def proposer(models: tuple[str, ...], **parameters: Any) -> None:
    """Run a proposer: draft models that guess ahead for verifiers."""
    if not (drafts := vllm.named_models(models)):
        raise click.UsageError("give at least one draft MODEL")
    check_names(drafts)
    settings = ProposerSettings(
        models=drafts, engine=EngineSettings(**ENGINE.given(parameters)), **PROPOSER.given(parameters)
    )
    server = server_settings(parameters)
    _report_as("proposer", server)
    refuse_heads(drafts, settings.engine.download_dir, settings.engine.revision)
    from paceline_proposer.app import run

    with naming_draft_flags():
        run(settings, server)


@click.command()
@click.argument("target")
@click.argument("drafts", metavar="[DRAFT]...", nargs=-1)
@CHECK_PAIR.options()
@head_options
@CHECK_MODEL.options()
@CHECK_MODEL.options(prefix="draft_", note="The drafts' {}.")
@startup_errors()
def check(target: str, drafts: tuple[str, ...], **parameters: Any) -> None:
    """Say whether TARGET can be served and each DRAFT can draft for it, without loading weights.

    A DRAFT is a draft model or a trained head. Exits with 0 if so, and otherwise with 1 and the reason. It
    also compares their sizes, warns of a draft that is too large to pay, and mentions the target's own MTP
    head. --download-dir and --trust-remote-code apply to all the models. The other model flags are the
    target's, and their --draft- forms the draft models'. --draft-quantization applies to a named head too.
    """
    models, heads = drafts_to_check(drafts, parameters)
    configure_logging("check")
    from paceline_engine.loading.pairing import check_head, check_pair

    settings = EngineSettings(**CHECK_MODEL.given(parameters))
    for_drafts = EngineSettings(**ENGINE_SHARED.given(parameters) | CHECK_MODEL.given(parameters, "draft_"))
    with explaining_a_head_as_target(target, settings):
        for draft in models:
            pairing = check_pair(target, draft, settings, for_drafts, **CHECK_PAIR.given(parameters))
            _report(f"{draft} is compatible with {target}.", pairing, pairing.warnings(draft))
        for head in heads:
            fit = check_head(target, settings, head)
            if fit and head.checkpoint:
                verdict = f"{head.checkpoint} is a draft head, and is compatible with {target}."
                _report(verdict, fit, fit.warnings(head.checkpoint))
            elif fit:
                _report(f"{target} has an MTP head in its config, which drafts by default.", fit, [])
            elif not models:
                _report(f"{target} can be served, without an MTP head.", None, [])


def _report(verdict: str, pairing: "Pairing | None", warnings: list[str]) -> None:
    click.echo(printable(verdict))
    if pairing:
        ours, theirs, share = pairing.target, pairing.draft, pairing.share
        relative = f"{share:.1%} of" if share < 1 else f"{share:,.1f} times"
        step = "A draft step" + (f", which guesses {pairing.guesses} tokens," if pairing.guesses > 1 else "")
        click.echo(
            f"  {step} reads {decimal(theirs.weight_bytes)} of weights ({theirs.weight_format}): "
            f"{relative} the target's {decimal(ours.weight_bytes)} ({ours.weight_format})."
        )
    for warning in warnings:
        click.echo(printable(f"Warning: {warning}"), err=True)
