"""How every flag is parsed: its PACELINE_* variable, and the value types."""

import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any, TypeVar

import click

from paceline_services.files import decode_text
from paceline_services.network.addresses import split_address

VARIABLE_PREFIX = "PACELINE_"

F = TypeVar("F", bound=Callable[..., Any])


class _Option(click.Option):
    def resolve_envvar_value(self, ctx: click.Context) -> str | None:
        value = super().resolve_envvar_value(ctx)
        # For a Service named paceline-grpc, Kubernetes sets PACELINE_GRPC_PORT=tcp://10.0.0.7:50051.
        if value and str(self.envvar).endswith("_PORT") and re.match("(tcp|udp|sctp)://", value):
            return None
        return value

    def value_from_envvar(self, ctx: click.Context) -> Any:
        if self.multiple and (value := self.resolve_envvar_value(ctx)):
            items = [item.strip() for item in value.split(",") if item.strip()]
            if not items and self.name == "api_keys":  # "$A,$B" with both unset must not open a gateway
                raise click.UsageError(f"{self.envvar} is set, but holds no key")
            return items
        return super().value_from_envvar(ctx)


def option(flag: str, *names: str, **attributes: Any) -> Callable[[F], F]:
    """`click.option`, where `--a-b` can also be given as PACELINE_A_B."""
    variable = VARIABLE_PREFIX + flag.partition("/")[0].removeprefix("--").replace("-", "_").upper()
    return click.option(flag, *names, cls=_Option, envvar=variable, **attributes)


def address(text: str) -> str:
    split_address(text)
    return text


def size(text: str) -> int:
    """A count with vLLM's suffixes: k, m, g are powers of 1000, and K, M, G of 1024."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([kmgKMG])|(\d+)", str(text))
    if match and match[2]:
        base = 1024 if match[2].isupper() else 1000
        value = int(Decimal(match[1]) * base ** ("kmg".index(match[2].lower()) + 1))
    else:
        value = int(match[3]) if match else 0
    if value < 1:
        raise ValueError(f"{text!r} is not a number of at least 1, such as 4096, 32k or 2G")
    return value


def seconds(text: str) -> float:
    if not 0 <= (value := float(text)) < math.inf:
        raise ValueError(f"{text!r} is not a finite number of seconds of at least 0")
    return value


def duration(text: str) -> float:
    if not 0 < (value := float(text)) < math.inf:
        raise ValueError(f"{text!r} is not a finite number of seconds above 0")
    return value


def share(text: str) -> float:
    if not 0 < (value := float(text)) <= 1:
        raise ValueError(f"{text!r} is not above 0 and at most 1")
    return value


def json_object(text: str) -> dict[str, Any]:
    """JSON, or the name of a file that holds it."""
    inline = text.lstrip().startswith("{")
    try:
        value = json.loads(text if inline else decode_text(Path(text).read_bytes()))
    except OSError as error:
        raise ValueError(
            f"{text!r} is neither a JSON object nor a readable file: {error.strerror}"
        ) from error
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{'this' if inline else repr(text)} is not JSON: {error}") from error
    if not isinstance(value, dict):
        raise ValueError(f"{text!r} must hold a JSON object")
    return value


def origins(text: str) -> tuple[str, ...]:
    """vLLM's JSON list, or llama.cpp's with commas."""
    listed = json.loads(text) if text.lstrip().startswith("[") else [x.strip() for x in text.split(",")]
    for each in listed:
        if not (isinstance(each, str) and re.fullmatch(r"\*|[a-zA-Z][\w+.-]*://[^/*\s]+/?", each)):
            raise ValueError(f"{each!r} is neither * nor an origin such as https://example.com")
    return tuple(each.rstrip("/").lower() for each in listed)


def one_of(names: Sequence[str], aliases: Mapping[str, str]) -> Callable[[str], str]:
    """A choice whose names have other spellings, which the help does not list."""

    def choice(text: str) -> str:
        if (name := aliases.get(text, text)) not in names:
            raise ValueError(f"{text!r} is not one of {', '.join(names)}")
        return name

    return choice
