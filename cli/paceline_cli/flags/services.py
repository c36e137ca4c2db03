"""The services' flags. To offer a new setting, add its field to the dataclass and one line here."""

import dataclasses
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, get_args, get_type_hints

import click

from paceline_cli.flags.options import (
    F,
    address,
    duration,
    json_object,
    one_of,
    option,
    origins,
    seconds,
    share,
    size,
)
from paceline_cli.flags.vllm import DTYPE_ALIASES, QUANTIZATION_ALIASES
from paceline_engine.settings import EngineSettings
from paceline_gateway.access.keys import secret
from paceline_gateway.settings import GatewaySettings
from paceline_proposer.settings import ProposerSettings
from paceline_services.settings import ServerSettings
from paceline_services.telemetry.tracing import collector_url
from paceline_verifier.dialects.registry import BY_NAME
from paceline_verifier.settings import VerifierSettings

DEFAULT_PORTS = {
    "gateway": {"port": 8000, "grpc_port": 50051, "metrics_port": 9101},
    "verifier": {"grpc_port": 50052, "metrics_port": 9102},
    "proposer": {"grpc_port": 50053, "metrics_port": 9103},
}


@dataclass(frozen=True)
class Flag:
    # The settings field. The flag is its name with dashes.
    field: str
    # Anything that click takes as a type. `bool` makes a --x/--no-x pair.
    type: Any
    metavar: str | None
    help: str
    # For a field that holds a tuple: the name of the flag that is repeated.
    each: str | None = None
    short: str | None = None

    def spelling(self, prefix: str = "") -> str:
        return "--" + (prefix + (self.each or self.field)).replace("_", "-")


