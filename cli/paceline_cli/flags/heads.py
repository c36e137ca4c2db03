"""The flags of a verifier's draft head."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, get_args, get_type_hints

import click

from paceline_cli.flags.options import F, one_of, option
from paceline_cli.flags.vllm import QUANTIZATION_ALIASES
from paceline_engine.settings import HeadSettings

HEAD_FORMATS = get_args(get_type_hints(HeadSettings)["quantization"])


def _name(text: str) -> str:
    if not text:
        raise ValueError("it must name a folder or a model on the Hub")
    return text


_OPTIONS = [
    option(
        "--draft-head",
        "draft_heads",
        type=_name,
        metavar="HEAD",
        multiple=True,  # so that a second one is refused, and does not replace the first
        help="An EAGLE-3, DFlash or Gemma 4 assistant checkpoint, in place of the target's MTP head.",
    ),
    option(
        "--mtp/--no-mtp",
        default=None,
        help="Require the target's own MTP head, or leave it out; else it is used if there is one.",
    ),
    option(
        "--draft-head-quantization",
        type=one_of(HEAD_FORMATS, QUANTIZATION_ALIASES),
        metavar=f"[{'|'.join(HEAD_FORMATS)}]",
        help="Round the head's weights on load; auto makes it int8 on a CPU, and its output matrix on a GPU.",
    ),
    option(
        "--draft-head-method",
        type=click.Choice(["eagle3", "dflash", "assistant"]),
        help="Refuse a head of another kind; else its config decides.",
    ),
]


def head_options(command: F) -> F:
    for add in reversed(_OPTIONS):
        command = add(command)
    return command


def head_settings(parameters: Mapping[str, Any]) -> HeadSettings:
    names, mtp = list(dict.fromkeys(parameters["draft_heads"])), parameters["mtp"]
    if len(heads := names + ["the target's MTP head"] * bool(mtp)) > 1:
        raise click.UsageError(
            f"a verifier runs one draft head, so choose between {' and '.join(heads)}. "
            "`paceline check` compares their sizes, and `paceline bench` measures each one's gain."
        )
    settings = HeadSettings(
        checkpoint=names[0] if names else None,
        method=parameters["draft_head_method"],
        mtp="auto" if mtp is None else "on" if mtp else "off",
        quantization=parameters["draft_head_quantization"] or "auto",
    )
    if settings.method and not names:
        raise click.UsageError("--draft-head-method needs a head: give --draft-head HEAD")
    if names or settings.quantization == "auto":
        return settings
    if settings.mtp == "off":
        raise click.UsageError("--draft-head-quantization is for a head, and --no-mtp leaves none")
    return replace(settings, mtp="on")  # or else a target without one would ignore the format


def head_arguments(settings: HeadSettings) -> list[str]:
    """The command line that `head_settings` would read back as `settings`."""
    values = {
        "--draft-head": settings.checkpoint,
        "--draft-head-method": settings.method,
        "--draft-head-quantization": None if settings.quantization == "auto" else settings.quantization,
    }
    mtp = {"auto": [], "on": ["--mtp"], "off": ["--no-mtp"]}[settings.mtp]
    return [f"{flag}={value}" for flag, value in values.items() if value] + mtp
