"""What a dialect consists of, and what one request expects of its answer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from paceline_verifier.dialects.calls import JsonCall, NamedCall
from paceline_verifier.dialects.schemas import Schema

if TYPE_CHECKING:
    from paceline_verifier.dialects.answer import AnswerReader


@dataclass(frozen=True)
class Reasoning:
    """The markers around a model's reasoning."""

    opener: str
    closer: str
    sequel: str = ""  # must follow the closer. If it is empty, line breaks may.


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """Tool calls: `opener`, `before_calls`, calls with `separator` between, `after_calls` and `closer`."""

    names: tuple[str, ...] = ()  # for --tool-call-parser, as vLLM has them
    opener: str
    before_calls: str = ""
    call: JsonCall | NamedCall = field(default_factory=JsonCall)
    separator: str | None = None  # None if an answer has at most one call
    after_calls: str = ""
    closer: str = ""
    opener_is_optional: bool = False  # models leave it out, so a call's head counts as one too
    only_first: bool = False  # its opener is ordinary text too, so after other text it opens no call
    # Text by which a rendered call shows this dialect, if templates write it otherwise than models do.
    signature: str = ""
    special_tokens: tuple[str, ...] = ()  # those inside its markers, which decoding must keep
    # For a dialect that frames the whole answer: what comes before text, its reasoning, and its own reader.
    text_header: str = ""
    reasoning: Reasoning | None = None
    reader: "Callable[[AnswerFormat], AnswerReader] | None" = None

    def written(self, calls: Sequence[tuple[str, dict[str, Any]]]) -> str:
        """These calls, each a name and its arguments, as the model would write them."""
        body = (self.separator or "\n").join(self.call.written(*each) for each in calls)
        return f"{self.opener}{self.before_calls}{body}{self.after_calls}{self.closer}"


@dataclass(frozen=True, kw_only=True)
class AnswerFormat:
    """How to read one answer. The default reads plain text."""

    dialect: Dialect | None = None  # the model's own
    tools: Mapping[str, Schema] = field(default_factory=dict)  # their arguments, by name
    may_reason: bool = False  # the answer may start with reasoning
    open_reasoning: Reasoning | None = None  # the prompt ends inside it
    continues: bool = False  # the prompt ends inside the assistant's message
    enforced: bool = False  # a grammar governs the calls, so only the forms that it knows count as calls
    # Arguments come out as they are written. A call that then breaks off stays a call, and is not text.
    streams_calls: bool = False
