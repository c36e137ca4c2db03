"""`paceline up`: from its flags to the command lines of its children."""

import asyncio
import re
from functools import partial
from typing import Any

import click

from paceline_cli.commands.services import server_settings
from paceline_cli.failures import startup_errors
from paceline_cli.flags import vllm
from paceline_cli.flags.drafts import refuse_model_flags, sort_drafts
from paceline_cli.flags.heads import head_arguments, head_options
from paceline_cli.flags.keys import gateway_settings, listed_keys_option
from paceline_cli.flags.launch_lines import LaunchCommand
from paceline_cli.flags.options import option
from paceline_cli.flags.services import (
    CHECK_MODEL,
    CHECK_PAIR,
    DEFAULT_PORTS,
    ENGINE,
    ENGINE_SHARED,
    GATEWAY,
    SERVER,
    VERIFIER,
)
from paceline_cli.flags.speculative_config import speculative_config
from paceline_cli.launch.local_stack import StackPlan, run_stack
from paceline_cli.launch.supervisor import supervise
from paceline_engine.settings import EngineSettings
from paceline_gateway.access.keys import read_keys
from paceline_gateway.settings import GatewaySettings
from paceline_services.network.tls import public_identity

DEFAULT_TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DEFAULT_DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"

_VERIFIER_KV_SHARE = 0.8
_PROPOSER_KV_SHARE = 0.2
_PROPOSER_GPU_SHARE = 0.15
# Beyond the drain, the time that a child gets to exit before it is killed.
_EXIT_SECONDS = 10.0


@click.command(cls=LaunchCommand)
@click.argument("model", required=False)
@vllm.model_option
@vllm.config_option
@option(
    "--draft",
    "--speculative-model",
    "drafts",
    metavar="MODEL",
    multiple=True,
    help="A draft model, or a trained head. Repeatable, with at most one head.",
)
@option("--speculative-config", type=speculative_config, metavar="JSON", help="vLLM's way to choose drafts.")
@head_options
@listed_keys_option
@GATEWAY.options(defaults=DEFAULT_PORTS["gateway"])
@SERVER.options(defaults=DEFAULT_PORTS["gateway"])
@VERIFIER.options()
@ENGINE.options()
@ENGINE.options(prefix="draft_", note="The proposer's {}.")
@startup_errors()
def up(**parameters: Any) -> None:
    """Run a gateway, a verifier and a proposer on this machine.

    MODEL is a Hugging Face id, id@revision or folder, or a GGUF model: a file, or id:QUANT. With no
    arguments, SmolLM2-135M-Instruct drafts for SmolLM2-1.7B-Instruct. With a MODEL and no draft model, there
    is no proposer. A head runs in the verifier: the target's own MTP head if it has one, or the one that
    --draft names.

    --host and the ports are the gateway's; the other two services get free loopback ports. Model flags are
    the verifier's, and their --draft- forms the proposer's. --download-dir, --load-format,
    --trust-remote-code and --enforce-eager apply to both. --draft-quantization applies to a named head too.
    """
    plan = _plan(parameters)
    asyncio.run(supervise(partial(run_stack, plan), plan.gateway.drain_timeout + _EXIT_SECONDS))


def _plan(parameters: dict[str, Any]) -> StackPlan:
    named = vllm.named_target(parameters["model"])
    target = named or DEFAULT_TARGET
    verifier = VERIFIER.given(parameters)
    if config := parameters["speculative_config"]:
        for flag in VERIFIER.only(*config.settings).flags:
            if verifier.setdefault(flag.field, config.settings[flag.field]) != config.settings[flag.field]:
                raise click.UsageError(f"{flag.spelling()} and --speculative-config disagree")
    drafts, head = sort_drafts(target, parameters)
    if not (named or drafts or config or head.checkpoint):
        drafts = [DEFAULT_DRAFT]

    engine, draft_engine = ENGINE.given(parameters), ENGINE.given(parameters, "draft_")
    proposer, check = [], []
    if drafts:
        engine.setdefault("kv_cache_share", _VERIFIER_KV_SHARE)
        shared = ENGINE_SHARED.given(parameters)
        draft_engine = {"kv_cache_share": _PROPOSER_KV_SHARE} | shared | draft_engine
        ranks = verifier.get("tensor_parallel_size", 1) * verifier.get("pipeline_parallel_size", 1)
        _divide_gpu(engine, draft_engine, ranks)
        proposer = [*ENGINE.arguments(draft_engine), "--", *drafts]
    else:
        refuse_model_flags(parameters, head)
    if drafts or head.checkpoint:
        check = [*CHECK_MODEL.arguments(engine), *CHECK_MODEL.arguments(draft_engine, "draft_")]
        check += [*CHECK_PAIR.arguments(verifier), *head_arguments(head), "--", target, *drafts]
    return StackPlan(
        gateway=server_settings(parameters),
        api=_gateway_settings(parameters),
        verifier=[
            *VERIFIER.arguments(verifier),
            *ENGINE.arguments(engine),
            *head_arguments(head),
            "--",
            target,
        ],
        proposer=proposer,
        check=check,
    )


def _divide_gpu(engine: dict[str, Any], draft_engine: dict[str, Any], ranks: int) -> None:
    """If both models may land on one card, --gpu-memory-utilization is for the two together."""
    first, drafts = (_gpu_index(each.get("device", "auto")) for each in (engine, draft_engine))
    if first is None or drafts not in range(first, first + ranks):
        return
    total = engine.get("gpu_memory_utilization", EngineSettings.gpu_memory_utilization)
    draft = draft_engine.setdefault("gpu_memory_utilization", round(total * _PROPOSER_GPU_SHARE, 6))
    if draft >= total:
        raise click.UsageError(
            f"--draft-gpu-memory-utilization {draft} leaves the target nothing of the {total} that they share"
        )
    engine["gpu_memory_utilization"] = round(total - draft, 6)


def _gpu_index(device: str) -> int | None:
    found = re.fullmatch(r"auto|cuda(?::(\d+))?", device)
    return int(found[1] or 0) if found else None


def _gateway_settings(parameters: dict[str, Any]) -> GatewaySettings:
    """Also reads the key and certificate files, so that errors in them show before any model loads."""
    settings = gateway_settings(parameters)
    read_keys(settings.api_keys, settings.api_key_file)
    public_identity(settings.ssl_certfile, settings.ssl_keyfile)
    return settings
