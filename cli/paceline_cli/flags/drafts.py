"""Sorts the drafts of a command line into draft models, for a proposer, and a head, for the verifier."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import click

from paceline_cli.failures import Failure
from paceline_cli.flags.heads import HEAD_FORMATS, head_settings
from paceline_cli.flags.services import ENGINE
from paceline_engine.errors import ModelError
from paceline_engine.loading.heads.methods import find_method
from paceline_engine.settings import EngineSettings, HeadSettings
from paceline_services.protocol.drafts import BUILT_IN_SOURCES, USUAL_SOURCES, name_clashes

UNDER_UP = "_PACELINE_UNDER_UP"  # a variable that `up` sets for its proposer. PACELINE_* are all flags.


def check_names(drafts: Iterable[str], heads: Iterable[str] = ()) -> None:
    if clashes := name_clashes(drafts, USUAL_SOURCES) + name_clashes(heads, BUILT_IN_SOURCES):
        raise Failure("; ".join(clashes))


def _heads_among(drafts: Iterable[str], cache: str | None, revision: str | None) -> dict[str, str]:
    """With the method of each."""
    return {name: method for name in drafts if (method := find_method(name, cache, revision))}


def _heads_in(drafts: Iterable[str], parameters: Mapping[str, Any]) -> dict[str, str]:
    """For a command with --draft- flags."""
    cache = parameters["draft_download_dir"] or parameters["download_dir"]
    return _heads_among(dict.fromkeys(drafts), cache, parameters["draft_revision"])


def refuse_heads(drafts: Iterable[str], cache: str | None, revision: str | None = None) -> None:
    """Where only a proposer's drafts may be named."""
    for name in _heads_among(drafts, cache, revision):
        raise Failure(
            f"{name} is a draft head, which reads the target's hidden states, so it cannot run on a "
            f"proposer. Give it to the verifier instead: `paceline verifier MODEL --draft-head {name}`."
        )


@contextmanager
def explaining_a_head_as_target(target: str, settings: EngineSettings) -> Iterator[None]:
    """A head fails as a target for lack of a tokenizer or the like, which would not tell what is wrong."""
    try:
        yield
    except ModelError as error:
        if find_method(target, settings.download_dir, settings.revision):
            raise Failure(
                f"{target} is a draft head, not a whole model. Serve the model that it was trained for: "
                f"`paceline up MODEL --draft {target}`."
            ) from error
        raise


@contextmanager
def naming_draft_flags() -> Iterator[None]:
    """Under `up`, a proposer's errors must name its flags as the user gives them: with --draft-."""
    try:
        yield
    except ModelError as error:
        if UNDER_UP not in os.environ:
            raise
        names = "|".join(flag.spelling()[2:] for flag in ENGINE.flags)
        raise ModelError(re.sub(rf"(?<![\w-])--({names})(?![\w-])", r"--draft-\1", str(error))) from error


def sort_drafts(target: str, parameters: Mapping[str, Any]) -> tuple[list[str], HeadSettings]:
    """From the flags of `up`. Its --draft-quantization is the head's too, unless that has its own."""
    config, mtp = parameters["speculative_config"], parameters["mtp"]
    drafts, named_heads, method = list(parameters["drafts"]), list(parameters["draft_heads"]), None
    if config and config.method == "mtp" and config.draft in (None, target):
        if mtp is False:
            raise click.UsageError("--no-mtp and --speculative-config disagree")
        config, mtp = None, True
    elif config and config.draft:
        drafts.append(config.draft)
        method = "assistant" if config.method == "mtp" else config.method  # vLLM counts it as MTP
    check_names(drafts, named_heads)

    heads = _heads_in(drafts, parameters)
    check_names((), heads)
    if method and (found := heads.get(config.draft, method)) != method:
        raise click.UsageError(
            f"--speculative-config has the method {config.method}, but {config.draft} is a head whose method "
            f"is {found}. Leave the method out: the head's config tells it."
        )
    if method == "draft_model":
        method = None
    elif method:  # even if its config says otherwise, which the check of the models then reports
        heads[config.draft] = method
    models = [name for name in dict.fromkeys(drafts) if name not in heads]

    stated = parameters["draft_head_method"] or method
    if method not in (None, stated):
        raise click.UsageError("--draft-head-method and --speculative-config disagree")
    flags = {**parameters, "draft_heads": [*named_heads, *heads], "draft_head_method": stated, "mtp": mtp}
    return models, _head(flags, alone=not models)


def drafts_to_check(
    drafts: Sequence[str], parameters: Mapping[str, Any]
) -> tuple[list[str], list[HeadSettings]]:
    """From the arguments of `check`, which judges each head by itself, or else the target's own."""
    check_names(drafts, parameters["draft_heads"])
    heads = _heads_in(drafts, parameters)
    check_names((), heads)
    models = [name for name in drafts if name not in heads]
    choices = [[name] for name in dict.fromkeys([*parameters["draft_heads"], *heads])] or [[]]
    settings = [_head({**parameters, "draft_heads": names}, alone=not models) for names in choices]
    if not models:
        refuse_model_flags(parameters, settings[0])
    return models, settings


def refuse_model_flags(parameters: Mapping[str, Any], head: HeadSettings) -> None:
    """Where there is no draft model, refuses the --draft- flags that the head has not taken."""
    given, has_head = ENGINE.given(parameters, "draft_"), head.checkpoint or head.mtp == "on"
    if has_head and given.get("quantization") == head.quantization:
        del given["quantization"]
    for flag in ENGINE.only(*given).flags:
        problem = f"{flag.spelling('draft_')} is for the proposer, and there is none without a draft model"
        if flag.field == "quantization":
            problem += ". For the target's MTP head, use --draft-head-quantization."
        elif has_head:
            problem += ". A head goes by the verifier's flags, and takes a revision as HEAD@REVISION."
        raise click.UsageError(problem)


def _head(flags: dict[str, Any], *, alone: bool) -> HeadSettings:
    """`alone`: there is no draft model, so --draft-quantization can only be meant for the head."""
    wanted, own = flags["draft_quantization"], flags["draft_head_quantization"]
    if not wanted or not (flags["draft_heads"] or flags["mtp"]):
        return head_settings(flags)
    if alone and own not in (None, wanted):
        raise click.UsageError("--draft-quantization and --draft-head-quantization disagree")
    if alone and wanted not in HEAD_FORMATS:
        raise click.UsageError(
            f"--draft-quantization {wanted} is not for a head, whose config says how it is stored; "
            f"leave it out, or use one of {', '.join(HEAD_FORMATS)}"
        )
    shared = wanted if wanted in HEAD_FORMATS else None
    return head_settings(flags | {"draft_head_quantization": own or shared})
