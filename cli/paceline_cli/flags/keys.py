"""A gateway's keys, from its flags and from the variables that other servers read."""

import os
from dataclasses import replace
from typing import Any

import click

from paceline_cli.failures import Failure
from paceline_cli.flags.options import F, option
from paceline_cli.flags.services import GATEWAY
from paceline_cli.flags.vllm import api_keys
from paceline_gateway.access.keys import secret
from paceline_gateway.settings import GatewaySettings

# Each holds one key. As in vLLM, a flag overrides it.
_SERVER_VARIABLES = ("VLLM_API_KEY", "APHRODITE_API_KEY")
# llama.cpp's server reads this, but so do the clients of hosted APIs, whose key must not open ours.
_LLAMA_VARIABLE = "LLAMA_API_KEY"
KEY_VARIABLES = (*_SERVER_VARIABLES, _LLAMA_VARIABLE)


def listed_keys_option(command: F) -> F:
    add = option("--api-keys", "listed_keys", type=api_keys, metavar="KEY,KEY", help="The same as --api-key.")
    return add(command)


def gateway_settings(parameters: dict[str, Any], verifiers: tuple[str, ...] = ()) -> GatewaySettings:
    """Read the flags and the variables, and warn of a key that goes unused."""
    settings = GatewaySettings(verifiers=verifiers, **GATEWAY.given(parameters))
    keys = (*settings.api_keys, *(parameters["listed_keys"] or ()))
    variables = {name: value for name in _SERVER_VARIABLES if (value := os.environ.get(name))}
    if keys or settings.api_key_file is not None:
        for name, value in variables.items():
            if value.strip() not in keys:
                _warn(
                    f"{name} is not read, because --api-key, --api-key-file or their variables give the keys"
                )
    elif variables:
        keys = tuple(_read_variable(name, value) for name, value in variables.items())
    elif os.environ.get(_LLAMA_VARIABLE):
        _warn(f"{_LLAMA_VARIABLE} is not read, so anyone may call. To require a key, set PACELINE_API_KEY")
    return replace(settings, api_keys=keys)


def _warn(message: str) -> None:
    click.echo(f"Warning: {message}", err=True)


def _read_variable(name: str, value: str) -> str:
    try:
        return secret(value)
    except ValueError as error:
        raise Failure(f"{name} does not hold one key: {error}") from None
