"""Understands a vLLM or Aphrodite command line."""

import click

from paceline_cli.flags.options import F, option
from paceline_gateway.access.keys import secret

# Their names for values of --dtype and --kv-cache-dtype, and of --quantization.
DTYPE_ALIASES = {
    "half": "float16",
    "fp16": "float16",
    "float": "float32",
    "fp32": "float32",
    "bf16": "bfloat16",
    "fp8_e4m3": "fp8",
}
QUANTIZATION_ALIASES = {
    "gptq_marlin": "gptq",
    "awq_marlin": "awq",
    "fp8_e4m3": "fp8",
    "modelopt_fp4": "modelopt",
    "modelopt_fp8": "modelopt",
    "modelopt_mixed": "modelopt",
}


def model_option(command: F) -> F:
    add = option("--model", "model_flags", metavar="MODEL", multiple=True, help="The same as the argument.")
    return add(command)


def config_option(command: F) -> F:
    """`LaunchCommand` reads the file."""
    add = option("--config", metavar="FILE.yaml", expose_value=False, help="Flags, as keys and values.")
    return add(command)


def named_models(arguments: tuple[str, ...]) -> tuple[str, ...]:
    """The models of the current command's arguments and its --model flags, each once.

    Arguments override PACELINE_MODEL, as a flag would.
    """
    context = click.get_current_context()
    if arguments and context.get_parameter_source("model_flags") is click.core.ParameterSource.ENVIRONMENT:
        return tuple(dict.fromkeys(arguments))
    return tuple(dict.fromkeys(arguments + context.params["model_flags"]))


def named_target(argument: str | None) -> str | None:
    models = named_models((argument,) if argument else ())
    if len(models) > 1:
        raise click.UsageError(f"give one target model, not {' and '.join(models)}")
    return models[0] if models else None


def api_keys(text: str) -> tuple[str, ...]:
    return tuple(map(secret, text.split(",")))
