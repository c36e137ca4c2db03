"""How one model writes its answers, as its chat template and tokenizer show."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from paceline_verifier.dialects.dialect import Dialect, Reasoning
from paceline_verifier.dialects.registry import BY_NAME, MARKERS, REASONINGS
from paceline_verifier.inputs.chat.probing import dialect_named_in
from paceline_verifier.inputs.chat.template import Literals

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class ModelStyle:
    dialect: Dialect | None = None
    reasoning: Reasoning | None = None
    adds_space: bool = False  # its tokenizer starts a text with a space, and so does the model
    marker_tokens: Mapping[str, int] = field(default_factory=dict)  # the special tokens in its markers


def style_of(tokenizer: Any, shown: Dialect | None, literals: Literals, parser: str | None) -> ModelStyle:
    """`shown` is the template's dialect, and `parser` is --tool-call-parser."""
    added = tokenizer.added_tokens_decoder
    spellings, asked = "\n".join(token.content for token in added.values()), BY_NAME.get(parser or "")
    if shown and asked and shown != asked:
        log.warning("ignoring --tool-call-parser %s: the chat template shows another format", parser)
    dialect = shown or asked or dialect_named_in(spellings)
    texts = "\n".join(literals.all), spellings
    reasonings = (each for text in texts for each in REASONINGS if each.closer in text)
    markers = {*MARKERS, *(dialect.special_tokens if dialect else ())}
    first = tokenizer.convert_ids_to_tokens(tokenizer.encode("Yes", add_special_tokens=False)[:1])
    return ModelStyle(
        dialect=dialect,
        reasoning=(dialect and dialect.reasoning) or next(reasonings, None),
        adds_space="".join(first).startswith("\N{LOWER ONE EIGHTH BLOCK}"),
        marker_tokens={
            x.content: index for index, x in added.items() if x.content in markers and _is_special(x)
        },
    )


def _is_special(token: Any) -> bool:
    """As llguidance has it."""
    return bool(token.special or (token.content.startswith("<") and token.content.endswith(">")))