class FlagGroup:
    """The flags of one settings dataclass. A flag that is not given leaves the field at its default."""

    def __init__(self, settings: type, *flags: Flag) -> None:
        self.settings = settings
        self.flags = flags

    def only(self, *fields: str) -> "FlagGroup":
        return FlagGroup(self.settings, *(flag for flag in self.flags if flag.field in fields))

    def options(
        self, prefix: str = "", note: str = "", defaults: Mapping[str, object] | None = None
    ) -> Callable[[F], F]:
        """A decorator that adds the flags. `note` replaces the help; its {} is the plain flag."""
        own_defaults = dict(defaults or {})
        shown = {field.name: field.default for field in dataclasses.fields(self.settings)} | own_defaults

        def decorate(command: F) -> F:
            for flag in reversed(self.flags):
                name = flag.spelling(prefix)
                text = note.format(flag.spelling()) or flag.help
                if not note and type(shown[flag.field]) in (str, int, float):
                    text += f"  [default: {shown[flag.field]}]"
                command = option(
                    f"{name}/--no-{name[2:]}" if flag.type is bool else name,
                    *([flag.short] if flag.short and not prefix else []),
                    prefix + flag.field,
                    type=flag.type,
                    metavar=flag.metavar,
                    multiple=flag.each is not None,
                    default=own_defaults.get(flag.field),
                    help=text,
                )(command)
            return command

        return decorate

    def given(self, parameters: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
        """The fields that the command line or the environment sets."""
        values = {flag.field: parameters.get(prefix + flag.field) for flag in self.flags}
        return {field: value for field, value in values.items() if value is not None and value != ()}

    def arguments(self, values: Mapping[str, Any], prefix: str = "") -> list[str]:
        """The command line that `given` would read back as `values`."""
        arguments = []
        for flag in self.flags:
            if (value := values.get(flag.field)) in (None, ()):
                continue
            if flag.type is bool:
                arguments.append(flag.spelling(prefix if value else f"no_{prefix}"))
            elif flag.type in (json_object, origins):
                arguments.append(f"{flag.spelling(prefix)}={json.dumps(value)}")
            else:
                arguments += [f"{flag.spelling(prefix)}={item}" for item in (value if flag.each else [value])]
        return arguments


def _choices(field: str) -> tuple[str, ...]:
    return get_args((get_type_hints(EngineSettings) | get_type_hints(VerifierSettings))[field])


def _choice_flag(field: str, help: str) -> Flag:
    return Flag(field, click.Choice(_choices(field)), None, help)


def _aliased_flag(field: str, aliases: Mapping[str, str], help: str, short: str | None = None) -> Flag:
    names = _choices(field)
    return Flag(field, one_of(names, aliases), f"[{'|'.join(names)}]", help, short=short)


_PORT = click.IntRange(0, 65535)
_COUNT = click.IntRange(min=1)

SERVER = FlagGroup(
    ServerSettings,
    Flag("host", str, "HOST", "The address to listen on."),
    Flag("grpc_port", _PORT, "PORT", "The gRPC port; 0 picks a free one."),
    Flag("metrics_port", _PORT, "PORT", "The port of /metrics; 0 picks a free one."),
    Flag("health_port", _PORT, "PORT", "A port for gRPC health checks alone, never with TLS; else none."),
    Flag("mtls_certfile", str, "FILE", "This service's certificate, for mutual TLS between the services."),
    Flag("mtls_keyfile", str, "FILE", "The private key of --mtls-certfile."),
    Flag("mtls_ca_certs", str, "FILE", "The authorities whose certificates other services must show."),
    Flag("drain_timeout", seconds, "SECONDS", "How long open requests get to finish at shutdown."),
    Flag("log_format", click.Choice(["text", "json"]), None, "json writes one object a line."),
    Flag("enable_log_requests", bool, None, "Log a line for each request; on by default with json."),
    Flag(
        "otlp_traces_endpoint",
        collector_url,
        "URL",
        "Send traces to this OpenTelemetry collector's gRPC port.",
    ),
)

GATEWAY = FlagGroup(
    GatewaySettings,
    Flag("port", _PORT, "PORT", "The HTTP port; 0 picks a free one."),
    Flag("api_keys", secret, "KEY", "A key that clients may use. Repeatable.", each="api_key"),
    Flag("api_key_file", str, "FILE", "Keys, one a line: KEY [team=NAME] [models=A,B] [concurrency=N]."),
    Flag("ssl_certfile", str, "FILE", "A certificate chain, for TLS on the gRPC and HTTP ports."),
    Flag("ssl_keyfile", str, "FILE", "The private key of --ssl-certfile."),
    Flag(
        "allowed_origins", origins, "ORIGINS", "Sites whose pages may call the HTTP API: a JSON list, or *."
    ),
    Flag("max_open_requests", _COUNT, "N", "Past this many, the gateway refuses with a hint to retry."),
    Flag("send_timeout", duration, "SECONDS", "How long a client may leave its answer unread."),
    Flag("verifier_timeout", duration, "SECONDS", "A verifier that is silent this long loses its requests."),
    Flag(
        "resume_wait", seconds, "SECONDS", "How long a request that lost its verifier may wait for a place."
    ),
)

ENGINE = FlagGroup(
    EngineSettings,
    Flag("device", str, "DEVICE", "Where the model runs, such as cpu or cuda:0."),
    Flag("backend", click.Choice(["auto", "reference"]), None, "reference is plain torch, on any device."),
    Flag("enforce_eager", bool, None, "Use no CUDA graphs. It has no effect on a CPU."),
    _aliased_flag("dtype", DTYPE_ALIASES, "The weights' type; auto keeps the checkpoint's."),
    Flag("threads", _COUNT, "N", "CPU threads for the model."),
    _aliased_flag(
        "quantization",
        QUANTIZATION_ALIASES,
        "Round the weights on load; auto makes only CPU drafts int8.",
        short="-q",
    ),
    _choice_flag(
        "activation_dtype", "On a CPU, float32 stops products from rounding inputs to bf16 or 8 bits."
    ),
    _choice_flag(
        "weight_compression", "Keep bf16 weights in 12 bits on a CPU; auto does unless it is slower."
    ),
    _aliased_flag("kv_cache_dtype", DTYPE_ALIASES, "The KV cache's type."),
    Flag("kv_cache_memory_bytes", size, "SIZE", "The KV cache's budget, such as 2G; else from free memory."),
    Flag("kv_cache_share", share, "SHARE", "This service's part of the host's default KV budget."),
    Flag("gpu_memory_utilization", share, "SHARE", "The part of a GPU's memory that may be used."),
    Flag("max_model_len", size, "N", "The context length in tokens; else the model's own."),
    Flag("max_num_seqs", _COUNT, "N", "The most requests in one batch."),
    Flag("max_num_batched_tokens", size, "N", "The most tokens in one step."),
    Flag("enable_prefix_caching", bool, None, "Reuse the KV pages of repeated prefixes; on by default."),
    Flag("download_dir", str, "FOLDER", "Where models are downloaded; else the Hugging Face cache."),
    _choice_flag("load_format", "pt also allows pickle weights."),
    Flag("trust_remote_code", bool, None, "Run Python code that comes with a model."),
    Flag("revision", str, "REVISION", "The model's branch, tag or commit on the Hub, as in MODEL@REVISION."),
    Flag("tokenizer", str, "NAME", "A model or folder whose tokenizer and chat template to use instead."),
    Flag("hf_overrides", json_object, "JSON|FILE", "Changes to the fields of the model's config.json."),
)

# The flags that `check` takes for each model: they choose its files, and the size of its weights in memory.
CHECK_MODEL = ENGINE.only(
    *("download_dir", "trust_remote_code", "revision", "tokenizer", "hf_overrides"),
    *("device", "backend", "dtype", "quantization"),
)
# The flags that a command with a target and drafts applies to the drafts too. The rest describe one model.
ENGINE_SHARED = ENGINE.only("download_dir", "trust_remote_code", "load_format", "enforce_eager")

TRANSLATE_DRAFTS = Flag("translate_drafts", bool, None, "Allow drafts whose tokenizer is not the target's.")

VERIFIER = FlagGroup(
    VerifierSettings,
    Flag("tensor_parallel_size", _COUNT, "N", "The ranks that share each layer.", short="-tp"),
    Flag("pipeline_parallel_size", _COUNT, "N", "The stages that the layers are divided into.", short="-pp"),
    Flag("served_model_name", str, "NAME", "The name that clients use; else MODEL."),
    Flag(
        "served_model_aliases", str, "NAME", "A further name for it. Repeatable.", each="served_model_alias"
    ),
    Flag("chat_template", str, "TEMPLATE", "A Jinja chat template, or a file that holds one."),
    Flag(
        "default_chat_template_kwargs",
        json_object,
        "JSON|FILE",
        "The template's variables, unless a request sets them.",
    ),
    Flag(
        "tool_call_parser",
        one_of(sorted(BY_NAME), {}),
        "NAME",
        "The tool format, if the template shows none.",
    ),
    Flag("trust_message_tokens", bool, None, "Read control tokens typed in messages as tokens, not as text."),
    Flag("generation_config", str, "auto|none|PATH", "Where unset sampling options come from."),
    Flag("override_generation_config", json_object, "JSON|FILE", "Changes to those options."),
    Flag("num_speculative_tokens", click.IntRange(min=0), "N", "The ceiling on a draft's depth."),
    Flag("speculative_width", click.IntRange(1, 16), "N", "The most children of a node; 1 drafts chains."),
    _choice_flag("speculation_budget", "fixed drafts to the ceiling, whether that pays or not."),
    _choice_flag("speculate_ahead", "Draft during the target's step; auto does so on separate cores."),
    Flag("prompt_lookup", bool, None, "Draft from repeated text in the request; on by default."),
    Flag("draft_history", bool, None, "Draft from earlier prompts and answers under the same cache salt."),
    Flag("draft_history_tokens", size, "N", "The most tokens that --draft-history keeps."),
    TRANSLATE_DRAFTS,
    _choice_flag("acceptance", "rejection trusts the proposers, and applies to requests without a seed."),
    Flag("max_proposers", _COUNT, "N", "The most addresses of one --proposer name to use."),
    Flag("max_draft_wait", seconds, "SECONDS", "The longest that a token waits for a draft."),
    Flag("step_timeout", duration, "SECONDS", "After this a step has stalled: requests and health fail."),
    Flag("max_waiting_requests", click.IntRange(min=0), "N", "The queue's length, beyond --max-num-seqs."),
)

CHECK_PAIR = VERIFIER.only("translate_drafts")

PROPOSER = FlagGroup(
    ProposerSettings,
    TRANSLATE_DRAFTS,
    Flag("step_timeout", duration, "SECONDS", "After this a step has stalled, and health checks fail."),
)

# Whom a service talks to. `up` sets these itself.
VERIFIER_PEERS = FlagGroup(
    VerifierSettings,
    Flag(
        "proposers", address, "HOST:PORT", "A proposer, or a name for several. Repeatable.", each="proposer"
    ),
    Flag("drafts", str, "NAME", "A draft to use; else every compatible one. Repeatable.", each="draft"),
)
GATEWAY_PEERS = FlagGroup(
    GatewaySettings,
    Flag(
        "verifiers", address, "HOST:PORT", "A verifier, or a name for several. Repeatable.", each="verifier"
    ),
)
